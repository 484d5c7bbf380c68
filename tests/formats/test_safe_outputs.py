"""An output is the old one or the new one, and never an input or someone's other files."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from format_samples import blocks, cli, ramp, refused, save, save_series

from atlasfuse.io import outputs
from atlasfuse.io.outputs import atomic, atomic_folder, check_outputs, provenance_path, write_text
from atlasfuse.io.paths import entries

# Converts, and sends itself a signal just before its Nth change to the file system.
INTERRUPTED = """
import os, sys
from atlasfuse.cli import main
import atlasfuse.jobs.convert
left, number = int(sys.argv.pop(1)), int(sys.argv.pop(1))
def hook(event, arguments):
    global left
    if event in ("open", "os.rename", "os.chmod", "shutil.rmtree") and ".partial" in str(arguments[0]):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), number)
sys.addaudithook(hook)
main()
"""


def content(path):
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


def litter(output):
    return set(os.listdir(output.parent)) - {output.name, f".{output.name}.atlasfuse"}


def fill_folder(path, *names):
    with atomic_folder(path) as folder:
        for name in names:
            write_text(folder / name, name)


@pytest.mark.parametrize("name", ["out.nii.gz", "masks"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_any_step_leaves_the_old_or_the_new(tmp_path, name, number):
    old, new = save(tmp_path / "old.nii", blocks((1,))), save(tmp_path / "new.nii", blocks((2,)))
    output, versions, seen = tmp_path / "results" / name, [], set()
    for source in (new, old):
        cli("convert", source, "-o", output)
        versions.append(content(output))
    for step in range(1, 99):
        words = [sys.executable, "-c", INTERRUPTED, step, int(number), "convert", new, "-o", output]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        seen.add(versions.index(content(output)))
        if done.returncode == 0:
            break
        assert number == signal.SIGKILL or litter(output) == set()
    assert seen == {0, 1} and entries(output.parent) == [output]


@pytest.mark.parametrize(
    "name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.mgz", "a.seg.nrrd", "masks", "a.dcm"]
)
def test_a_full_disk_leaves_the_old_output(tmp_path, atlasfuse, name):
    output, options = tmp_path / "results" / name, ["--reference", tmp_path / "ct"] * (name == "a.dcm")
    if options:
        save_series(tmp_path / "ct", ramp())
    cli("convert", save(tmp_path / "in.nii", blocks((1,))), "-o", output, *options)
    before, source = content(output), save(tmp_path / "in.nii", blocks())
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # noqa: E731
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = atlasfuse("convert", source, "-o", output, *options, status=1, preexec_fn=limit, env=environment)
    assert (
        str(output) in done.stderr and "could not be written" in done.stderr and "partial" not in done.stderr
    )
    assert content(output) == before and litter(output) == set()


@pytest.mark.parametrize("swap", [True, False])
def test_a_folder_of_ours_is_replaced_and_no_other(tmp_path, monkeypatch, swap):
    if not swap:
        monkeypatch.setattr(outputs.ctypes, "CDLL", lambda _: None)
    folder = tmp_path / "new" / "out"
    fill_folder(folder, "a", "deep/b")
    (folder / ".DS_Store").touch()
    fill_folder(folder, "c")
    assert sorted(os.listdir(folder)) == [outputs.CONTENTS, "c"] and os.listdir(folder.parent) == ["out"]
    for mine in ("thesis.tex", ".git"):
        (folder / mine).write_text("mine")
        with refused("out", mine):
            check_outputs([], [], folders=[folder])
        with refused("out", mine):
            fill_folder(folder, "d")
        assert (folder / "c").exists()
        (folder / mine).unlink()


def test_an_output_is_never_an_input(tmp_path):
    source, mask = save(tmp_path / "in.nii", ramp()), save(tmp_path / "masks/a.nii", blocks((1,)))
    (tmp_path / "soft.nii").symlink_to(source)
    (tmp_path / "hard.nii").hardlink_to(source)
    for name in ("in.nii", "soft.nii", "hard.nii", "masks/../in.nii", "nowhere/../in.nii"):
        assert "is the input" in cli("convert", source, "-o", tmp_path / name, status=1)
    assert "lies in the input folder" in cli(
        "convert", mask.parent, "-o", mask.with_name("all.nrrd"), status=1
    )
    assert "did not write" in cli("convert", mask, "-o", mask.parent, status=1)
    cli("convert", mask, "-o", tmp_path / "ours")
    assert "lies in it" in cli("convert", tmp_path / "ours/Label_1.nii.gz", "-o", tmp_path / "ours", status=1)


def test_outputs_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "folder.nii").mkdir()
    os.mkfifo(tmp_path / "pipe.csv")
    causes = {
        "file/a.nii": "not a folder",
        "folder.nii": "is a folder",
        "pipe.csv": "pipe",
        "x" * 300: "too long",
    }
    for name, cause in causes.items():
        with refused(tmp_path / name, cause):
            check_outputs([tmp_path / name], [])
    with refused("a.nii", "two outputs"):
        check_outputs([tmp_path / "a.nii", tmp_path / "folder.nii/../a.nii"], [])
    with refused("a.nii", "lies in it"):
        check_outputs([tmp_path / "p/a.nii"], [], folders=[tmp_path / "p"])
    monkeypatch.setattr(os, "access", lambda *_: False)  # the superuser may write anywhere
    with refused("a.nii", "may not write"):
        check_outputs([tmp_path / "new/a.nii"], [])


def test_permissions_links_and_names(tmp_path):
    previous = os.umask(0o027)
    try:
        write_text(tmp_path / "a.txt", "one")
        fill_folder(tmp_path / "folder", "a")
    finally:
        os.umask(previous)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("a.txt", "folder")] == [0o640, 0o750]
    (tmp_path / "a.txt").chmod(0o600)
    (tmp_path / "link.nii.gz").symlink_to("a.txt")
    with atomic(tmp_path / "link.nii.gz") as temporary:
        assert temporary.name.endswith(".nii.gz")
        temporary.write_text("two")
    assert (tmp_path / "a.txt").read_text("utf-8") == "two" and (
        tmp_path / "a.txt"
    ).stat().st_mode & 0o777 == 0o600
    for name in ("x.1.NII.GZ", "x.1.seg.nrrd", "x.1.dcm", "x.1"):
        assert provenance_path(Path("d", name)) == Path("d/x.1.atlasfuse.json")
