"""Headers that leave left and right in doubt, the space that a header names, and why grids differ."""

import nibabel
import nrrd
import numpy as np
import pytest
from format_samples import LPS, SHAPE, UPRIGHT, load_by_itk, ramp, refused, save
from scipy.spatial.transform import Rotation

from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Source, Volume
from atlasfuse.errors import collected_warnings
from atlasfuse.io.segmentations import open_segmentation
from atlasfuse.io.volumes import open_image, write_volume
from atlasfuse.quality.headers import _sided, check_sides

MIRROR = np.diag([-1.0, 1, 1, 1])
HEAD = Grid((40, 30, 20), LPS)


def nifti(path, sform, qform, codes=(1, 1), shape=SHAPE):
    header = nibabel.Nifti1Image(ramp(shape=shape), UPRIGHT).header
    header.set_qform(qform, codes[1])
    header.set_sform(sform, codes[0])
    nibabel.save(nibabel.Nifti1Image(ramp(shape=shape), None, header), path)
    return open_image(path)


def edited(path, old, new):
    content = save(path, ramp()).read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new, 1))
    return open_image(path)


def test_which_headers_are_in_doubt(tmp_path):
    nibabel.save(nibabel.AnalyzeImage(ramp(), UPRIGHT), tmp_path / "analyze.hdr")
    nrrd.write(str(tmp_path / "bare.nrrd"), ramp(), {"spacings": [1, 2, 3]})
    mgh = save(tmp_path / "a.mgh", ramp()).read_bytes()
    (tmp_path / "a.mgh").write_bytes(mgh[:28] + bytes(2) + mgh[30:])
    header = b"NDims = 3\nDimSize = 12 10 7\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (tmp_path / "bare.mha").write_bytes(header + ramp().tobytes("F"))
    flipped_slices = UPRIGHT @ np.diag([1, 1, -1, 1])
    doubtful = [
        nifti(tmp_path / "mirrored.nii", UPRIGHT, MIRROR @ UPRIGHT),
        nifti(tmp_path / "turned.nii", UPRIGHT, LPS @ UPRIGHT),
        nifti(tmp_path / "qfac.nii", UPRIGHT, flipped_slices),
        nifti(tmp_path / "neither.nii", UPRIGHT, UPRIGHT, (0, 0)),
        edited(tmp_path / "handed.nrrd", b"left-posterior-superior", b"3D-right-handed"),
        edited(tmp_path / "a.mha", b"= RAI", b"= LAI"),
        open_image(save(tmp_path / "a.gipl", ramp())),
        *(open_image(tmp_path / name) for name in ("analyze.hdr", "bare.nrrd", "a.mgh", "bare.mha")),
    ]
    assert all(source.grid.doubt and np.array_equal(source.read().array, ramp()) for source in doubtful)
    sure = [
        edited(tmp_path / "b.mha", b"TransformMatrix = 1 0 0 0 1 0 0 0 1\n", b""),
        edited(tmp_path / "c.mha", b"RAI", b"???"),
        nifti(tmp_path / "stale.nii", UPRIGHT, MIRROR @ UPRIGHT, (2, 0)),
        nifti(tmp_path / "q.nii", MIRROR @ UPRIGHT, UPRIGHT, (0, 1)),
        nifti(tmp_path / "slice.nii", UPRIGHT, flipped_slices, shape=(9, 6, 1)),
        *(
            open_image(save(tmp_path / f"sure.{end}", ramp(), MIRROR @ UPRIGHT))
            for end in ("mha", "nrrd", "mgz")
        ),
        *(open_image(save(tmp_path / f"flat.{end}", ramp(shape=(9, 6)))) for end in ("mha", "nrrd")),
    ]
    assert not any(source.grid.doubt for source in sure)


@pytest.mark.parametrize(
    "qform, codes, written",
    [
        (UPRIGHT, (4, 0), (4, 4)),
        (UPRIGHT, (0, 3), (3, 3)),
        (UPRIGHT, (0, 0), (0, 0)),
        (MIRROR @ UPRIGHT, (2, 1), (2, 1)),
        (np.diag([1.1, 1, 1, 1]) @ UPRIGHT, (4, 1), (4, 1)),
    ],
)
def test_a_result_lies_where_any_program_lays_its_target(tmp_path, qform, codes, written):
    paths = tmp_path / "target.nii", tmp_path / "result.nii"
    target = nifti(paths[0], UPRIGHT, qform, codes)
    write_volume(paths[1], target.read())
    first, second = map(nibabel.load, paths)
    assert (second.header["sform_code"], second.header["qform_code"]) == written
    assert np.allclose(first.affine, second.affine) and np.allclose(*(load_by_itk(p)[1] for p in paths))
    assert open_image(paths[1]).grid.doubt == target.grid.doubt
    write_volume(paths[1], part := target.read().crop((slice(2, 9), slice(1, 5), slice(0, 7))))
    assert np.allclose(open_image(paths[1]).grid.affine, part.grid.affine)


