"""Small seeded cases, in memory and on disk."""

import functools

import numpy as np
from scipy import ndimage

import atlasfuse
from atlasfuse import Grid, Volume
from atlasfuse.jobs.phantom import phantom, phantom_grid


def blobs(seed, shape=(14, 12, 10), atlases=4, values=(0, 1, 2, 3), spacing=(1, 1, 1), disorder=0.5):
    """A target and its atlases: smooth random partitions that resemble each other, with textured images."""
    random = np.random.default_rng(seed)
    grid = Grid(shape, np.diag([*spacing, 1.0]))

    def fields():
        return ndimage.gaussian_filter(random.normal(size=(len(values), *shape)), (0, 2, 2, 2))

    def subject():
        codes = (common + disorder * fields()).argmax(0)
        image = 500 + 100 * codes + random.normal(0, 25, shape)
        return Volume(image.astype(np.float32), grid), Volume(np.array(values, np.uint32)[codes], grid)

    common = fields()
    return subject()[0], [subject() for _ in range(atlases)]


@functools.cache
def head(atlases=8, shape=(48, 52, 32), seed=0):
    """The phantom's target, truth and atlases."""
    (target, truth), *rest = (phantom(phantom_grid(shape), 100 * seed + i) for i in range(atlases + 1))
    return target, truth, rest


def stack(atlases):
    return np.stack([labels.array for _, labels in atlases])


def fuse(target, atlases, **options):
    """Even of a made-up case that no guard would pass."""
    return atlasfuse.fuse(target, atlases, **{"threads": 1, "force": True, **options})


def fused(target, atlases, **options):
    return fuse(target, atlases, **options).labels.array


def probabilities(result, values):
    return np.stack([result.probability(value).array for value in values])


def mean_dice(result, truth):
    labels = np.unique(truth[truth > 0])
    return np.mean(
        [
            2 * np.sum((result == v) & (truth == v)) / (np.sum(result == v) + np.sum(truth == v))
            for v in labels
        ]
    )


def like(volume, array):
    return Volume(array, volume.grid)


def save(folder, target, atlases):
    """Write a case, and return the arguments that name it."""
    atlasfuse.write(folder / "target.nii.gz", target)
    for i, (image, labels) in enumerate(atlases):
        atlasfuse.write(folder / "set" / "images" / f"a{i}.nii.gz", image)
        atlasfuse.write(folder / "set" / "labels" / f"a{i}.nii.gz", labels)
    return "--target", folder / "target.nii.gz", "--atlases", folder / "set"


def cut_small(monkeypatch):
    """Cuts the work on a tiny case into many pieces, as that on a real one is."""
    for name in ["runtime.workers._SPAN", "runtime.workers._SLAB", "core.entries._ROWS", "core.entries._FEW"]:
        monkeypatch.setattr(f"atlasfuse.{name}", 37)
    for name in "core.intensity._SLAB", "register.descent._SLAB":
        monkeypatch.setattr(f"atlasfuse.{name}", 101)


def dice_per_label(result, truth):
    """Of each non-zero label of either array."""
    masks = {int(v): (result == v, truth == v) for v in np.union1d(result, truth) if v}
    return {label: 2 * np.sum(a & b) / (a.sum() + b.sum()) for label, (a, b) in masks.items()}
