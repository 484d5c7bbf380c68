"""What a network is: its plan, the layers that follow from that, and their weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from atlasfuse.core.volume import Array
from atlasfuse.errors import AtlasfuseError

EPSILON = 1e-5  # added to the variance in batch normalisation
NORMS = ("gain", "bias", "mean", "variance")  # what batch normalisation holds for each channel


class Convolution(NamedTuple):
    """`depth` x 3 x 3, then batch normalisation and a rectifier."""

    name: str
    inputs: int
    outputs: int
    depth: int
    stride: tuple[int, int, int] = (1, 1, 1)


class Level(NamedTuple):
    """One resolution: `enter` and `encode` on the way down; `decode` after adding the level below."""

    enter: Convolution
    encode: Convolution
    decode: Convolution

    @property
    def rise(self) -> str:
        """The name of the transposed convolution that undoes the stride of `enter`."""
        return f"{self.enter.name}.rise"


@dataclass(frozen=True)
class Plan:
    """Sizes are in the network's own axes: slices, rows, columns."""

    classes: tuple[int, ...]  # in each group of labels that exclude each other, with the background
    hounsfield: tuple[bool, ...]  # for each channel: is it CT?
    axes: tuple[int, ...]  # the canonical axis that each of the network's is
    spacing: tuple[float, ...]  # mm
    thick: bool  # then slices are neither tilted nor, where that can be avoided, interpolated
    patch: tuple[int, ...]
    widths: tuple[int, ...]  # channels at each level
    depths: tuple[int, ...]  # slices that each level's kernels span
    strides: tuple[int, ...]  # slices of the level above in one of each level
    guided: bool  # is it told where the atlases put the structures? See `prior`.
    turn: float  # standard deviation of the training patches' rotation in their plane, in radians
    mirror: tuple[tuple[int, ...], ...] | None  # in each group, each code's mirror image; 0 if it has no twin
    steps: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Plan:
        return cls(**{name: _frozen(value) for name, value in fields.items()})

    @property
    def unit(self) -> tuple[int, int, int]:
        """The voxels in one of the lowest level. An input's sizes are multiples of these."""
        side = 2 ** (len(self.widths) - 1)
        return math.prod(self.strides), side, side

    def cell(self, spacing: Sequence[float]) -> Array:
        """A scan's voxels in one of the second level, along the canonical axes."""
        edges = np.multiply(self.spacing, self.levels[1].enter.stride)[np.argsort(self.axes)]
        return np.maximum(edges / spacing, 1)

    @property
    def levels(self) -> list[Level]:
        levels = []
        inputs = len(self.hounsfield), *self.widths
        for n, (width, depth, stride) in enumerate(zip(self.widths, self.depths, self.strides, strict=True)):
            enter = Convolution(f"enter{n}", inputs[n], width, depth, (stride, 2, 2) if n else (1, 1, 1))
            decode = Convolution(f"decode{n}", width, width, depth)
            levels.append(Level(enter, Convolution(f"encode{n}", width, width, depth), decode))
        return levels

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of every array of weights."""
        for number, level in enumerate(self.levels):
            for layer in level:
                yield f"{layer.name}.kernel", (layer.outputs, layer.inputs, layer.depth, 3, 3)
                yield from ((f"{layer.name}.{part}", (layer.outputs,)) for part in NORMS)
            if number:
                yield f"{level.rise}.kernel", (level.enter.outputs, level.enter.inputs, *level.enter.stride)
        for group, classes in enumerate(self.classes):
            yield f"head{group}.matrix", (classes, self.widths[0])
            yield f"head{group}.bias", (classes,)
            if self.guided:  # what each label's share in the prior adds to the second level
                yield f"hint{group}.matrix", (classes, self.widths[1])


@dataclass(frozen=True, eq=False)
class Model:
    plan: Plan
    weights: Mapping[str, Array]  # float32

    def __post_init__(self) -> None:
        # The kernels that apply the weights check no bounds.
        if {name: array.shape for name, array in self.weights.items()} != dict(self.plan.shapes()):
            raise AtlasfuseError("the network's weights do not fit its plan. Train it again.")


def folded(weights: Mapping[str, Any], name: str) -> tuple[Any, Any]:
    """A convolution's kernel and bias with its normalisation worked in, from arrays or tensors."""
    gain, bias, mean, variance = (weights[f"{name}.{part}"] for part in NORMS)
    scale = gain / (variance + EPSILON) ** 0.5
    return weights[f"{name}.kernel"] * scale.reshape(-1, 1, 1, 1, 1), bias - mean * scale


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