def labelled(*centres, names=(), grid=HEAD):
    array = np.zeros(grid.shape, np.uint8)
    for label, (x, y) in enumerate(centres, 1):
        array[x - 3 : x + 3, y - 3 : y + 3, 5:15] = label
    return Segmentation(grid, (Volume(array, grid),), dict(enumerate(map(Structure, names), 1)))


def sources(*grids):
    return [Source(f"{number}.nii", grid, None) for number, grid in enumerate(grids)]


DOUBT = Grid(HEAD.shape, LPS, doubt="it says nothing")


@pytest.mark.parametrize(
    "labels, why",
    [
        (labelled((20, 15), names=["Lt Parotid"]), "Lt Parotid has a side"),
        (labelled((20, 5), (8, 15), (32, 16)), "look like a left and a right"),
        (labelled((17, 15), (23, 15)), "labels 1 and 2"),
        (labelled((20, 5), (20, 25), grid=DOUBT), "labels 1 and 2"),
        (labelled((8, 15)), "one side of the scan"),
    ],
)
def test_where_sides_matter_a_doubt_is_refused_unless_all_share_it(labels, why):
    mirrored = Grid(HEAD.shape, LPS, doubt="mirrored", to_qform=MIRROR)
    finer = Grid(HEAD.shape, LPS @ np.diag([0.9, 1, 1, 1]), doubt=DOUBT.doubt)
    for others in HEAD, mirrored, finer:
        with refused("0.nii", f"left from right: it says nothing.*{why}.*fslorient"):
            check_sides(sources(DOUBT, others), [labels] * 3)
    with collected_warnings() as warnings:
        check_sides(sources(DOUBT, DOUBT.crop((slice(1, 9),) * 3)), [labels])
        check_sides(sources(HEAD, HEAD), [labels])
    assert not warnings


@pytest.mark.parametrize(
    "labels",
    [
        labelled((20, 5), (20, 25)),
        labelled((20, 12), (20, 18), grid=DOUBT),
        labelled((20, 15), names=["Brainstem", "Left-Absent"]),
    ],
)
def test_where_they_do_not_there_is_one_warning(labels):
    with collected_warnings() as warnings:
        check_sides(sources(HEAD, DOUBT, DOUBT), [labels])
    assert len(warnings) == 1 and "1.nii" in warnings[0]


@pytest.mark.parametrize(
    "cohort, sided", [("hippocampus", False), ("heart", False), ("headneck", True), ("abdomen", True)]
)
def test_real_unnamed_labels(shared_data, cohort, sided):
    opened = [open_segmentation(file) for file in sorted((shared_data / cohort / "atlases/labels").iterdir())]
    assert not any(source.grid.doubt for source in opened)
    assert bool(_sided([source.read() for source in opened[:3]])) == sided


@pytest.mark.parametrize(
    "shape, linear, shift, cause",
    [
        (SHAPE, np.eye(3), 348.2, "same size and spacing, but its origin lies 348.2 mm away"),
        (SHAPE, np.eye(3), 0.3, "origin lies 0.3 mm away"),
        ((12, 10, 5), np.eye(3), 348.2, r"0.2 mm beside the nearest.*centres lie 348.2 mm apart"),
        (SHAPE, np.diag([1, 1, 2]), 0, "voxels are 0.75 x 1.25 x 5 mm, not 0.75 x 1.25 x 2.5"),
        (
            SHAPE,
            Rotation.from_euler("z", 7, degrees=True).as_matrix(),
            0,
            "target: its axes are turned by up to 7 deg",
        ),
    ],
)
def test_another_grid_is_refused_with_the_real_cause(shape, linear, shift, cause):
    affine = nibabel.affines.from_matvec(linear @ UPRIGHT[:3, :3], UPRIGHT[:3, 3] + [shift, 0, 0])
    with refused("a.nii", cause):
        Grid(shape, affine).check_on(Grid(SHAPE, UPRIGHT), "a.nii")
