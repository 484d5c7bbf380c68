"""Small files for the tests of `evaluate` and `crossval`, and running a command in this process."""

import csv
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from click.testing import CliRunner

from atlasfuse.cli import main


def cli(*arguments, status=0):
    done = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def evaluated(*arguments, status=0):
    """The rows of out.csv, the contents of out.json, and the run. There is an out.html too."""
    done = cli("evaluate", *arguments, "-o", "out.csv", "-o", "out.json", "-o", "out.html", status=status)
    document = json.loads(Path("out.json").read_text("utf-8"), parse_constant=pytest.fail)
    return rows_of(Path("out.csv")), document, done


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
