import json
import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from cases import blobs, fused, like, save

from atlasfuse import write


@pytest.fixture
def case(tmp_path):
    target, atlases = blobs(30, values=(0, 1, 2035, 70000), spacing=(1, 2, 3))
    return target, atlases, save(tmp_path, target, atlases)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_writes_labels_probabilities_and_provenance(case, tmp_path, atlasfuse):
    target, atlases, inputs = case
    out, folder, doubt = tmp_path / "out" / "x.nii.gz", tmp_path / "p", tmp_path / "u.nii.gz"
    options = (
        "--method",
        "jlf",
        "--mrf",
        "smooth",
        "--save-probabilities",
        folder,
        "--save-uncertainty",
        doubt,
    )
    assert atlasfuse("fuse", *inputs, *options, "-o", out).stdout == ""
    assert np.array_equal(voxels(out), fused(target, atlases, method="jlf", mrf="smooth"))
    assert voxels(out).dtype == np.uint32
    assert np.allclose(nibabel.load(out).affine, target.grid.affine)
    maps = np.array([voxels(folder / f"label_{value}.nii.gz") for value in (0, 1, 2035, 70000)])
    assert np.allclose(maps.sum(0), 1, atol=1e-5)
    assert np.allclose(voxels(doubt), 1 - maps.max(0), atol=1e-6)
    provenance = json.loads((out.parent / "x.atlasfuse.json").read_text("utf-8"))
    assert provenance["options"]["patch_radius"] == "2"
    assert len(provenance["inputs"]["atlases"]) == 4
    assert provenance["details"]["mrf"]["energy_after"] < provenance["details"]["mrf"]["energy_before"]
    volumes = {row["label"]: row["volume_ml"] for row in provenance["structures"]}
    assert volumes[2035] == pytest.approx(np.sum(voxels(out) == 2035) * 0.006)


def test_the_same_bytes_for_any_thread_count(case, tmp_path, atlasfuse):
    written = []
    for threads in 1, 3:
        atlasfuse("fuse", *case[2], "--threads", threads, "-o", tmp_path / "x.nii.gz")
        written.append([(tmp_path / name).read_bytes() for name in ("x.nii.gz", "x.atlasfuse.json")])
    assert written[0] == written[1]


def _shift(path, mm=0.4):
    image = nibabel.load(path)
    affine = image.affine.copy()
    affine[0, 3] += mm
    nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj), affine), path)


@pytest.mark.parametrize("part", ["images", "labels"])
@pytest.mark.parametrize(
    "spoil",
    [os.remove, lambda path: path.write_bytes(path.read_bytes()[:-60]), _shift, lambda path: _shift(path, 3)],
)
def test_a_bad_file_is_named_and_the_old_output_stays(case, tmp_path, atlasfuse, part, spoil):
    out = tmp_path / "x.nii.gz"
    out.write_bytes(b"older")
    spoil(tmp_path / "set" / part / "a2.nii.gz")
    done = atlasfuse("fuse", *case[2], "-o", out, "-q", "--force", status=1)
    assert "a2" in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert out.read_bytes() == b"older"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--method mv --alpha 1", "--alpha has no effect on mv"),
        ("--method jlf --patch-radius big", "not a radius"),
        ("--method jlf --search-radius 40mm", "the limit is 10"),
        ("--method jlf --patch-radius 0", "--patch-radius"),
        ("--method lwv --gain nan", "--gain"),
        ("--method mv --mrf smooth --smooth-weight -1", "at least 0"),
        ("--method mv --save-contours c.nii.gz", "--save-contours"),
    ],
)
def test_usage_errors(case, tmp_path, atlasfuse, words, said):
    assert (
        said in atlasfuse("fuse", *case[2], *words.split(), "-o", "x.nii.gz", status=2, cwd=tmp_path).stderr
    )


