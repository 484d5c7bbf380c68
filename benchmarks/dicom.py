"""DICOM conversions against plastimatch and rt-utils, `inspect` on an export, and the length of outlines.

python benchmarks/dicom.py [conversions] [inspect] [outlines]
"""

import compileall
import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import pydicom
from harness import ATLASFUSE, OUT, ROOT, measure, table
from scipy import ndimage, special

from atlasfuse.core.structures import Segmentation, Structure
from atlasfuse.core.volume import Volume
from atlasfuse.io.dicom.outlines import outlines
from atlasfuse.io.segmentations import write_segmentation
from atlasfuse.io.volumes import open_image
from atlasfuse.jobs.phantom import phantom, phantom_grid, phantom_structures

FOLDER = OUT / "dicom"
PATIENTS = 30


def write_series(folder, image, number):
    """A CT of a phantom, whose first two axes run the other way than DICOM's."""
    folder.mkdir(parents=True, exist_ok=True)
    spacing, corner = image.grid.spacing, image.grid.affine[:3, 3]
    for index, plane in enumerate(image.array[::-1, ::-1].T):
        dataset = pydicom.Dataset()
        dataset.update(
            {
                **dict.fromkeys(("PatientName", "PatientID", "StudyID"), f"phantom{number}"),
                **dict.fromkeys(("StudyDate", "SeriesDate"), "20000101"),
                **dict.fromkeys(("StudyTime", "SeriesTime"), "120000"),
                "SOPClassUID": pydicom.uid.CTImageStorage,
                "SOPInstanceUID": f"2.25.1.{number}.{index}",
                "SeriesInstanceUID": f"2.25.2.{number}",
                "StudyInstanceUID": f"2.25.3.{number}",
                "FrameOfReferenceUID": f"2.25.4.{number}",
                "Modality": "CT",
                "InstanceNumber": index + 1,
                "ImagePositionPatient": [corner[0], corner[1], corner[2] + index * spacing[2]],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": list(spacing[:2]),
                "SliceThickness": spacing[2],
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
            }
        )
        dataset.set_pixel_data(
            np.ascontiguousarray(plane + 1024), "MONOCHROME2", 16, generate_instance_uid=False
        )
        dataset.save_as(folder / f"CT{index:03}.dcm", enforce_file_format=True)


def patient():
    """A 512 x 512 x 150 CT with 30 structures: 20 organs, the body, and margins around nine of the organs."""
    if not (FOLDER / "rs.dcm").exists():
        image, labels = phantom(phantom_grid((512, 512, 150), (0.5, 0.5, 2)), 0, 20)
        write_series(FOLDER / "ct", image, 0)
        structures, layers = phantom_structures(20), [labels]
        masks = {"Body": np.stack([ndimage.binary_fill_holes(plane > -500) for plane in image.array.T]).T}
        for label in range(1, 10):
            masks[f"{structures[label].name}_PRV"] = ndimage.maximum_filter(labels.array == label, (9, 9, 3))
        for label, (name, mask) in enumerate(masks.items(), 21):
            structures[label] = Structure(name)
            layers.append(Volume(mask * np.uint8(label), image.grid).trimmed())
        segmentation = Segmentation(open_image(FOLDER / "ct").grid, tuple(layers), structures, named=True)
        write_segmentation(FOLDER / "masks", segmentation)
        write_segmentation(FOLDER / "rs.dcm", segmentation, reference=FOLDER / "ct")
    return FOLDER / "ct", FOLDER / "rs.dcm", FOLDER / "masks"


