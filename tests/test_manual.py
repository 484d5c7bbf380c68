"""Every command and example of the manual and of `--help` runs, on small synthetic scans."""

import os
import re
import shlex
import shutil
import subprocess
import tomllib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from registration_cases import ON_PATH, subject, write_set

from atlasfuse.core.volume import Volume
from atlasfuse.io.volumes import write_volume

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These tell a story, whose outcome test_radiotherapy.py and test_bids.py check.
TESTED_ELSEWHERE = "radiotherapy.md", "studies.md"
SHAPE = 20, 20, 14
PRELUDE = """
atlasfuse() { if [ "$1" = train ]; then set -- "$@" --minutes 0.02; fi; command atlasfuse "$@"; }
pip() { :; }  # .ci/try-installed installs, and a test here checks the extras
make() { command make --dry-run -C "$CHECKOUT" "$@" >/dev/null; }  # the project's targets, which CI runs
"""


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def with_slurm(value, text, name):
    return pytest.param(value, id=name, marks=[pytest.mark.xdist_group("slurm")] * needs_slurm(text))


def needs_slurm(text):
    return bool(re.search(r"--executor slurm|\bsbatch ", re.sub("#.*", "", text)))


def runnable(page):
    return [block for block in blocks(page) if block[0] in ("sh", "python")]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, atlasfuse):
    """What the examples take a user to have."""
    pytest.importorskip("pydicom")
    from format_samples import save_series

    folder, scratch = tmp_path_factory.mktemp("manual"), tmp_path_factory.mktemp("scratch")
    write_set(folder / "atlases", "abcd")
    write_set(folder / "registered", "abcd", shifted=False)
    write_set(scratch, "pq", 6)
    for kind, names in {"images": ("scans", "images"), "labels": ("truth", "labels", "jlf", "lwv")}.items():
        for name in names:
            shutil.copytree(scratch / kind, folder / name)
    image, truth = subject(5, SHAPE)
    for name, volume in {"scan": image, "truth": truth, "labels": truth}.items():
        write_volume(folder / f"{name}.nii.gz", volume)
    save_series(folder / "ct", image.array, image.grid.affine)
    (folder / "names.csv").write_text("label,name\n1,Parotid_L\n2,Parotid_R\n3,Bone_Mandible\n")
    softmax = np.float32([truth.array == label for label in range(4)])
    np.savez(folder / "scan.npz", probabilities=softmax.transpose(0, 3, 2, 1))
    for label, own in enumerate(softmax):
        write_volume(folder / f"probabilities/label_{label}.nii.gz", Volume(own, image.grid))
    to_dicom = "--label-table", "names.csv", "--reference", "ct", "-o", "rtstruct.dcm"
    atlasfuse("convert", "labels.nii.gz", *to_dicom, cwd=folder)
    shutil.copytree(folder / "ct", folder / "export/p01")
    shutil.copy(folder / "rtstruct.dcm", folder / "export/p01")
    (folder / "sample_data").symlink_to(ROOT / "sample_data")
    return folder


def outputs_of(script):
    words = shlex.split(script.replace("\\\n", ""), comments=True)
    return [word for flag, word in pairwise(words) if flag == "-o"]


def provide(inputs, folder, script):
    """All but what the script makes."""
    shutil.copytree(inputs, folder, symlinks=True, dirs_exist_ok=True)
    for path in (folder / name for name in outputs_of(script)):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def run(script, folder, request):
    environment = request.getfixturevalue("cluster") if needs_slurm(script) else os.environ | ON_PATH
    path = os.pathsep.join([environment["PATH"], str(ROOT / ".peers/bin")])
    if (peer := re.search(r"^ants\w+", script, re.M)) and not shutil.which(peer[0], path=path):
        pytest.skip(f"needs {peer[0]}, from 'make peers'")
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", PRELUDE + script],
        cwd=folder,
        env=environment | {"PATH": path, "CHECKOUT": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, script + done.stderr
    assert [name for name in outputs_of(script) if not (folder / name).exists()] == []


@pytest.mark.parametrize(
    "page",
    [
        with_slurm(page, "".join(text for _, text in runnable(page)), page.name)
        for page in PAGES
        if runnable(page) and page.name not in TESTED_ELSEWHERE
    ],
)
def test_a_pages_examples_run_in_turn(page, inputs, tmp_path, monkeypatch, request, capsys):
    provide(inputs, tmp_path, "".join(text for language, text in blocks(page) if language == "sh"))
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in runnable(page):
        if language == "sh":
            run(text, tmp_path, request)
        else:
            exec(text, names)
            printed = capsys.readouterr().out.splitlines()
            assert set(re.findall(r"print\(.*  # (.*)", text)) <= set(printed)


@pytest.mark.parametrize(
    "example",
    [
        with_slurm(line, line, line.split()[1])
        for line in re.findall(r"^ +(atlasfuse .*)", (ROOT / "docs/commands.md").read_text("utf-8"), re.M)
    ],
)
def test_an_example_of_the_help_runs(example, inputs, tmp_path, request):
    provide(inputs, tmp_path, example)
    run(example, tmp_path, request)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    for listed in re.findall(r'pip install "\.\[(.*?)\]"', page.read_text("utf-8")):
        assert set(listed.split(",")) <= extras.keys()
    for language, text in blocks(page):
        assert language in ("sh", "python") or not re.search(r"^(\$ )?atlasfuse ", text, re.M)
