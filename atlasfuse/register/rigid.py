"""How one person moved between two scans: Gauss-Newton steps on descriptors, which ignore the contrast."""

import numpy as np

from atlasfuse.core.volume import Array, clip_box
from atlasfuse.register.descriptors import describe, likeness
from atlasfuse.register.scan import Lattice, Scan, edge_for
from atlasfuse.register.search import header_start
from atlasfuse.register.transform import Transform, mapped_box, scaling, sizes_of, whole

_VOXELS = 60_000  # at most, where the scans overlap. A much coarser start would tilt a slab.
_MOST_STEPS, _SETTLED = 60, 0.005  # in edges
_STRIDE = 1.5  # what only one contrast shows adds to the curvature, so plain steps fall short


def rigid_match(first: Scan, other: Scan) -> tuple[Array, float]:
    """The matrix from the first's indices to the other's, and their likeness through it. Both are 3D."""
    matrix = header_start(first, other)
    box = clip_box(mapped_box(np.linalg.inv(matrix), whole(other.grid.shape)), first.grid.shape)
    if box is None or min(sizes_of(box)) < 2:
        return matrix, 0.0
    lattice = Lattice.over(first, box, max(edge_for(first, box, _VOXELS), other.spacing.min()))
    # Places are in the lattice's edges, from its centre, so that no step depends on the unit.
    steps = lattice.spacing / lattice.edge
    to_places = scaling(steps, -steps * (np.array(lattice.shape) - 1) / 2)
    to_scan = lattice.matrix @ np.linalg.inv(to_places)
    places = (np.indices(lattice.shape).reshape(3, -1).T * steps + to_places[:3, 3]).astype(np.float32)
    image = first.sample(Transform(np.eye(4)), lattice)
    fixed = describe(image, lattice)
    slopes = np.stack(
        [np.gradient(fixed, float(steps[a]), axis=1 + a).reshape(len(fixed), -1) for a in range(3)], -1
    )
    derivatives = np.concatenate([np.cross(places, slopes), slopes], -1)  # by three turns and three shifts
    curvatures = np.einsum("dva,dvb->vab", derivatives, derivatives)
    for _ in range(_MOST_STEPS):
        moved = other.sample(Transform(matrix), lattice)
        # Both lack the same voxels, so that the end of a scan is no edge to be matched.
        fixed, moving = describe(image + 0 * moved, lattice), describe(moved + 0 * image, lattice)
        pull = np.einsum("dv,dva->a", (fixed - moving).reshape(len(fixed), -1), derivatives)
        step = _STRIDE * np.linalg.lstsq(curvatures[fixed.any(0).ravel()].sum(0), pull)[0]
        matrix = matrix @ to_scan @ _motion(*step.reshape(2, 3)) @ np.linalg.inv(to_scan)
        if np.abs(np.cross(step[:3], places[0])).max() + np.abs(step[3:]).max() < _SETTLED:
            break
    return matrix, likeness(fixed, moving, np.ones(lattice.shape, np.float32))


def _motion(turn: Array, shift: Array) -> Array:
    """Cayley's formula makes an exact rotation of a small turn."""
    half, matrix = np.cross(np.eye(3), turn / 2), scaling(1, shift)
    matrix[:3, :3] = np.linalg.solve(np.eye(3) - half, np.eye(3) + half)
    return matrix
