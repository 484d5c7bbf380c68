"""Starting points for the affine step: where in the target the atlas's structures may lie."""

import math
from collections.abc import Iterator

import numpy as np

from atlasfuse.core.volume import Array, Box
from atlasfuse.register.scan import Lattice, Scan, edge_for
from atlasfuse.register.transform import mapped_box, scaling, whole

_TEMPLATE_VOXELS, _TARGET_VOXELS = 8_000, 200_000
_LEAST_OVERLAP = 0.4  # of the most that any shift gives
_TURNS = (-25, 25, 90, -90, 180)  # degrees


def header_start(target: Scan, atlas: Scan) -> Array:
    """The matrix from the target's indices to the atlas's that their headers imply."""
    matrix = np.linalg.solve(atlas.pose @ scaling(atlas.spacing), target.pose @ scaling(target.spacing))
    for axis in np.flatnonzero(~target.spatial):  # two 2D images are taken to show the same plane
        matrix[axis], matrix[:, axis] = np.eye(4)[axis], np.eye(4)[axis]
    return matrix


def centred(matrix: Array, target: Scan, atlas: Scan) -> Array:
    """`matrix`, shifted so that the centres of the two scans meet."""
    centres = [(np.array(scan.grid.shape) - 1) / 2 for scan in (target, atlas)]
    return scaling(1, centres[1] - matrix[:3, :3] @ centres[0] - matrix[:3, 3]) @ matrix


def turned(matrix: Array, target: Scan) -> Iterator[Array]:
    """`matrix` after turns about each axis, for a patient who lies otherwise than the header says."""
    for plane in ((0, 1), (0, 2), (1, 2)):
        for angle in np.radians(_TURNS) if target.spatial[list(plane)].all() else ():
            turn = np.eye(4)
            turn[np.ix_(plane, plane)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
            yield matrix @ scaling(1 / target.spacing) @ turn @ scaling(target.spacing)


def best_shift(matrix: Array, target: Scan, atlas: Scan, context: Box) -> tuple[float, Array]:
    """The best correlation of the atlas's `context` with the target, and `matrix` shifted to give it."""
    edge = max(
        edge_for(atlas, context, _TEMPLATE_VOXELS), edge_for(target, whole(target.grid.shape), _TARGET_VOXELS)
    )
    lattice = Lattice.over(target, whole(target.grid.shape), edge)
    to_atlas = centred(matrix, target, atlas) @ lattice.matrix
    box = mapped_box(np.linalg.inv(to_atlas), context)
    to_atlas = to_atlas @ scaling(1, [side.start for side in box])
    template = atlas.sample(to_atlas, [side.stop - side.start for side in box])
    merit = shifted_correlations(target.sample(lattice.matrix, lattice.shape), template)
    shift = np.array(np.unravel_index(merit.argmax(), merit.shape)) + 1 - template.shape[1:]
    return float(merit.max()), to_atlas @ scaling(1, -shift) @ np.linalg.inv(lattice.matrix)


def shifted_correlations(image: Array, template: Array) -> Array:
    """Correlation over the finite voxels for every shift, discounted where the two overlap little.

    Both are (C, Z, Y, X). At index i of the result, the template's last voxel lies on the image's voxel i.
    This is Padfield's masked correlation (2012), averaged over the channels.
    """
    shape = [a + b - 1 for a, b in zip(image.shape[1:], template.shape[1:], strict=True)]
    padded = [8 * math.ceil(size / 8) if size > 1 else 1 for size in shape]

    def spectra(channel: Array) -> list[Array]:
        known = np.isfinite(channel)
        values = np.where(known, channel, 0).astype(float)
        return [np.fft.rfftn(power, padded, (0, 1, 2)) for power in (known, values, values**2)]

    total = np.zeros(shape)
    for a, b in zip(map(spectra, image), map(spectra, template[:, ::-1, ::-1, ::-1]), strict=True):
        count, sum_a, sum_b, squares_a, squares_b, products = (
            np.fft.irfftn(a[i] * b[j], padded, (0, 1, 2))[whole(shape)]
            for i, j in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (1, 1))
        )
        count = np.maximum(np.rint(count), 1)
        floor = 1e-4 * count  # so that flat air matches nothing
        spread = (squares_a - sum_a**2 / count + floor) * (squares_b - sum_b**2 / count + floor)
        overlap = count / count.max()
        merit = (products - sum_a * sum_b / count) / np.sqrt(spread) * np.sqrt(overlap)
        total += np.where(overlap >= _LEAST_OVERLAP, merit, -1)
    return total / len(image)