def conversions():
    series, contours, masks = patient()
    out = FOLDER / "out"
    compileall.compile_dir(ROOT / "atlasfuse", quiet=1)  # as installing does

    def fastest(command, repeats):
        runs = []
        for _ in range(repeats):
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            runs.append(measure(command))
        return min(runs, key=lambda run: run.seconds)

    script = [sys.executable, Path(__file__).with_name("peers") / "rt_utils_script.py"]
    tasks = {
        f"series to {end}": (
            [series, "-o", out / f"a{end}"],
            ["--input", series, "--output-img", out / f"p{end}"],
            ["image", series, "-", out / f"r{end}"],
        )
        for end in (".nii", ".nii.gz")
    }
    tasks["RTSTRUCT to masks"] = (
        [contours, "--reference", series, "-o", out / "a"],
        [
            "--input",
            contours,
            "--referenced-ct",
            series,
            "--output-prefix",
            out / "p",
            "--prefix-format",
            "nii.gz",
        ],
        ["masks", series, contours, out / "r"],
    )
    tasks["masks to RTSTRUCT"] = (
        [masks, "--reference", series, "-o", out / "a.dcm"],
        ["--input-prefix", masks, "--referenced-ct", series, "--output-dicom", out / "p-dicom"],
        ["rtstruct", series, masks, out / "r.dcm"],
    )
    rows = []
    for task, (ours, plastimatch, rt_utils) in tasks.items():
        repeats = 5 if task.endswith(".nii") else 2
        own = fastest([*ATLASFUSE, "convert", *ours], repeats)
        peers = [
            fastest(["plastimatch", "convert", *plastimatch], repeats)
            if shutil.which("plastimatch")
            else None,
            fastest([*script, *rt_utils], repeats) if importlib.util.find_spec("rt_utils") else None,
        ]
        cells = [
            f"{each.seconds:.2f} ({each.cpu_seconds:.2f})" if each else "not installed"
            for each in (own, *peers)
        ]
        best = min((each.seconds for each in peers if each), default=np.nan)
        rows.append([task, *cells, f"{best / own.seconds:.1f}x"])
    header = ["", "atlasfuse", "plastimatch", "rt-utils", "against the faster"]
    table("512 x 512 x 150, 30 structures: seconds (CPU seconds)", header, rows)


def inspect():
    """The patients are one phantom under UIDs of their own."""
    series, contours, _ = patient()
    export = FOLDER / "export"
    for number in range(1, PATIENTS + 1):
        (export / f"p{number:02}").mkdir(parents=True, exist_ok=True)
        for file in (*series.iterdir(), contours):
            content = file.read_bytes().replace(b"2.25.", f"2.{number + 30}.".encode())
            (export / f"p{number:02}" / file.name).write_bytes(content)
    timing = measure([*ATLASFUSE, "inspect", "--atlases", export, "-o", FOLDER / "export.html"])
    shutil.rmtree(export)
    row = [PATIENTS, f"{timing.seconds:.1f}", f"{timing.cpu_seconds:.1f}", f"{timing.gigabytes:.2f}"]
    table("inspect", ["patients", "seconds", "CPU seconds", "GB"], [row])


def outline_lengths():
    """Of ellipses at 20 random places and angles, against their true perimeter."""
    rows, random = [], np.random.default_rng(0)
    for a, b in ((3, 3), (8, 5), (30, 12), (100, 70)):
        x, y = np.indices((2 * a + 8,) * 2)[..., None] - a - 3 - random.random((2, 1, 1, 20))
        turned = (x + 1j * y) * np.exp(1j * np.pi * random.random(20))
        depth = (1 - np.hypot(turned.real / a, turned.imag / b)) * b
        true = 4 * a * special.ellipe(1 - (b / a) ** 2)
        steps = sum(np.count_nonzero(np.diff(depth > 0, axis=axis)) for axis in (0, 1)) / 20
        lengths = [
            np.mean(
                [np.linalg.norm(p - np.roll(p, 1, 0), axis=1).sum() for [p] in outlines(depth > 0, given)]
            )
            for given in (None, special.expit(2 * depth))
        ]
        rows.append([f"{a} x {b}", *(f"{100 * (length / true - 1):+.1f}%" for length in (steps, *lengths))])
    table(
        "Length of outlines",
        ["radii in pixels", "along voxel edges", "from labels", "from probabilities"],
        rows,
    )


if __name__ == "__main__":
    for name, part in {"conversions": conversions, "inspect": inspect, "outlines": outline_lengths}.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            part()
