"""Small volumes, and writers for them that owe nothing to atlasfuse."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from click.testing import CliRunner
from scipy.spatial.transform import Rotation

from atlasfuse.cli import main
from atlasfuse.core.layers import label_map
from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Grid, Volume
from atlasfuse.errors import AtlasfuseError

LPS = np.diag([-1.0, -1, 1, 1])
UPRIGHT = np.array([[-0.75, 0, 0, 11], [0, -1.25, 0, -20.5], [0, 0, 2.5, 30], [0, 0, 0, 1]])
OBLIQUE = nibabel.affines.from_matvec(Rotation.from_rotvec([0.2, -0.1, 0.3]).as_matrix()) @ UPRIGHT
SHAPE = (12, 10, 7)
PATIENT = {"PatientName": "Zyxwvu^Qponm", "PatientID": "MRN-90817", "PatientBirthDate": "19470211"}
UID = "2.25.4471"


def ramp(dtype=np.int16, shape=SHAPE):
    """No flip or turn leaves it as it was."""
    return (np.arange(np.prod(shape)).reshape(shape) * 7 % 101).astype(dtype)


def blocks(labels=(1, 2, 7), dtype=np.uint8):
    array = np.zeros(SHAPE, dtype)
    for place, label in enumerate(labels):
        array[1 + 3 * place : 4 + 3 * place, 2 : 5 + place, 1:5] = label
    return array


def box(*sides, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[tuple(slice(*side) for side in sides)] = True
    return mask


def named(masks, affine=UPRIGHT, labels=None):
    grid = Grid(next(iter(masks.values())).shape, affine)
    labels = labels or range(1, len(masks) + 1)
    pairs = zip(masks.values(), labels, strict=True)
    layers = tuple(Volume(mask * np.uint32(label), grid).trimmed() for mask, label in pairs)
    return Segmentation(grid, layers, dict(zip(labels, map(Structure, masks), strict=True)), named=True)


def masks_of(segmentation, grid=None):
    return {
        structure.name: label_map(segmentation, [label]).on(grid or segmentation.grid).array != 0
        for label, structure in segmentation.structures.items()
    }


def save(path, array, affine=UPRIGHT):
    """By nibabel for NIfTI and MGH, by ITK for the rest."""
    path.parent.mkdir(parents=True, exist_ok=True)
    array = array.astype(np.uint8) if array.dtype == bool else array
    if ".nii" in path.name or path.suffix == ".hdr":
        nibabel.save(nibabel.Nifti1Image(array, affine, dtype=array.dtype), path)
    elif ".mg" in path.name:
        nibabel.save(nibabel.MGHImage(array, affine), path)
    else:
        image, lps = sitk.GetImageFromArray(array.T), (LPS @ affine)[: array.ndim]
        spacing = np.linalg.norm(lps[:, : array.ndim], axis=0)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(lps[:, 3].tolist())
        image.SetDirection((lps[:, : array.ndim] / spacing).ravel().tolist())
        sitk.WriteImage(image, str(path), useCompression="packed" in path.name)
    return path


def load_by_itk(path):
    image = sitk.ReadImage(str(path))
    rank, affine = image.GetDimension(), np.eye(4)
    affine[:rank, :rank] = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    affine[:rank, 3] = image.GetOrigin()
    return sitk.GetArrayFromImage(image).T, LPS @ affine


def load(path):
    if ".nii" not in path.name and ".mg" not in path.name:
        return load_by_itk(path)
    with nibabel.openers.ImageOpener(path) as file:
        image = (nibabel.MGHImage if ".mg" in path.name else nibabel.Nifti1Image).from_bytes(file.read())
    return np.asarray(image.dataobj), image.affine


def save_series(folder, array, affine=UPRIGHT, series=UID, **elements):
    """A CT series whose file names and instance numbers are out of order. Returns the files in order."""
    pydicom = pytest.importorskip("pydicom")
    folder.mkdir(parents=True, exist_ok=True)
    lps, files = LPS @ affine, []
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    for index, number in enumerate(np.random.default_rng(0).permutation(array.shape[2]).tolist()):
        dataset = pydicom.Dataset()
        dataset.update(
            {
                "SOPClassUID": pydicom.uid.CTImageStorage,
                "SOPInstanceUID": f"{series}.{index + 1}",
                "SeriesInstanceUID": series,
                "StudyInstanceUID": f"{UID}1",
                "FrameOfReferenceUID": f"{series}2",
                "Modality": "CT",
                "InstanceNumber": number,
                "ImagePositionPatient": (lps @ [0, 0, index, 1])[:3].round(6).tolist(),
                "ImageOrientationPatient": (lps[:3, :2] / spacing).T.ravel().round(8).tolist(),
                "PixelSpacing": spacing[::-1].round(8).tolist(),
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
                **PATIENT,
                **elements,
            }
        )
        stored = np.ascontiguousarray(array[..., index].T + 1024, np.int16)
        dataset.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        files.append(folder / f"IM{series[-1]}{number:03}")
        dataset.save_as(files[-1], enforce_file_format=True)
    return files


def refused(path, cause):
    """Expect an error that names the file and the cause."""
    name = getattr(path, "name", path)
    return pytest.raises(AtlasfuseError, match=cause, check=lambda error: name in str(error))


def cli(*arguments, status=0):
    """Run the command line in this process; returns all that it printed."""
    done = CliRunner().invoke(main, [*map(str, arguments), "--threads", "1"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output
