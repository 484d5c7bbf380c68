"""An atlas seen through a transform: sources on the target's grid that resample when they are read."""

from dataclasses import replace

import numpy as np

from atlasfuse.core.layers import label_map, plan_disjoint, present_labels
from atlasfuse.core.structures import Atlas, Segmentation
from atlasfuse.core.volume import Array, Grid, Source, Volume, clip_box
from atlasfuse.register.contrast import matched
from atlasfuse.register.points import moved_points
from atlasfuse.register.scan import read_values
from atlasfuse.register.transform import Transform, mapped, scaling, start_of, whole
from atlasfuse.register.zone import Zone


def warped_atlas(atlas: Atlas, transform: Transform, grid: Grid) -> Atlas:
    """`transform` takes the indices of `grid.canonical()` to those of the first image's canonical grid."""
    target, own = grid.canonical(), atlas.images[0].grid.canonical()

    def image(source: Source[Volume]) -> Source[Volume]:
        def read() -> Volume:
            values = read_values(source, own, atlas.coverage)
            return Volume(transform.image(values, whole(target.shape)), target).on(grid)

        return Source(source.name, grid, read, source.files)

    def layer(labels: Volume) -> Volume:
        labels = labels.trimmed()
        box = labels.grid.box_in(own)
        # One voxel of background all round, or the labels at the edges would meet no rival there.
        box = clip_box(tuple(slice(side.start - 1, side.stop + 1) for side in box), own.shape) or box
        reached = clip_box(transform.origin_of(box), target.shape) or (slice(0, 1),) * 3
        to_box = transform.then(scaling(1, -start_of(box)))
        return Volume(to_box.labels(labels.on(own.crop(box)).array, reached), target.crop(reached))

    def labels() -> Segmentation:
        segmentation = atlas.labels.read()
        points = tuple(
            replace(each, points=moved_points(each.points, transform, target, own))
            for each in segmentation.landmarks
        )
        layers = segmentation.layers
        if len(layers) > 1:  # structures that only touch would grow into each other if they were moved apart
            groups = plan_disjoint(segmentation, present_labels(segmentation)) or [()]
            layers = tuple(label_map(segmentation, group) for group in groups)
        return replace(segmentation, grid=grid, layers=tuple(map(layer, layers)), landmarks=points)

    def coverage() -> Volume:
        if atlas.coverage:
            known = transform.labels(atlas.coverage.read().on(own).array != 0, whole(target.shape))
        else:
            known = transform.lands_in(own.shape, whole(target.shape))
        return Volume(known, target).on(grid)

    return replace(
        atlas,
        labels=Source(atlas.labels.name, grid, labels, atlas.labels.files),
        images=tuple(map(image, atlas.images)),
        coverage=Source(atlas.name, grid, coverage),
    )


def in_contrast_of(
    target: Source[Volume], image: Source[Volume], zone: Zone, transform: Transform
) -> Source[Volume]:
    """A warped image, with intensities like the target's."""

    def read() -> Volume:
        grid = image.grid.canonical()
        region = zone.importance(transform, grid.shape, 0.15) > 0
        return Volume(matched(read_values(image, grid), read_values(target, grid), region), grid).on(
            image.grid
        )

    return replace(image, read=read)


def in_world(transform: Transform, target: Grid, atlas: Grid) -> tuple[Array, Array, Grid]:
    """In RAS mm: the matrix from target to atlas, the (3, Z, Y, X) displacements before it, their grid."""
    grid = Grid(transform.nodes, target.canonical().affine @ np.linalg.inv(transform.lattice))
    shifts = mapped(grid.affine * [1, 1, 1, 0], transform.shifts)
    return _world_matrix(transform.matrix, target, atlas), shifts, grid


def turn(matrix: Array, target: Grid, atlas: Grid) -> float:
    """By how many degrees a matrix between indices turns the world."""
    left, _, right = np.linalg.svd(_world_matrix(matrix, target, atlas)[:3, :3])
    return float(np.degrees(np.arccos(np.clip((np.trace(left @ right) - 1) / 2, -1, 1))))


def _world_matrix(matrix: Array, target: Grid, atlas: Grid) -> Array:
    return atlas.canonical().affine @ matrix @ np.linalg.inv(target.canonical().affine)
