"""A library as a stored format, and as a set. None of this needs PyTorch."""

import json
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from library_cases import GRID, contents, dice, subject, write_set
from scipy import ndimage

import atlasfuse
from atlasfuse.core.structures import Code, Segmentation, Structure
from atlasfuse.core.volume import Volume
from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.library import MANIFEST, REPORT, open_library
from atlasfuse.jobs.crossval.folds import open_folds
from atlasfuse.jobs.train import run as training
from atlasfuse.jobs.train.route import with_template
from atlasfuse.pipeline import registration, template

SECRET = b"Doe^Jane 1234567"


@pytest.fixture(scope="module")
def atlases(tmp_path_factory):
    folder = write_set(tmp_path_factory.mktemp("atlases"), range(5))
    image = nibabel.load(folder / "images/s0.nii.gz")
    image.header["descrip"] = SECRET
    nibabel.Nifti1Image(np.asarray(image.dataobj), image.affine, image.header).to_filename(
        image.get_filename()
    )
    return folder


@pytest.fixture(scope="module")
def trained(atlases, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "library"
    atlasfuse.train(atlases, path, network=False, threads=1)
    return path


@pytest.fixture
def library(trained, tmp_path):
    """A copy, without the hidden files that `cp library/* elsewhere` leaves behind."""
    return shutil.copytree(trained, tmp_path / "moved", ignore=shutil.ignore_patterns(".*"))


def test_a_moved_library_labels_as_well_as_its_set(atlases, library):
    image, truth = subject(20)
    result = atlasfuse.fuse(image, library, threads=1)
    assert dice(result, truth) > dice(atlasfuse.fuse(image, atlases, register=True, threads=1), truth) - 0.02
    assert all(abs(row["estimated_dice"] - dice(result, truth)) < 0.2 for row in result.quality["structures"])


def test_it_holds_the_voxels_and_no_header_text_path_or_pickle(atlases, library):
    for atlas in open_library(library).atlases:
        image, labels = subject(int(atlas.name[1:]))
        assert np.array_equal(atlas.images[0].read().array, image.array)
        assert np.array_equal(atlas.labels.read().layers[0].on(GRID).array, labels.array)
    for file in library.rglob("*.nii.gz"):
        assert SECRET not in nibabel.load(file).header.binaryblock
    for file in library.rglob("*.npz"):
        with np.load(file, allow_pickle=False) as arrays:
            assert all(array.dtype.kind in "fiu" for array in arrays.values())
    assert not any(str(atlases.parent).encode() in data for data in contents(library).values())


def test_the_guards_hold(library):
    noise = Volume(np.random.default_rng(0).normal(size=GRID.shape).astype(np.float32), GRID)
    with pytest.raises(AtlasfuseError, match=r"do not fit|could be registered"):
        atlasfuse.fuse(noise, library, threads=1)
    image, truth = subject(20)
    barred = atlasfuse.fuse(image, library, exclude={1: truth}, skip=[3], threads=1).labels.array
    assert not (barred[truth.array > 0] == 1).any() and set(np.unique(barred)) - {1} == {0, 2}


@pytest.mark.parametrize("pattern", [MANIFEST, "scans/*labels.npz", "scans/*.nii.gz", "learnt/template.npz"])
@pytest.mark.parametrize("harm", ["cut", "changed", "lost"])
def test_damage_is_named(trained, tmp_path, pattern, harm):
    library = shutil.copytree(trained, tmp_path / "copy")
    file = min(library.glob(pattern))
    data = file.read_bytes()
    file.write_bytes(data[:-40] if harm == "cut" else data.replace(b"0", b"1", 1))
    if harm == "lost":
        file.unlink()
    with pytest.raises(AtlasfuseError, match=f"is damaged: .*{file.name}"):
        atlasfuse.fuse(subject(20)[0], library)


def test_a_newer_library_is_neither_read_nor_replaced(atlases, library):
    (library / MANIFEST).write_text(json.dumps({"format": 2}))
    before = contents(library)
    for use in (lambda: atlasfuse.fuse(subject(20)[0], library), lambda: atlasfuse.train(atlases, library)):
        with pytest.raises(AtlasfuseError, match=r"has format 2.*newer atlasfuse"):
            use()
    assert contents(library) == before


def test_nothing_of_the_users_is_replaced(atlases, library):
    (library / "notes.txt").write_text("mine")
    for output in atlases, atlases / "images", library:
        before = contents(output)
        with pytest.raises(AtlasfuseError, match="replaced whole"):
            atlasfuse.train(atlases, output, network=False)
        assert contents(output) == before


def test_other_commands_do_not_replace_it(trained, atlases, atlasfuse):
    before, target = contents(trained), atlases / "images/s1.nii.gz"
    for command in "register", "segment":
        atlasfuse(command, "--target", target, "--atlases", atlases, "-o", trained, "--force", status=1)
    assert contents(trained) == before


def test_only_added_atlases_are_registered_to_the_template(atlases, library, tmp_path, monkeypatch):
    before, old = contents(library), open_library(library)
    atlasfuse.train(atlases, library, network=False)
    assert contents(library) == before
    more = write_set(shutil.copytree(atlases, tmp_path / "more"), [7])
    monkeypatch.setattr("atlasfuse.jobs.train.template.Template.build", None)
    report = atlasfuse.train(more, library, network=False, threads=1)
    new = open_library(library)
    assert [row["atlas"] for row in report.rows][-1] == "s7"
    assert new.facts["trials"][:-1] == old.facts["trials"]
    assert np.array_equal(new.parts["template"]["image"], old.parts["template"]["image"], equal_nan=True)
    assert new.parts.keys() - old.parts.keys() == {f"transform-{new.keys['s7']}"}
    assert not training.work_folder(library).exists()


def test_nothing_is_kept_of_an_atlas_that_is_taken_away(library, tmp_path, caplog):
    old = open_library(library)
    atlasfuse.train([subject(1), subject(2)], library, threads=1)
    assert not any(old.keys["s0"] in str(name) for name in contents(library))
    assert "accuracy is unknown" in caplog.text and "network" not in open_library(library).parts


def test_crossval_gets_the_atlases_and_nothing_that_was_learnt(library):
    folds = open_folds(library).folds
    assert len(folds) == 5
    assert all(f.inputs.library is None and f.case not in [a.name for a in f.inputs.atlases] for f in folds)


def by_route(library, route, monkeypatch):
    changed = with_template(open_library(library), route=route)
    monkeypatch.setattr("atlasfuse.jobs.request.open_library", lambda _: changed)


@pytest.mark.parametrize("route", template.ROUTES[:-1])
def test_the_template_spares_the_search_for_each_atlas(library, route, monkeypatch):
    by_route(library, route, monkeypatch)
    monkeypatch.setattr(registration._Steps, "place", None)
    image, truth = subject(21)
    shifted = atlasfuse.Grid(GRID.shape, GRID.affine + np.outer([40, -25, 30, 0], [0, 0, 0, 1]))
    assert dice(atlasfuse.fuse(Volume(image.array, shifted), library, threads=1), truth) > 0.7


def test_named_structures_overlap_abstain_and_are_renumbered(tmp_path, monkeypatch, caplog):
    gland = Structure(
        "Parotid <L>", (1, 2, 3), "ORGAN", Code("1", "FMA", "gland"), tags=(("UID", "1.2.840"),)
    )

    def named(seed):
        image, labels = subject(seed)
        both = Volume(9 * np.isin(labels.array, (1, 2)).astype(np.uint8), GRID)
        names = {1: gland, 2: Structure("Other"), 3: Structure("Jaw"), 9: Structure("Glands")}
        if seed == 1:
            labels = Volume(labels.array * (labels.array != 3), GRID)
            del names[3]
        return image, Segmentation(GRID, (labels, both), names, named=True)

    monkeypatch.setattr(training, "can_train", lambda: False)
    atlasfuse.train([*map(named, range(5))], tmp_path / "library", threads=1)
    assert "PyTorch is not installed" in caplog.text
    assert "Parotid &lt;L&gt;" in (tmp_path / "library" / REPORT).read_text()
    (tmp_path / "table.csv").write_text("label,name\n40,Jaw\n")
    image, truth = subject(20)
    result = atlasfuse.fuse(image, tmp_path / "library", label_table=tmp_path / "table.csv", threads=1)
    assert replace(gland, tags=()) in result.segmentation.structures.values()
    assert np.mean(result.labels.array[truth.array == 3] == 40) > 0.6
    assert len(result.segmentation.layers) > 1


def test_a_stripped_template_serves_a_stripped_scan_and_keeps_off_a_whole_head(tmp_path, monkeypatch):
    random, places = np.random.default_rng(0), np.indices((56, 56, 56)) - 27.5
    grid = atlasfuse.Grid(places.shape[1:], np.diag([3.0, 3, 3, 1]))
    tissue = 100 + 300 * ndimage.gaussian_filter(random.normal(size=grid.shape), 2)

    def head(size, skull):
        radius = np.linalg.norm(places / np.reshape([1, 1.1, 0.9], (3, 1, 1, 1)), axis=0) / size
        brain, noise = radius < 19, random.normal(0, 2, grid.shape)
        around = np.interp(radius, (19, 20, 21, 23, 24), (10, 10, 200, 200, 0)) + noise
        own = ndimage.map_coordinates(tissue, places / size + 27.5, order=1)
        image = np.where(brain, own + noise, around * skull)
        return Volume(image, grid), Volume(brain.astype(np.uint8), grid)

    atlasfuse.train([head(size, 0) for size in (1.05, 1.1, 1.15)], tmp_path / "library", threads=1)
    by_route(tmp_path / "library", template.COMPOSED, monkeypatch)
    for skull in 0, 1:
        image, truth = head(1, skull)
        result = atlasfuse.fuse(image, tmp_path / "library", threads=1)
        assert dice(result, truth) > 0.93 and bool(result.prepared.placement) == (not skull)
