"""The LLVM instructions behind `jit.simd`. Importing this teaches them to numba."""

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from atlasfuse.runtime.jit import simd

_FLOAT, _LANE = ir.FloatType(), ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _define(function: Any, result: Callable[..., Any], *parameters: Any) -> Callable[[Any], Any]:
    """Let the decorated emitter stand for `function`; `result` gives its type from the arguments' types."""

    def typer(*arguments: Any) -> Any:
        matches = all(isinstance(given, kind) for given, kind in zip(arguments, parameters, strict=True))
        return result(*arguments) if matches else None

    names = (
        inspect.Parameter(f"p{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(parameters))
    )
    typer.pysig = inspect.Signature(list(names))  # type: ignore[attr-defined]
    type_callable(function)(lambda context: typer)
    return lower_builtin(function, *parameters)


def _first(*arguments: Any) -> Any:
    return arguments[0]


def _sized(*arguments: Any) -> Any:
    return _Vector(arguments[-1].literal_value)


def _nothing(*_: Any) -> Any:
    return types.none


def _address(context: Any, builder: Any, kinds: Any, values: Any, lanes: int) -> Any:
    """A pointer to `lanes` elements, from the types and values of an array and an index."""
    array = context.make_array(kinds[0])(context, builder, values[0])
    parts = zip(cgutils.unpack_tuple(builder, values[1]), kinds[1], strict=True)
    index = [context.cast(builder, part, kind, types.intp) for part, kind in parts]
    element = cgutils.get_item_pointer(context, builder, kinds[0], array, index)
    return builder.bitcast(element, ir.VectorType(context.get_data_type(kinds[0].dtype), lanes).as_pointer())


def _shuffle(builder: Any, a: Any, b: Any, order: Iterable[int]) -> Any:
    lanes = list(order)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_LANE, len(lanes)), lanes))


def _intrinsic(builder: Any, name: str, arguments: Any) -> Any:
    vector = arguments[0].type
    kind = ir.FunctionType(vector, [vector] * len(arguments))
    callee = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{vector.count}f32")
    return builder.call(callee, arguments)


_PLACE = types.Array, types.BaseTuple


@_define(simd.load, _sized, *_PLACE, types.IntegerLiteral)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes, dtype = signature.return_type.lanes, signature.args[0].dtype
    raw = builder.load(_address(context, builder, signature.args, values, lanes), align=1)
    if dtype == types.float32:
        return raw
    return (builder.sitofp if dtype.signed else builder.uitofp)(raw, ir.VectorType(_FLOAT, lanes))


@_define(simd.store, _nothing, *_PLACE, _Vector)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.store(
        values[2], _address(context, builder, signature.args, values, values[2].type.count), align=1
    )
    return context.get_dummy_value()


@_define(simd.move, _nothing, *_PLACE, *_PLACE, types.IntegerLiteral)
def _move(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes = signature.args[4].literal_value
    raw = builder.load(_address(context, builder, signature.args, values, lanes), align=1)
    builder.store(raw, _address(context, builder, signature.args[2:], values[2:], lanes), align=1)
    return context.get_dummy_value()


@_define(simd.splat, _sized, types.Number, types.IntegerLiteral)
def _splat(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes = signature.return_type.lanes
    value = context.cast(builder, values[0], signature.args[0], types.float32)
    one = builder.insert_element(ir.Constant(ir.VectorType(_FLOAT, lanes), None), value, _LANE(0))
    return _shuffle(builder, one, one, [0] * lanes)


@_define(simd.multiply_add, _first, *[_Vector] * 3)
def _multiply_add(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _intrinsic(builder, "fmuladd", values)


@_define(simd.magnitude, _first, _Vector)
def _magnitude(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _intrinsic(builder, "fabs", values)


@_define(simd.inverse_root, _first, _Vector)
def _inverse_root(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.fdiv(ir.Constant(values[0].type, 1.0), _intrinsic(builder, "sqrt", values))


@_define(simd.if_greater, _first, *[_Vector] * 4)
def _if_greater(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])


@_define(simd.if_equal, _first, *[_Vector] * 4)
def _if_equal(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", *values[:2]), *values[2:])


@_define(simd.less, lambda *_: types.int64, _Vector, _Vector)
def _less(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered("<", *values), ir.IntType(values[0].type.count))
    return builder.zext(bits, ir.IntType(64))


@_define(simd.rotate, _first, _Vector)
def _rotate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _shuffle(builder, values[0], values[0], [*range(1, values[0].type.count), 0])


@_define(simd.fold, _first, _Vector, _Vector)
def _fold(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    a, b = values
    return builder.fadd(*(_shuffle(builder, a, b, range(odd, 2 * a.type.count, 2)) for odd in (0, 1)))


def _reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = combine(*(_shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half)))
    return builder.extract_element(vector, _LANE(0))


@_define(simd.total, lambda _: types.float32, _Vector)
def _total(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _reduce(builder, values[0], builder.fadd)


@_define(simd.largest, lambda _: types.float32, _Vector)
def _largest(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _reduce(builder, values[0], lambda a, b: _if_greater(context, builder, None, (a, b, a, b)))


def _arithmetic(instruction: str, *operators: Any) -> None:
    for function in operators:
        define = _define(function, _first, _Vector, _Vector)
        define(lambda context, builder, signature, values: getattr(builder, instruction)(*values))


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)
