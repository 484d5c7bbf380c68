"""Both searches for far points give what a table of all distances gives."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from atlasfuse.evaluate import nearest


@pytest.mark.parametrize("few", [0, np.inf], ids=["tree", "sweep"])
@pytest.mark.parametrize("limit", [4.0, np.inf])
def test_far_points(monkeypatch, few, limit):
    monkeypatch.setattr(nearest, "_FEW_PAIRS", few)
    random = np.random.default_rng(0)
    queries, targets = random.uniform(-5, 25, (200, 3)), random.uniform(0, 20, (150, 3)).round()
    expected = cdist(queries, targets).min(1)
    assert np.allclose(
        nearest._search_far(queries, targets, limit), np.where(expected < limit, expected, np.inf)
    )
    assert np.isinf(nearest._search_far(queries, targets[:0], limit)).all()
