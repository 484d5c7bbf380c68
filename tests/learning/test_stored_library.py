"""A library of format 1 labels as it did when it was written, without PyTorch. See ../stored/make.sh."""

import shutil
import sys
from pathlib import Path

import pytest
from library_cases import dice, subject

import atlasfuse
from atlasfuse.io.library import open_library

STORED = Path(__file__).parents[1] / "stored/0.2.0"


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    return shutil.copytree(STORED / "library", tmp_path / "library")


def test_it_labels_with_all_that_it_learnt(library):
    image, truth = subject(20)
    result, then = atlasfuse.fuse(image, library), atlasfuse.read_image(STORED / "labels.nii.gz")
    assert not result.warnings and any(row["weight"] for row in result.details["network"])
    assert dice(result, then) > 0.9 and dice(result, truth) > 0.7


def test_it_opens_whole(library):
    opened = open_library(library)
    assert {"template", "network", "auto-0"} <= opened.parts.keys() and len(opened.atlases) == 8
    for atlas in opened.atlases:
        image, labels = subject(int(atlas.name[1:]))
        assert (atlas.images[0].read().array == image.array).all()
        assert (atlas.labels.read().layers[0].on(labels.grid).array == labels.array).all()
