"""Every way into the flow gives the same result. The cases are made from the method table."""

import gc
import inspect
import shlex
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
from cases import blobs, head, like, mean_dice, save
from click.testing import CliRunner

import atlasfuse as api
from atlasfuse.catalog import METHODS, MRF_MODES, OPTIONS, STAGES, Recipe
from atlasfuse.cli import main
from atlasfuse.core.radius import Radius
from atlasfuse.jobs.save import OutputPaths
from atlasfuse.register.settings import Alignment


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cli(*arguments):
    done = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def voxels(path):
    return api.read_image(path).array


def unusual(option, default):
    """A valid value that is not the default, as text."""
    if isinstance(option.kind, tuple):
        return next(word for word in option.kind if word != default)
    if option.kind is bool:
        return str(not default).lower()
    if option.kind is Radius:
        return "1"
    return str(default // 2 + 1) if option.kind is int else str((default or 2) * 0.75)


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_every_entry_point_takes_every_option_alike(stage):
    target, atlases = blobs(1, atlases=5)
    inputs = save(Path(), target, atlases)
    shutil.copytree("set", "cases/a")
    shutil.copy("target.nii.gz", "cases/a")
    api.write("cases/a/truth.nii.gz", atlases[0][1])
    role = "method" if stage.name in METHODS else "mrf" if stage.name in MRF_MODES else "refine"
    stages = {"method": "lwv", role: stage.name}
    options = {option.name: unusual(option, default) for option, default in stage.defaults.items()}
    recipe = Recipe(**stages, options=options, select=4)

    result = api.fuse("target.nii.gz", "set", **stages, **options, select=4)
    cli("fuse", *inputs, *recipe.arguments(), "-o", "fuse.nii", "--save-uncertainty", "u.nii")
    cli("batch", "--targets", "cases", *recipe.arguments(), "-o", "batch")
    name = ":".join([recipe.name, *map("=".join, options.items())])
    cli("crossval", "--atlases", "cases", "--methods", name, "--select", 4, "-o", "crossval")
    files = ["fuse.nii", "batch/a.nii.gz", *Path("crossval").rglob("a.nii.gz")]
    if role == "refine":
        renamed = [{"--method": "--initial", "--refine": "--method"}.get(w, w) for w in recipe.arguments()]
        contours = ["--save-contours", "c.nii"] * (stage.name != "blur")
        cli("refine", *inputs, *renamed, *contours, "-o", "refine.nii")
        files.append("refine.nii")
        assert not contours or np.array_equal(voxels("c.nii"), result.map("contours").array)
    assert len(files) >= 3
    for file in files:
        np.testing.assert_array_equal(voxels(file), result.labels.array, str(file))
    np.testing.assert_array_equal(voxels("u.nii"), result.map("uncertainty").array)


def test_the_command_that_crossval_recommends_gives_its_labels():
    atlases = head(4, (32, 36, 20))[2]
    save(Path("all"), atlases[0][0], atlases)
    printed = cli(
        "crossval", "--atlases", "all/set", "--register", "--select", 1, "--methods", "mv", "-o", "cv"
    )
    for part in "images", "labels":
        Path(f"all/set/{part}/a0.nii.gz").unlink()
    names = {"IMAGE": "all/target.nii.gz", "LABELS": "out.nii"}
    cli(*[names.get(word, word) for word in shlex.split(printed.splitlines()[-1])[1:]])
    result = api.fuse("all/target.nii.gz", "all/set", method="mv", select=1, register=True, work="cv")
    np.testing.assert_array_equal(voxels("out.nii"), voxels("cv/segmentations/mv/a0.nii.gz"))
    np.testing.assert_array_equal(voxels("out.nii"), result.labels.array)


@pytest.mark.parametrize("command", ["fuse", "segment"])
def test_python_has_every_option_of_the_commands(command):
    options = {parameter.name for parameter in main.get_command(None, command).params}
    keywords = {*inspect.signature(api.fuse).parameters, *OPTIONS, *vars(Alignment())}
    assert options - keywords <= {"atlas", "quiet", *vars(OutputPaths(Path()))}


def test_python_values_mean_what_they_say():
    target, atlases = blobs(2)

    def described(**options):
        return api.fuse(target, atlases, method="lwv", refine="gp", **options).recipe.describe()

    assert described(gain=None) == described()
    assert described(across_slices="false") == described(across_slices=False) != described()
    for wrong in {"across_slices": "perhaps"}, {"gain": [1]}, {"resolution": 2}:
        with pytest.raises(api.AtlasfuseError, match=next(iter(wrong)).replace("_", ".")):
            described(**wrong)
    with pytest.raises(api.AtlasfuseError, match="gp or spectral"):
        api.fuse(target, atlases, method="mv").map("contours")


def test_python_takes_tables_and_names():
    target, atlases = blobs(3)
    Path("names.csv").write_text("label,name\n1,Gland\n")
    everywhere = like(target, np.ones(target.grid.shape, np.uint8))
    result = api.fuse(target, atlases, method="mv", label_table="names.csv", exclude={"gland": everywhere})
    assert result.segmentation.structures[1].name == "Gland" and 1 not in result.labels.array


def test_python_carries_a_patients_own_target_volume():
    target, truth, _ = head()
    earlier = api.Segmentation(
        truth.grid, (like(truth, 1 * (truth.array == 1).view("u1")),), {1: api.Structure("GTV")}, True
    )
    result = api.fuse(like(target, np.roll(target.array, 2, 0)), [(target, earlier)], same_subject=True)
    assert mean_dice(result.labels.array, np.roll(earlier.layers[0].array, 2, 0)) > 0.95
    assert not result.quality["structures"][0]["review"]


@pytest.mark.parametrize("options", [{}, {"method": "mv"}, {"method": "lwv", "refine": "gp", "select": 3}])
def test_a_case_is_freed_with_its_result(options):
    target, atlases = blobs(4)
    api.fuse(target, atlases, threads=1, **options)  # importing and compiling keep what they touch
    gc.disable()
    try:
        result = api.fuse(target, atlases, threads=1, **options)
        assert result.quality["fits"]
        codes = weakref.ref(result.prepared.cases[0].codes)
        del result
        assert codes() is None
    finally:
        gc.enable()
