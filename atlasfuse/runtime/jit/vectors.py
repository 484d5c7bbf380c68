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

_LANE = ir.IntType(32)
_PAIR_PRODUCTS = (  # a processor's feature, and the lanes and name of its instruction
    ("+avx512bw", 32, "llvm.x86.avx512.pmaddw.d.512"),
    ("+avx2", 16, "llvm.x86.avx2.pmadd.wd"),
    ("+sse2", 8, "llvm.x86.sse2.pmadd.wd"),
)


class _Vector(types.Type):
    def __init__(self, lanes: int, dtype: Any = types.float32) -> None:
        self.lanes, self.dtype = lanes, dtype
        super().__init__(f"Vector{lanes}{dtype}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes))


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


def _element(vector: _Vector) -> Any:
    return vector.dtype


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


def _converted(context: Any, builder: Any, vector: Any, source: Any, wanted: _Vector) -> Any:
    kind = context.get_value_type(wanted)
    if source == wanted.dtype:
        return vector
    if source == types.float32:
        whole = builder.fptosi(_intrinsic(builder, "rint", [vector]), ir.VectorType(_LANE, wanted.lanes))
        return _converted(context, builder, whole, types.int32, wanted)
    if wanted.dtype == types.float32:
        return (builder.sitofp if source.signed else builder.uitofp)(vector, kind)
    if wanted.dtype.bitwidth < source.bitwidth:
        return builder.trunc(vector, kind)
    return (builder.sext if source.signed else builder.zext)(vector, kind)


def _compared(builder: Any, dtype: Any, relation: str, a: Any, b: Any) -> Any:
    if dtype == types.float32:
        return builder.fcmp_ordered(relation, a, b)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(relation, a, b)


def _adder(builder: Any, vector: _Vector) -> Any:
    return builder.fadd if vector.dtype == types.float32 else builder.add


_PLACE = types.Array, types.BaseTuple


@_define(simd.held, lambda like, _: types.Array(like.dtype, 1, "C"), types.Array, types.IntegerLiteral)
def _held(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    element, size = context.get_data_type(signature.return_type.dtype), signature.args[1].literal_value
    with builder.goto_entry_block():
        room = builder.alloca(ir.ArrayType(element, size))
    room.align = 64
    array, itemsize = (
        context.make_array(signature.return_type)(context, builder),
        context.get_abi_sizeof(element),
    )
    shape, strides = ([context.get_constant(types.intp, number)] for number in (size, itemsize))
    data = builder.bitcast(room, element.as_pointer())
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()


@_define(
    simd.fetch,
    lambda array, _, lanes: _Vector(lanes.literal_value, array.dtype),
    *_PLACE,
    types.IntegerLiteral,
)
@_define(simd.load, _sized, *_PLACE, types.IntegerLiteral)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes, dtype = signature.return_type.lanes, signature.args[0].dtype
    raw = builder.load(_address(context, builder, signature.args, values, lanes), align=1)
    return _converted(context, builder, raw, dtype, signature.return_type)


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


@_define(simd.prefetch, _nothing, *_PLACE)
def _prefetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = builder.bitcast(_address(context, builder, signature.args, values, 1), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, _LANE, _LANE, _LANE])
    reading, into_second_level, data = _LANE(0), _LANE(2), _LANE(1)
    callee = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(callee, [address, reading, into_second_level, data])
    return context.get_dummy_value()


@_define(simd.splat_like, _first, _Vector, types.Number)
@_define(simd.splat, _sized, types.Number, types.IntegerLiteral)
def _splat(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    wanted, at = signature.return_type, isinstance(signature.args[0], _Vector)
    value = context.cast(builder, values[at], signature.args[at], wanted.dtype)
    one = builder.insert_element(ir.Constant(context.get_value_type(wanted), None), value, _LANE(0))
    return _shuffle(builder, one, one, [0] * wanted.lanes)


@_define(simd.convert, lambda vector, to: _Vector(vector.lanes, to.dtype), _Vector, types.NumberClass)
def _convert(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _converted(context, builder, values[0], signature.args[0].dtype, signature.return_type)


@_define(simd.bits, lambda vector: _Vector(vector.lanes, types.int32), _Vector)
def _bits(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.bitcast(values[0], context.get_value_type(signature.return_type))


@_define(simd.pair_products, lambda a, _: _Vector(a.lanes // 2, types.int32), _Vector, _Vector)
def _pair_products(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """x86's instruction is named, as LLVM loses sight of the pattern once a part has left its loop."""
    lanes, features = signature.args[0].lanes, context.codegen().magic_tuple()[2].split(",")
    for feature, width, name in _PAIR_PRODUCTS:
        if feature in features and lanes >= width:
            kind = ir.FunctionType(
                ir.VectorType(_LANE, width // 2), [ir.VectorType(ir.IntType(16), width)] * 2
            )
            callee = cgutils.get_or_insert_function(builder.module, kind, name)
            parts = [
                builder.call(callee, [_shuffle(builder, v, v, range(at, at + width)) for v in values])
                for at in range(0, lanes, width)
            ]
            while len(parts) > 1:
                parts = [*parts[2:], _shuffle(builder, parts[0], parts[1], range(2 * parts[0].type.count))]
            return parts[0]
    products = builder.mul(*(builder.sext(value, ir.VectorType(_LANE, lanes)) for value in values))
    return builder.add(*(_shuffle(builder, products, products, range(odd, lanes, 2)) for odd in (0, 1)))


@_define(simd.multiply_add, _first, *[_Vector] * 3)
def _multiply_add(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _intrinsic(builder, "fmuladd", values)


@_define(simd.magnitude, _first, _Vector)
def _magnitude(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _intrinsic(builder, "fabs", values)


@_define(simd.inverse_root, _first, _Vector)
def _inverse_root(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.fdiv(ir.Constant(values[0].type, 1.0), _intrinsic(builder, "sqrt", values))


@_define(simd.if_greater, lambda *vectors: vectors[2], *[_Vector] * 4)
def _if_greater(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.select(_compared(builder, signature.args[0].dtype, ">", *values[:2]), *values[2:])


@_define(simd.if_equal, lambda *vectors: vectors[2], *[_Vector] * 4)
def _if_equal(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.select(_compared(builder, signature.args[0].dtype, "==", *values[:2]), *values[2:])


@_define(simd.less, lambda *_: types.int64, _Vector, _Vector)
def _less(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes = _compared(builder, signature.args[0].dtype, "<", *values)
    bits = builder.bitcast(lanes, ir.IntType(values[0].type.count))
    return builder.zext(bits, ir.IntType(64))


@_define(simd.lowest_bit, _first, types.Integer)
def _lowest_bit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.cttz(values[0], cgutils.false_bit)


@_define(simd.rotate, _first, _Vector)
def _rotate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _shuffle(builder, values[0], values[0], [*range(1, values[0].type.count), 0])


@_define(
    simd.alternate, lambda vector, _: _Vector(vector.lanes // 2, vector.dtype), _Vector, types.IntegerLiteral
)
def _alternate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _shuffle(
        builder, values[0], values[0], range(signature.args[1].literal_value, values[0].type.count, 2)
    )


@_define(simd.weave, _first, _Vector, _Vector, types.IntegerLiteral)
def _weave(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    lanes, first = values[0].type.count, signature.args[2].literal_value
    return _shuffle(
        builder, values[0], values[1], (at + side for at in range(first, lanes, 2) for side in (0, lanes))
    )


@_define(simd.fold, _first, _Vector, _Vector)
def _fold(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (a, b), add = values, _adder(builder, signature.args[0])
    return add(*(_shuffle(builder, a, b, range(odd, 2 * a.type.count, 2)) for odd in (0, 1)))


def _reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = combine(*(_shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half)))
    return builder.extract_element(vector, _LANE(0))


@_define(simd.total, _element, _Vector)
def _total(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _reduce(builder, values[0], _adder(builder, signature.args[0]))


@_define(simd.largest, _element, _Vector)
def _largest(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _reduce(builder, values[0], lambda a, b: _if_greater(context, builder, signature, (a, b, a, b)))


@_define(simd.smallest, _element, _Vector)
def _smallest(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _reduce(builder, values[0], lambda a, b: _if_greater(context, builder, signature, (a, b, b, a)))


@_define(operator.neg, _first, _Vector)
def _negative(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return (builder.fneg if signature.return_type.dtype == types.float32 else builder.neg)(values[0])


def _arithmetic(for_floats: str, for_integers: str, *operators: Any) -> None:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats = signature.return_type.dtype == types.float32
        return getattr(builder, for_floats if floats else for_integers)(*values)

    for function in operators:
        _define(function, lambda a, b: a if a == b else None, _Vector, _Vector)(emit)


_arithmetic("fadd", "add", operator.add, operator.iadd)
_arithmetic("fsub", "sub", operator.sub, operator.isub)
_arithmetic("fmul", "mul", operator.mul, operator.imul)
_arithmetic("fdiv", "", operator.truediv)
_arithmetic("", "and_", operator.and_, operator.iand)
_arithmetic("", "or_", operator.or_, operator.ior)
