import sys

import numpy as np
import psutil
import pytest
from cases import fuse, like

from atlasfuse.core import paged
from atlasfuse.jobs.phantom import phantom, phantom_grid
from atlasfuse.pipeline import prepare


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count pages that are only read")
def test_zeros_take_no_memory_when_written_copied_or_read():
    volume = np.zeros((64, 256, 256), np.uint16)
    volume[20:22, 100:150, 7] = 9
    paged.put(paged.zeros((4,), np.uint8, True), np.ones(4, np.uint8))  # compiles
    before, stack = psutil.Process().memory_info().rss, paged.zeros((12, *volume.shape), np.uint16, True)
    for own in stack:
        paged.put(own, volume)
    some = paged.taken(stack, [1, 5, 6, 11])
    assert all(np.array_equal(own, volume) for own in (*stack, *some))
    assert psutil.Process().memory_info().rss - before < stack.nbytes / 5


@pytest.mark.parametrize("method", ["auto", "lwv", "jlf", "mv"])
def test_a_case_that_holds_only_some_rows_gives_the_same_result(monkeypatch, method):
    grid = phantom_grid((36, 110, 90), (4, 1.5, 2))
    (target, _), *atlases = (phantom(grid, seed, 7) for seed in range(5))
    atlases += [(like(atlases[0][0], 0 * target.array + 50), atlases[0][1])] * (method != "mv")
    whole = fuse(target, atlases, method=method)
    for module in paged, prepare:
        monkeypatch.setattr(module, "LARGE", 0)
    lean = fuse(target, atlases, method=method)
    view = lean.prepared.views[0]
    assert paged.is_paged(lean.prepared.cases[0].codes) and not view.images[:, :, ~view.held].any()
    assert len(lean.prepared.cases[0].names) == 4
    # Only rounding differs, which follows the intensities all over a tile.
    assert np.mean(lean.labels.array != whole.labels.array) < 0.003 * np.mean(whole.labels.array > 0)
    assert lean.fits[0].match == pytest.approx(whole.fits[0].match, abs=0.05)
