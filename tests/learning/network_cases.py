"""Tiny scans and networks."""

from dataclasses import replace

import numpy as np

from atlasfuse.core.volume import Grid, Volume
from atlasfuse.learn.network import Model, Plan, Scan


def grid(shape, spacing=(1, 1, 1)):
    """A canonical grid."""
    return Grid(shape, np.diag([*spacing, 1])[[2, 1, 0, 3]])


def reoriented(volume):
    """The same voxels, stored in another order."""
    affine = volume.grid.affine.copy()
    affine[:, 3] += affine[:, 0] * (volume.grid.shape[0] - 1)
    array = volume.array[::-1].transpose(2, 0, 1)
    return Volume(array, Grid(array.shape, (affine * [-1, 1, 1, 1])[:, [2, 0, 1, 3]]))


def organs(seed, shape=(8, 32, 32), spacing=(1, 1, 1), radii=(0.25, 0.38), turn=0.0):
    """A dim ball on the left and a bright one on the right, in a body that fills the scan."""
    random = np.random.default_rng(seed)
    z, y, x = np.meshgrid(*((np.arange(n) + 0.5) / n * 2 - 1 for n in shape), indexing="ij")
    z, x = (x, z) if shape[2] == 1 else (z, x)
    y, x = y * np.cos(turn) - x * np.sin(turn), y * np.sin(turn) + x * np.cos(turn)
    codes = np.zeros(shape, np.uint16)
    for code, (side, radius) in enumerate(zip((-0.45, 0.45), radii, strict=True), 1):
        dy, dx = random.normal(size=2) * 0.03
        codes[(z / 2) ** 2 + (y - dy) ** 2 + (x - side - dx) ** 2 < radius**2] = code
    image = np.array([40, 100, 200])[codes] + random.normal(size=shape) * 8
    return Scan([Volume(image, grid(shape, spacing))], [Volume(codes, grid(shape, spacing))])


def tiny_plan(**changes):
    plan = Plan(
        classes=(3,),
        hounsfield=(False,),
        axes=(0, 1, 2),
        spacing=(1, 1, 1),
        thick=False,
        patch=(4, 16, 16),
        widths=(16, 16),
        depths=(3, 3),
        strides=(1, 2),
        guided=False,
        turn=0.2,
        mirror=None,
        steps=80,
    )
    return replace(plan, **changes)


def random_model(plan):
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(size=shape) * 1.5 / np.sqrt(np.prod(shape[1:]))
        if len(shape) > 1
        else random.uniform(0.5, 1, shape)
        for name, shape in plan.shapes()
    }
    return Model(plan, {name: array.astype(np.float32) for name, array in weights.items()})
