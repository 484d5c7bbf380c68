"""The types of kernels' parameters, and how their values reach machine code. Arrays are in C order."""

import ctypes
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from atlasfuse.runtime.arrays import Array

f32_1d = Annotated[Array, np.float32, 1]
f32_2d = Annotated[Array, np.float32, 2]
f32_3d = Annotated[Array, np.float32, 3]
f32_4d = Annotated[Array, np.float32, 4]
f32_5d = Annotated[Array, np.float32, 5]
f64_1d = Annotated[Array, np.float64, 1]
f64_2d = Annotated[Array, np.float64, 2]
f64_3d = Annotated[Array, np.float64, 3]
i16_1d = Annotated[Array, np.int16, 1]
i16_2d = Annotated[Array, np.int16, 2]
i16_3d = Annotated[Array, np.int16, 3]
i16_5d = Annotated[Array, np.int16, 5]
i32_1d = Annotated[Array, np.int32, 1]
i32_2d = Annotated[Array, np.int32, 2]
i32_3d = Annotated[Array, np.int32, 3]
i64_1d = Annotated[Array, np.int64, 1]
i64_2d = Annotated[Array, np.int64, 2]
u8_1d = Annotated[Array, np.uint8, 1]
u8_2d = Annotated[Array, np.uint8, 2]
u8_3d = Annotated[Array, np.uint8, 3]
u16_1d = Annotated[Array, np.uint16, 1]
u16_2d = Annotated[Array, np.uint16, 2]
u16_3d = Annotated[Array, np.uint16, 3]
u16_4d = Annotated[Array, np.uint16, 4]
u32_1d = Annotated[Array, np.uint32, 1]
bool_1d = Annotated[Array, np.bool_, 1]
bool_2d = Annotated[Array, np.bool_, 2]
bool_3d = Annotated[Array, np.bool_, 3]
Triple = tuple[int, ...]  # three of them: a shape, a position or a radius, as z, y, x

SCALARS: dict[Any, Any] = {int: ctypes.c_int64, float: ctypes.c_double, bool: ctypes.c_uint8}


class Kernel(NamedTuple):
    function: Callable[..., Any]
    parameters: list[Any]
    returns: Any
    reassociate: bool = False


def members(parameter: Any) -> list[Any]:
    """The types in a tuple or NamedTuple type."""
    if parameter == Triple:
        return [int] * 3
    return list(get_args(parameter) or get_type_hints(parameter, include_extras=True).values())


def _check(dtype: Any, dimensions: int, array: Array) -> None:
    if array.dtype != dtype or array.ndim != dimensions or not array.flags.c_contiguous:
        raise TypeError(
            f"a kernel expected a C-ordered {dimensions}D {dtype.__name__} array, "
            f"not {array.dtype} of shape {array.shape} and strides {array.strides}"
        )


def converting(function: Callable[..., Any], kernel: Kernel, array_class: Any = np.ndarray) -> Any:
    """`function`, with its arguments and result in exactly the types that the kernel declares."""

    def convert(parameter: Any, value: Any) -> Any:
        if parameter in SCALARS:
            return parameter(value)
        if get_origin(parameter) is Annotated:  # to numba, a read-only array is of another type
            _check(parameter.__metadata__[0], parameter.__metadata__[1], value)
            return elements(value, (0,) * value.ndim, value.size).reshape(value.shape).view(array_class)
        parts = [convert(*pair) for pair in zip(members(parameter), value, strict=True)]
        return tuple(parts) if get_origin(parameter) else parameter(*parts)

    def call(*values: Any) -> Any:
        result = function(*(convert(*pair) for pair in zip(kernel.parameters, values, strict=True)))
        return kernel.returns(result) if kernel.returns in SCALARS else None

    return call


class Widening(np.ndarray):
    """Lets Python count as compiled code does: small integers widen when read, and wrap when written."""

    def __getitem__(self, index: Any) -> Any:
        value = np.ndarray.__getitem__(*self._place(index))
        return int(value) if isinstance(value, np.integer) else value

    def __setitem__(self, index: Any, value: Any) -> None:
        np.ndarray.__setitem__(*self._place(index), np.asarray(value).astype(self.dtype))

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def _place(self, index: Any) -> tuple[Any, Any]:
        parts: Any = index if isinstance(index, tuple) else (index,)
        beyond = len(parts) == self.ndim and all(map(np.isscalar, parts)) and parts[-1] >= self.shape[-1]
        return (elements(self, parts, 1), 0) if beyond else (self, index)


def elements(array: Array, index: tuple[Any, ...], count: int) -> Array:
    """As in a kernel, an index may run past the end of a row or view, into the array that it was cut from."""
    address = array.ctypes.data + sum(int(i) * step for i, step in zip(index, array.strides, strict=True))
    memory: Any = (ctypes.c_char * (count * array.itemsize)).from_address(address)
    return np.ndarray(count, array.dtype, memory)
