"""Registered cases in memory, and ways to change them: some harmless, some not.

Each function changes a `Scene` in place, and may use a seeded generator and another patient's scene.
"""

import copy
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

import atlasfuse
from atlasfuse import Grid, Volume
from atlasfuse.io.atlas_sets import open_atlases


@dataclass
class Scene:
    grid: Grid
    target: np.ndarray
    truth: np.ndarray
    images: list
    labels: list

    @classmethod
    def read(cls, folder, step=1):
        """`step` keeps every so many voxels."""
        whole = atlasfuse.read_image(folder / "target.nii.gz").grid.canonical()

        def array(volume):
            return np.ascontiguousarray(volume.on(whole).array[::step, ::step, ::step])

        target, truth = (array(atlasfuse.read_image(folder / f"{n}.nii.gz")) for n in ("target", "truth"))
        atlases = open_atlases(folder)
        images = [array(atlas.images[0].read()).astype(np.float32) for atlas in atlases]
        for image, atlas in zip(images, atlases, strict=True):
            if atlas.coverage:
                image[array(atlas.coverage.read()) == 0] = np.nan
        labels = [array(atlas.labels.read().layers[0]) for atlas in atlases]
        grid = Grid(target.shape, whole.affine @ np.diag([step, step, step, 1]))
        return cls(grid, target.astype(np.float32), truth.astype(np.uint16), images, labels)

    def changed(self, change, seed, other):
        scene = copy.copy(self)
        change(scene, np.random.default_rng(seed), other)
        return scene

    def arguments(self):
        """For `atlasfuse.fuse`."""
        pairs = zip(self.images, self.labels, strict=True)
        return Volume(self.target, self.grid), [tuple(Volume(a, self.grid) for a in pair) for pair in pairs]

    def organ(self, random):
        """The mask of one structure, not a tiny one, and the radius in mm of a ball of its volume."""
        sizes = np.bincount(self.truth.ravel())[1:]
        mask = self.truth == 1 + random.choice(np.flatnonzero(sizes >= min(200, sizes.max())))
        return mask, (0.75 * mask.sum() * self.grid.voxel_ml * 1000 / np.pi) ** (1 / 3)

    def near(self, mask, mm):
        return ndimage.distance_transform_edt(~mask, self.grid.spacing) <= mm

    def warp(self, places):
        self.target = ndimage.map_coordinates(self.target, places, order=1, mode="nearest")
        self.truth = ndimage.map_coordinates(self.truth, places, order=0, mode="nearest")

    def direction(self, random):
        """Of 1 mm within the axial plane, in voxels."""
        angle = random.uniform(0, 2 * np.pi)
        return (np.array([0, np.sin(angle), np.cos(angle)]) / self.grid.spacing)[:, None, None, None]

    def spread(self):
        return self.target[ndimage.binary_dilation(self.truth > 0, iterations=2)].std()


def untouched(scene, random, other):
    pass


def noisy(scene, random, other):
    scene.target = scene.target + random.normal(0, 0.1 * scene.spread(), scene.target.shape).astype("f4")


def shaded(scene, random, other):
    """A bias field, for MRI; another kernel, for CT."""
    if scene.target.min() < -500:
        scene.target = ndimage.gaussian_filter(scene.target, (0, 0.6, 0.6))
    else:
        scene.target = scene.target * np.linspace(0.75, 1.25, scene.target.shape[1], dtype="f4")[:, None]


def tiny_voxels(scene, random, other):
    scene.grid = Grid(scene.grid.shape, np.diag([0.1, 0.1, 0.1, 1]) @ scene.grid.affine)


def three_atlases(scene, random, other):
    kept = random.permutation(len(scene.images))[:3]
    scene.images, scene.labels = [scene.images[i] for i in kept], [scene.labels[i] for i in kept]


def one_atlas(scene, random, other):
    kept = random.integers(len(scene.images))
    scene.images, scene.labels = [scene.images[kept]], [scene.labels[kept]]


