import json

import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner
from refinement_cases import dice
from scipy.ndimage import gaussian_filter

from atlasfuse.cli import main
from atlasfuse.jobs.phantom import phantom, phantom_grid

GRID = phantom_grid((48, 52, 20))
VALUES = np.array([0, 7, 2035, 70000])


def save(path, array, affine=GRID.affine):
    path.parent.mkdir(exist_ok=True, parents=True)
    nib.save(nib.Nifti1Image(array, affine), path)
    return path


def read(path):
    return np.asarray(nib.load(path).dataobj)


def call(*words, status=0):
    done = CliRunner().invoke(main, [*map(str, words), "--threads", "1"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return " ".join(done.output.split())


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for seed, names in enumerate([("target", "truth"), *((f"images/{i}", f"labels/{i}") for i in range(5))]):
        image, labels = phantom(GRID, seed, 3)
        save(folder / f"{names[0]}.nii", image.array)
        save(folder / f"{names[1]}.nii", VALUES[labels.array].astype(np.uint32))
    return folder


@pytest.fixture(scope="module")
def softmax(scans):
    """(X, Y, Z, 4), background first, in steps of 1/64 so that every way of storing it is exact."""
    masks = read(scans / "labels/0.nii")[..., None] == VALUES[1:]
    structures = np.floor(gaussian_filter(64.0 * masks, (0.7, 0.7, 0.7, 0))) / 64
    return np.concatenate([1 - structures.sum(-1, keepdims=True), structures], -1).astype(np.float32)


@pytest.fixture
def refine(scans, tmp_path):
    def run(*words, status=0):
        output = tmp_path / "out.nii.gz"
        message = call("refine", "--target", scans / "target.nii", "-o", output, *words, status=status)
        return message if status else read(output)

    return run


def test_our_own_folder_gives_what_one_command_does(scans, refine, tmp_path):
    saved, fused = tmp_path / "p", tmp_path / "lwv.nii"
    inputs = "--target", scans / "target.nii", "--atlases", scans
    call("fuse", *inputs, "--method", "lwv", "--save-probabilities", saved, "-o", fused)
    direct, later = refine("--atlases", scans, "--initial", "lwv"), refine("--probabilities", saved)
    assert np.unique(later).tolist() == VALUES.tolist()
    assert np.sum(direct != later) < 0.01 * np.count_nonzero(direct)
    assert np.sum(direct != read(fused)) > 0.02 * np.count_nonzero(direct)


def test_every_way_to_store_a_softmax_gives_the_same(refine, softmax, tmp_path):
    expected = refine("--probabilities", save(tmp_path / "a.nii", softmax))
    assert np.unique(expected).tolist() == [0, 1, 2, 3]
    flip, crop = np.diag([-1.0, 1, 1, 1]), np.eye(4)
    flip[0, 3], crop[0, 3] = len(softmax) - 1, 1
    for array, affine in [
        (softmax[..., 1:], np.eye(4)),
        (softmax.astype(float), np.eye(4)),
        ((softmax * 64).astype(np.uint8), np.eye(4)),
        (softmax[::-1].swapaxes(0, 2), flip[:, [2, 1, 0, 3]]),
        (softmax[1:], crop),
    ]:
        found = refine("--probabilities", save(tmp_path / "b.nii.gz", array, GRID.affine @ affine))
        np.testing.assert_array_equal(found, expected)
    turned = save(tmp_path / "c.nii", softmax[..., [2, 1, 3, 0]])
    named = refine("--probabilities", turned, "--channel-labels", "2035,7,70000,0")
    np.testing.assert_array_equal(named, VALUES[expected])
    (tmp_path / "names.csv").write_text("label,name\n2035,B\n7,A\n70000,C\n")
    listed = refine("--probabilities", tmp_path / "a.nii", "--label-table", tmp_path / "names.csv")
    np.testing.assert_array_equal(listed, named)
    assert "--channel-labels" in refine("--probabilities", turned, status=1)


def test_one_structure_needs_no_fourth_axis(refine, softmax, tmp_path):
    own = softmax[..., 1]
    expected = refine("--probabilities", save(tmp_path / "a.nii", np.stack([1 - own, own], -1)))
    np.testing.assert_array_equal(refine("--probabilities", save(tmp_path / "b.nii", own)), expected)
    assert expected.any()
    as_bytes = save(tmp_path / "c.nii", (255 * own).astype(np.uint8))
    assert "between 0 and 1" in refine("--probabilities", as_bytes, status=1)


def test_a_label_map_is_its_own_one_hot_stack(scans, refine, tmp_path):
    labels = scans / "labels/0.nii"
    found = refine("--probabilities", labels)
    one_hot = save(tmp_path / "a.nii", (read(labels)[..., None] == VALUES).astype(np.uint8))
    np.testing.assert_array_equal(VALUES[refine("--probabilities", one_hot)], found)
    truth = np.searchsorted(VALUES, read(scans / "truth.nii"))
    before, after = (dice(np.searchsorted(VALUES, array), truth) for array in (read(labels), found))
    assert after > before


def test_overlapping_structures_stay_whole(scans, tmp_path):
    for i in range(2):
        labels = read(scans / f"labels/{i}.nii")
        save(tmp_path / f"set/labels/{i}/Left.nii", (labels == 7).astype(np.uint8))
        save(tmp_path / f"set/labels/{i}/All.nii", (labels > 0).astype(np.uint8))
    target = "--target", scans / "target.nii"
    saved = tmp_path / "p"
    call(
        "fuse",
        *target,
        "--atlases",
        tmp_path / "set",
        "--method",
        "mv",
        "--save-probabilities",
        saved,
        "-o",
        tmp_path / "mv",
    )
    for number, given in enumerate([saved, tmp_path / "mv"]):
        call("refine", *target, "--probabilities", given, "-o", tmp_path / f"out{number}")
        first, second = (read(file) for file in sorted((tmp_path / f"out{number}").glob("*.nii.gz")))
        assert np.sum(first & second) > 0.9 * min(first.sum(), second.sum()) > 0
        assert "overlap" in call(
            "refine", *target, "--probabilities", given, "-o", tmp_path / "x.nii", status=1
        )


def test_by_products_and_constraints(refine, softmax, tmp_path):
    softmax = np.concatenate([softmax, np.zeros_like(softmax[..., :1])], -1)  # a label that is nowhere
    zone = np.indices(GRID.shape)[2] > 10
    found = refine(
        *("--probabilities", save(tmp_path / "a.nii", softmax)),
        *("--exclude", 1, save(tmp_path / "zone.nii", zone.astype(np.uint8))),
        *("--save-probabilities", tmp_path / "p", "--report", tmp_path / "r.html"),
        *("--save-contours", tmp_path / "c.nii", "--save-uncertainty", tmp_path / "u.nii"),
    )
    assert (found == 1).any() and not (found[zone] == 1).any()
    probabilities = np.array([read(tmp_path / f"p/label_{label}.nii.gz") for label in range(5)])
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    np.testing.assert_array_equal(probabilities.argmax(0), found)
    contours, variance = read(tmp_path / "c.nii"), read(tmp_path / "u.nii")
    jaw = (softmax[..., 3] > 0.2) & (softmax[..., 3] < 0.8)
    assert contours[jaw].mean() > 2 * contours.mean()
    assert variance[jaw].min() > 0 and variance.max() <= 0.86  # 6/7 for a voxel that contours isolate
    provenance = json.loads((tmp_path / "out.atlasfuse.json").read_text("utf-8"))
    assert provenance["inputs"]["probabilities"].endswith("a.nii") and provenance["options"]["refine"] == "gp"


def spoilt(array, value):
    array = array.copy()
    array[10, 10, 10] = value
    return array


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(
    ("change", "shift", "words"),
    [
        (lambda p: spoilt(p, np.nan), 0, "not finite"),
        (lambda p: spoilt(p, np.inf), 0, "not finite"),
        (lambda p: spoilt(p, -0.2), 0, "negative"),
        (lambda p: p * 2.5, 0, "above 1"),
        (lambda p: p * 0, 0, "nothing to refine"),
        (lambda p: p, 1.3, "not on the grid"),
    ],
)
def test_bad_probabilities_are_named(refine, softmax, tmp_path, stacked, change, shift, words):
    affine = GRID.affine + shift * np.eye(4, k=3)
    path = save(tmp_path / "bad.nii", change(softmax[..., 1:] if stacked else softmax[..., 1]), affine)
    message = refine("--probabilities", path, status=1)
    assert str(path) in message and words in message
    assert not (tmp_path / "out.nii.gz").exists()


def test_a_bad_file_in_a_folder_is_named(refine, softmax, tmp_path):
    save(tmp_path / "p/label_0.nii", softmax[..., 0])
    bad = save(tmp_path / "p/label_4.nii", spoilt(softmax[..., 1], np.nan))
    assert str(bad) in refine("--probabilities", bad.parent, status=1)


def test_contradictions_are_usage_errors(scans, refine):
    labels = scans / "labels/0.nii"
    assert "nothing to refine" in refine(status=2)
    assert "one or the other" in refine("--probabilities", labels, "--atlases", scans, status=2)
    assert "no effect" in refine("--probabilities", labels, "--trees", 3, status=2)
    assert "not a valid integer" in refine("--probabilities", labels, "--channel-labels", "a", status=2)
    assert "nlm and rf" in refine("--atlases", scans, "--initial", "jlf", "--roi", "bone", status=2)


@pytest.fixture(scope="module")
def unregistered(scans, tmp_path_factory):
    """The atlases with other fields of view, far away from the target."""
    folder = tmp_path_factory.mktemp("unregistered")
    for i in range(5):
        affine = GRID.affine + (100.3 + 17 * i) * np.eye(4, k=3)
        for kind, fill in ("images", -1000), ("labels", 0):
            array = np.pad(
                read(scans / f"{kind}/{i}.nii"), [(3 * i, 0), (0, 9), (6 - i, 0)], constant_values=fill
            )
            save(folder / f"{kind}/{i}.nii", array, affine)
    return folder


@pytest.mark.parametrize(
    ("roi", "method"), [("bone", ["nlm"]), ("mask", ["nlm"]), ("bone", ["rf", "--trees", 8])]
)
def test_patch_methods_need_no_registration(scans, unregistered, refine, tmp_path, roi, method):
    truth = np.searchsorted(VALUES, read(scans / "truth.nii"))
    if roi == "mask":
        roi = save(tmp_path / "roi.nii", (gaussian_filter(1.0 * (truth > 0), 1) > 0).astype(np.uint8))
    registered = refine("--atlases", scans, "--initial", *method)
    located = refine("--atlases", unregistered, "--initial", *method, "--roi", roi)
    before, after = (dice(np.searchsorted(VALUES, array), truth) for array in (registered, located))
    assert after > before - 0.05 > 0.7


def test_bone_needs_ct(scans, unregistered, tmp_path):
    mri = save(tmp_path / "mri.nii", read(scans / "target.nii") + 2000)
    words = "--target", mri, "--atlases", unregistered, "--initial", "nlm", "--roi", "bone"
    assert f"{mri} is not a CT" in call("refine", *words, "-o", tmp_path / "x.nii", status=1)
