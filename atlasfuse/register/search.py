"""Starting points: where in the target the atlas's structures may lie, and how they are turned."""

from collections.abc import Sequence

import numpy as np

from atlasfuse.core.volume import Array, Box
from atlasfuse.register.matching import correlate, in_bytes
from atlasfuse.register.scan import Lattice, Scan, edge_for
from atlasfuse.register.transform import Transform, mapped_box, scaling, sizes_of, start_of, whole
from atlasfuse.register.view import View
from atlasfuse.register.zone import Zone
from atlasfuse.runtime.jit.simd import LANES
from atlasfuse.runtime.workers import Workers

TURNS = 12  # in the plane of the slices
SCALES = 0.7, 0.85, 1.2, 1.4
ACROSS = 11  # voxels across the structures
SAMPLES = 120  # of the template's voxels
TARGET_VOXELS = 60_000  # at most
REACH = 0.5  # around the structures, as a share of their size


def dwarfs(zone: Zone, target: Scan) -> bool:
    """Is the target so small beside the structures that a search would fill the memory, and find nothing?"""
    ratios = zone.size / ACROSS / (target.spacing * target.grid.shape / 2)
    return bool(np.maximum(ratios[target.spatial], 1).prod() > 40)


def header_start(target: Scan, atlas: Scan) -> Array:
    """The matrix from the target's indices to the atlas's that their headers imply."""
    matrix = np.linalg.solve(atlas.affine, target.affine)
    for axis in np.flatnonzero(~target.spatial):  # two 2D images are taken to show the same plane
        matrix[axis], matrix[:, axis] = np.eye(4)[axis], np.eye(4)[axis]
    return matrix


def centred(target: Scan, atlas: Scan) -> Array:
    """The headers' matrix, shifted so that the centres of the two scans meet."""
    matrix = header_start(target, atlas)
    centres = [(np.array(scan.grid.shape) - 1) / 2 for scan in (target, atlas)]
    matrix[:3, 3] = centres[1] - matrix[:3, :3] @ centres[0]
    return matrix


def poses(target: Scan, atlas: Scan, *, widely: bool) -> list[Array]:
    """The headers' own, then turns in the plane of the slices; `widely`, other turns and sizes too."""
    header = header_start(target, atlas)
    # Slices are across the axis of the longest edge, unless the voxels are nearly cubes.
    edges = np.where(target.spatial, target.spacing, np.inf)
    axis = int(edges.argmax()) if edges.max() > 1.5 * np.median(edges) or not target.spatial.all() else 0
    turns = [360 * turn / TURNS for turn in range(TURNS)]
    found = [_turned(header, target, axis, turn) for turn in turns]
    if widely:
        others = [other for other in range(3) if other != axis and target.spatial.all()]
        found += [_turned(header, target, other, angle) for other in others for angle in (-30, 30, -90, 90)]
        if others:  # with the slices in the opposite order
            found += [_turned(_turned(header, target, others[0], 180), target, axis, turn) for turn in turns]
        found += [_turned(header, target, axis, 0, scale) for scale in SCALES]
    return found


def _turned(matrix: Array, target: Scan, axis: int, degrees: float, scale: float = 1) -> Array:
    """`matrix` after a turn about one of the target's axes."""
    turn, plane, angle = np.eye(4), [other for other in range(3) if other != axis], np.radians(degrees)
    turn[np.ix_(plane, plane)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    return (
        matrix @ scaling(np.where(target.spatial, scale, 1) / target.spacing) @ turn @ scaling(target.spacing)
    )


def best_shifts(view: View, matrices: Sequence[Array]) -> list[tuple[float, Array]]:
    """For each matrix, the best score that a shift gives, and the matrix with that shift."""
    target, zone = view.target, view.zone
    everywhere = whole(target.grid.shape)
    edge = max(zone.size / ACROSS, edge_for(target, everywhere, TARGET_VOXELS))
    reach = max(REACH, 3 * edge / zone.size)
    lattice, context = Lattice.over(target, everywhere, edge), view.atlas.around(zone.box, reach * zone.size)
    # Each template is centred on the structures' centre, which then visits every voxel of the lattice.
    centre = np.array([*(start_of(zone.box) + (np.array(sizes_of(zone.box)) - 1) / 2), 1])
    placed = [np.column_stack([(matrix @ lattice.matrix)[:, :3], centre]) for matrix in matrices]
    boxes = [mapped_box(np.linalg.inv(to_atlas), context) for to_atlas in placed]
    radii = np.max([[max(-side.start, side.stop) for side in box] for box in boxes], 0) * target.spatial
    # It goes beyond a target that is too small to show all of the structures.
    beyond = (
        np.rint(np.maximum(zone.size / lattice.spacing - lattice.shape, 0) / 2).astype(int) * target.spatial
    )
    visited = np.array(lattice.shape) + 2 * beyond
    scene = np.pad(
        in_bytes(view.scene(lattice, slopes=True))[:-LANES].reshape(-1, *lattice.shape),
        [(0, 0), *zip(radii + beyond, radii + beyond + [0, 0, LANES], strict=True)],
    )
    rows = np.ravel_multi_index(
        np.ix_(*map(np.arange, (0, 0, 0), visited, (1, 1, LANES))), scene.shape[1:]
    ).ravel()
    slopes = len(scene) - 3 * len(target.channels)  # the first of them
    channels = np.arange(len(scene)) * scene[0].size

    def best_shift(pose: tuple[Array, Box]) -> tuple[float, Array]:
        to_atlas, box = pose
        box = tuple(
            side if spatial else slice(0, 1) for side, spatial in zip(box, target.spatial, strict=True)
        )
        window = Lattice(sizes_of(box), lattice.spacing, scaling(1, start_of(box)), lattice.edge)
        template = view.template(Transform(to_atlas), window, slopes=True).reshape(len(scene), -1)
        importance = zone.importance(Transform(to_atlas @ window.matrix), window.shape, reach).ravel()
        # An even sample of the voxels, each as likely as it is important and telling.
        running = np.cumsum(importance * np.square(template).sum(0), dtype=float)
        voxels = np.searchsorted(running, (np.arange(SAMPLES) + 0.5) / SAMPLES * running[-1])
        places = np.unravel_index(voxels, window.shape) + (start_of(box) + radii)[:, None]
        taps = np.ravel_multi_index(tuple(places), scene.shape[1:])
        weights = template.take(voxels, 1)
        weights /= np.square(weights).sum() + np.float32(1e-9)
        scores = np.empty((len(scene), rows.size, LANES), np.float32)
        correlate(scene.ravel(), channels, taps, weights, rows, scores)  # one by one, they fit in the cache
        # Slopes tell most if all agree, or all are inverted.
        merit = scores[:slopes].sum(0) + np.abs(scores[slopes:].sum(0))
        merit = merit.reshape(*visited[:2], -1)[..., : visited[2]]
        shift = np.array(np.unravel_index(merit.argmax(), merit.shape)) - beyond
        return float(merit.max()), to_atlas @ scaling(1, -shift) @ np.linalg.inv(lattice.matrix)

    return Workers.current().map(best_shift, zip(placed, boxes, strict=True))
