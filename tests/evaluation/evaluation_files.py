"""Small files for the tests of `evaluate` and `crossval`, and running a command in this process."""

import csv

import nibabel
import numpy as np
from click.testing import CliRunner

from atlasfuse.cli import main


def cli(*arguments, status=0):
    done = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def save(path, array, spacing=(1, 1, 2)):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array.astype(np.int16), np.diag([*spacing, 1])), path)
    return path


def blocks(*labels, shift=0):
    """A block of 6 x 4 x 4 voxels for each label, at a place that its value decides."""
    array = np.zeros((16, 24, 10), np.int16)
    for label in labels:
        array[2 + shift : 8 + shift, 5 * label - 3 : 5 * label + 1, 2:6] = label
    return array


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
