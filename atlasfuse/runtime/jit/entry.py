"""The machine code through which Python calls a kernel.

It unpacks a tuple of arguments with Python's stable C interface, and runs the kernel without the GIL.
Doing that with ctypes takes longer than most kernels do on a small scan, and holds the GIL meanwhile.
"""

import functools
from typing import Annotated, Any, get_origin

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from atlasfuse.runtime.jit.types import SCALARS, Kernel, members

_BYTE, _INT, _WORD, _REAL = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
_POINTER, _WORDS = _BYTE.as_pointer(), _WORD.as_pointer()
# Py_buffer: data, owner, bytes, item size, read-only, dimensions, format, shape, strides, and two more.
_BUFFER = ir.LiteralStructType([*[_POINTER] * 2, *[_WORD] * 2, _INT, _INT, _POINTER, *[_WORDS] * 4])
_IN_C_ORDER_WITH_FORMAT = 0x38 | 0x4
SYMBOL = "enter"


class NeedsNumba(Exception):
    """The code cannot run in a process that has not loaded numba, or be called as it is called here."""


def with_entry(kernel: Kernel, symbol: str, module: llvm.ModuleRef) -> llvm.ModuleRef:
    """Adds `SYMBOL(result, arguments)`, which returns above 0 if the kernel raised an exception.

    It returns -1, and has done nothing, if an argument is not of the declared type or a tuple is a list.
    """
    entry = _Entry()
    result, arguments = entry.function.args
    words = entry.members(kernel.parameters, arguments)
    if len(list(module.get_function(symbol).arguments)) != 2 + len(words):
        raise NeedsNumba("its arguments")
    state = entry.call("PyEval_SaveThread", _POINTER)
    # numba's convention: a status comes back, and the result and any exception go to pointers.
    status = entry.call(symbol, _INT, result, entry.exception, *words)
    entry.call("PyEval_RestoreThread", ir.VoidType(), state)
    entry.code.ret(entry.code.select(entry.code.icmp_signed(">", status, _INT(0)), status, _INT(0)))
    entry.module.triple, entry.module.data_layout = module.triple, module.data_layout
    module.link_in(llvm.parse_assembly(str(entry.module)))
    return module


class _Entry:
    def __init__(self) -> None:
        self.module = ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(_INT, [_POINTER] * 2), SYMBOL)
        first, self.refusal = self.function.append_basic_block(), self.function.append_basic_block()
        self.code = ir.IRBuilder(self.refusal)
        self.call("PyErr_Clear", ir.VoidType())
        self.code.ret(_INT(-1))
        self.code.position_at_end(first)
        self.buffer, self.exception = self.code.alloca(_BUFFER), self.code.alloca(_POINTER)

    def call(self, name: str, returns: Any, *arguments: Any) -> Any:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(returns, [each.type for each in arguments]), name)
        return self.code.call(self.module.globals[name], arguments)

    def require(self, condition: Any) -> None:
        onward = self.function.append_basic_block()
        self.code.cbranch(condition, onward, self.refusal)
        self.code.position_at_end(onward)

    def equal(self, value: Any, constant: int | None) -> Any:
        return self.code.icmp_signed("==", value, value.type(constant))

    def members(self, parameters: list[Any], value: Any) -> list[Any]:
        """The machine words that numba expects for a tuple."""
        self.require(self.equal(self.call("PyTuple_Size", _WORD, value), len(parameters)))
        words = []
        for i, parameter in enumerate(parameters):
            member = self.call("PyTuple_GetItem", _POINTER, value, _WORD(i))
            if parameter in SCALARS:
                words.append(self.scalar(parameter, member))
            elif get_origin(parameter) is Annotated:
                words += self.array(member, *parameter.__metadata__)
            else:
                words += self.members(members(parameter), member)
        return words

    def scalar(self, kind: type, value: Any) -> Any:
        names = {int: ("PyLong_AsLongLong", _WORD), float: ("PyFloat_AsDouble", _REAL)}
        word = self.call(*names.get(kind, ("PyObject_IsTrue", _INT)), value)
        self.require(self.equal(self.call("PyErr_Occurred", _POINTER), None))
        return self.code.trunc(word, _BYTE) if kind is bool else word

    def array(self, value: Any, dtype: Any, dimensions: int) -> list[Any]:
        """No reference count, no parent, the size, the item size, the address, the shape, the strides."""
        code, kind = self.code, np.dtype(dtype)
        failed = self.call("PyObject_GetBuffer", _INT, value, self.buffer, _INT(_IN_C_ORDER_WITH_FORMAT))
        self.require(self.equal(failed, 0))
        address, _, length, _, _, found, text, shape, strides = (
            code.load(code.gep(self.buffer, [_INT(0), _INT(i)])) for i in range(9)
        )
        letter = code.load(text)
        for prefix in "=", "<" if np.little_endian else ">":  # of data that lie in a file's bytes
            text = code.gep(text, [code.zext(self.equal(letter, ord(prefix)), _WORD)])
            letter = code.load(text)
        letters = (self.equal(letter, ord(each)) for each in np.typecodes["All"] if np.dtype(each) == kind)
        fits = code.and_(functools.reduce(code.or_, letters), self.equal(found, dimensions))
        # With too few dimensions, there is no shape to read.
        rows = [code.select(fits, each, code.bitcast(self.buffer, _WORDS)) for each in (shape, strides)]
        layout = [code.load(code.gep(row, [_INT(axis)])) for row in rows for axis in range(dimensions)]
        self.call("PyBuffer_Release", ir.VoidType(), self.buffer)  # the tuple keeps the array alive
        self.require(fits)
        size = code.udiv(length, _WORD(kind.itemsize))
        return [_POINTER(None), _POINTER(None), size, _WORD(kind.itemsize), address, *layout]