def other_patient(scene, random, other):
    offset = (np.array(other.truth.shape) - scene.truth.shape) // 2
    scene.target, scene.truth = (
        ndimage.affine_transform(a, np.ones(3), offset, scene.truth.shape, order=0, mode="nearest")
        for a in (other.target, other.truth)
    )


def flipped(scene, random, other):
    axis = random.integers(2)
    scene.target, scene.truth = np.flip(scene.target, axis), np.flip(scene.truth, axis)


def out_of_place(scene, random, other):
    scene.warp(np.indices(scene.truth.shape) + scene.direction(random) * 0.8 * scene.organ(random)[1])


def organ_moved(scene, random, other):
    mask, radius = scene.organ(random)
    move = scene.direction(random) * radius
    where = scene.near(mask | (ndimage.shift(mask, -move.ravel(), order=0)), radius / 4) * 1.0
    where = ndimage.gaussian_filter(where, radius / 5 / np.array(scene.grid.spacing))
    scene.warp(np.indices(mask.shape) + move * np.minimum(1.3 * where, 1))


def resected(scene, random, other):
    """An organ gives way to the darker of the tissues around it."""
    mask, radius = scene.organ(random)
    gone, inside = scene.near(mask, min(scene.grid.spacing)), scene.target[mask]
    fill = np.quantile(scene.target[scene.near(mask, radius / 2) & ~gone], 0.15)
    noise = random.normal(0, 0.3 * inside.std(), mask.shape)
    scene.target, scene.truth = np.where(gone, fill + noise, scene.target).astype("f4"), scene.truth * ~mask


def blank_slices(scene, random, other):
    """The truth stays: the upper part of a structure is missed."""
    scene.target = scene.target.copy()
    scene.target[int(np.quantile(np.nonzero(scene.organ(random)[0])[0], 0.3)) + 1 :] = scene.target.min()


def copies_of_a_bad_atlas(scene, random, other):
    move = (scene.direction(random) * 0.8 * scene.organ(random)[1]).ravel()
    image, labels = (ndimage.shift(a[0], move, order=0, mode="nearest") for a in (scene.images, scene.labels))
    scene.images, scene.labels = [image] * 6, [labels] * 6


def turned(scene, random, other):
    scene.target, scene.truth = (
        ndimage.rotate(a, 30, (1, 2), reshape=False, order=order, mode="nearest")
        for a, order in ((scene.target, 1), (scene.truth, 0))
    )


def cavity(scene, random, other):
    """Fluid or air takes the place of two thirds of an organ."""
    mask, _ = scene.organ(random)
    seed = np.ones(mask.shape, bool)
    seed[tuple(random.choice(np.argwhere(mask)))] = False
    distance = ndimage.distance_transform_edt(seed, scene.grid.spacing)
    hole = (distance <= np.quantile(distance[mask], 0.7)) & scene.near(mask, 2 * min(scene.grid.spacing))
    scene.target = np.where(hole, np.quantile(scene.target, 0.02), scene.target).astype("f4")
    scene.truth = scene.truth * ~hole


def shrunken(scene, random, other):
    """An organ has half its width."""
    mask, radius = scene.organ(random)
    places = np.indices(mask.shape)
    where = ndimage.gaussian_filter(
        scene.near(mask, radius / 5) * 1.0, radius / 4 / np.array(scene.grid.spacing)
    )
    scene.warp(places + where * (places - np.argwhere(mask).mean(0)[:, None, None, None]))


def static(scene, random, other):
    """Smooth noise in place of the scan."""
    noise = ndimage.gaussian_filter(random.normal(size=scene.target.shape), 1.5)
    scene.target = (scene.target.mean() + noise * scene.spread() / noise.std()).astype("f4")
    scene.truth = 0 * scene.truth


SOUND = untouched, noisy, shaded, tiny_voxels, three_atlases, one_atlas
SPOILT = other_patient, flipped, out_of_place, organ_moved, resected, blank_slices, copies_of_a_bad_atlas
HELD_OUT = turned, cavity, shrunken, static  # no threshold was chosen on these
