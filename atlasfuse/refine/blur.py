"""A Gaussian blur of the probabilities: the control that the contours have to beat."""

import numpy as np
from scipy.ndimage import gaussian_filter

from atlasfuse.core.case import Case
from atlasfuse.core.masks import LabelMap, corner_of, label_maps
from atlasfuse.core.scores import LabelScores
from atlasfuse.core.volume import box_around, grow_box
from atlasfuse.errors import UsageError
from atlasfuse.refine.prior import contour_scale
from atlasfuse.refine.shrinkage import balanced

WIDTH = 0.6  # in contour scales
MAX_WIDTH = 100  # voxels
_FLOOR = 1e-3  # smaller probabilities are dropped


def blur(scores: LabelScores, case: Case, *, blur_sigma: float | None, balance: float) -> LabelScores:
    """Each label's map convolved with a Gaussian whose standard deviation is `blur_sigma` mm."""
    sigmas = (blur_sigma or WIDTH * contour_scale(case)) / np.array(case.spacing)
    sigmas[np.equal(case.shape, 1)] = 0
    if sigmas.max() > MAX_WIDTH:
        raise UsageError(
            f"--blur-sigma is {sigmas.max():.0f} voxels here; the limit is {MAX_WIDTH}. Use a smaller one."
        )
    radius = np.ceil(4 * sigmas).astype(int).tolist()

    def smooth(label: LabelMap) -> LabelMap:
        places = np.array(np.unravel_index(label[1], case.shape))
        box = grow_box(box_around(places), radius, case.shape)
        corner = corner_of(box)
        dense = np.zeros([side.stop - side.start for side in box], np.float32)
        dense[*(places - corner)] = label[2]
        dense = gaussian_filter(dense, sigmas, mode="nearest")
        kept = np.nonzero(dense > _FLOOR)
        return label[0], np.ravel_multi_index(tuple(kept + corner), case.shape), dense[kept]

    maps = label_maps(scores, np.ones(case.shape, bool))
    return balanced(scores, case.workers.map(smooth, maps, "Blurring"), balance)