def test_labels_alone_need_no_target(case, tmp_path, atlasfuse):
    for image in (tmp_path / "set" / "images").iterdir():
        image.unlink()
    (tmp_path / "set" / "images").rmdir()
    atlasfuse("fuse", *case[2][2:], "--method", "sba", "-o", tmp_path / "x.nii")
    assert np.array_equal(voxels(tmp_path / "x.nii"), fused(None, case[1], method="sba"))
    assert (
        "no image"
        in atlasfuse("fuse", *case[2], "--method", "jlf", "-o", tmp_path / "x.nii", status=1).stderr
    )


def test_help_imports_nothing_heavy():
    script = "import sys, atlasfuse.cli as c; c.main(['--help'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "crossval" in modules
    assert not {"numpy", "numba", "SimpleITK", "scipy"} & set(modules.split())


def test_eight_processes_share_a_cold_cache(case, tmp_path):
    environment = os.environ | {"ATLASFUSE_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "atlasfuse", "fuse", *map(str, case[2]), "--method", "jlf", "-o"]
    runs = [
        subprocess.Popen(
            [*command, tmp_path / f"{i}.nii"], env=environment, stderr=subprocess.PIPE, text=True
        )
        for i in range(8)
    ]
    assert any(["Compiling" in run.communicate()[1] for run in runs])  # noqa: C419
    for i in range(8):
        assert np.array_equal(voxels(tmp_path / f"{i}.nii"), fused(*case[:2], method="jlf"))


def test_a_damaged_or_unwritable_cache_is_survived(case, tmp_path, atlasfuse):
    def check(cache, compiles):
        environment = os.environ | {"ATLASFUSE_CACHE": str(cache)}
        done = atlasfuse("fuse", *case[2], "--method", "mv", "-o", tmp_path / "x.nii", env=environment)
        assert ("Compiling" in done.stderr) == compiles
        assert np.array_equal(voxels(tmp_path / "x.nii"), fused(*case[:2], method="mv"))

    check(tmp_path / "target.nii.gz" / "under-a-file", True)
    check(tmp_path / "cache", True)
    check(tmp_path / "cache", False)
    for file in (tmp_path / "cache").glob("*/_tally*"):
        file.write_bytes(file.read_bytes()[:200])
    check(tmp_path / "cache", True)


def test_demo_runs_twice_and_names_its_report(tmp_path, atlasfuse):
    for _ in range(2):
        assert str(tmp_path / "report.html") in atlasfuse("demo", tmp_path).stdout
    result, truth = voxels(tmp_path / "labels.nii.gz"), voxels(tmp_path / "sample" / "truth.nii.gz")
    assert np.sum((result == truth) & (truth > 0)) > 0.6 * np.count_nonzero(truth)


def test_a_job_that_cannot_fit_is_refused_with_the_estimate(case, tmp_path, atlasfuse):
    environment = os.environ | {"SLURM_MEM_PER_NODE": "50"}
    done = atlasfuse("fuse", *case[2], "-o", tmp_path / "x.nii", status=1, env=environment)
    assert "needs about 0.1 GB" in done.stderr
    assert not (tmp_path / "x.nii").exists()


def test_overlap_is_refused_before_anything_is_registered(case, tmp_path, atlasfuse):
    for i, (_, labels) in enumerate(case[1]):
        (tmp_path / "set" / "labels" / f"a{i}.nii.gz").unlink()
        for name, mask in ("all", labels.array > 0), ("core", labels.array == 1):
            write(
                tmp_path / "set" / "labels" / f"a{i}" / f"{name}.nii.gz", like(labels, mask.astype(np.uint8))
            )
    done = atlasfuse("segment", *case[2], "--work", tmp_path / "work", "-o", tmp_path / "x.nii", status=1)
    assert "all and core overlap" in done.stderr
    assert not list(tmp_path.glob("work/*/*"))


def test_atlases_of_many_sizes_get_a_hint(case, tmp_path, atlasfuse):
    boxes = [np.s_[0 : 14 - i, 0:12, 0:10] for i in range(4)]
    save(tmp_path, case[0], [(a.crop(box), b.crop(box)) for (a, b), box in zip(case[1], boxes, strict=True)])
    assert (
        "atlasfuse segment" in atlasfuse("fuse", *case[2], "--method", "mv", "-o", tmp_path / "x.nii").stderr
    )
