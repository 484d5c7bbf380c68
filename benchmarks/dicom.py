"""DICOM conversions against their peers, `inspect` on an export, and the length of outlines.

python benchmarks/dicom.py [conversions] [inspect] [lengths]

The peers are plastimatch, and from PyPI rt-utils, dcm2niix and dcmqi. Any may be missing.
"""

import compileall
import importlib.util
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
from harness import ATLASFUSE, OUT, ROOT, measure, run_parts, table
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
                "SpecificCharacterSet": "ISO_IR 100",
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
    if not (FOLDER / "a.seg.dcm").exists():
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
        for name in ("rs.dcm", "a.seg.dcm"):
            write_segmentation(FOLDER / name, segmentation, reference=FOLDER / "ct")
    return FOLDER / "ct", FOLDER / "rs.dcm", FOLDER / "masks"


def conversions():
    series, contours, masks = patient()
    out, seg, parts = FOLDER / "out", FOLDER / "a.seg.dcm", FOLDER / "dcmqi"
    compileall.compile_dir(ROOT / "atlasfuse", quiet=1)  # as installing does
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def fastest(command):
        """Quick ones are run five times."""
        runs = []
        while len(runs) < 5 and sum(run.seconds for run in runs) < 3:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            runs.append(measure(command))
        return min(runs, key=lambda run: run.seconds)

    def program(name, *words):
        return (found := shutil.which(name, path=path)) and [found, *words]

    def rt_utils(*words):
        script = Path(__file__).with_name("peers") / "rt_utils_script.py"
        return importlib.util.find_spec("rt_utils") and [sys.executable, script, *words]

    plastimatch = partial(program, "plastimatch", "convert")
    on_series = "--referenced-ct", series
    tasks = {
        f"series to {end}": {
            "atlasfuse": [series, "-o", out / f"a{end}"],
            "plastimatch": plastimatch("--input", series, "--output-img", out / f"p{end}"),
            "rt-utils": rt_utils("image", series, "-", out / f"r{end}"),
            "dcm2niix": program("dcm2niix", "-1", "-b", "n", "-z", packed, "-o", out, series),
        }
        for end, packed in ((".nii", "n"), (".nii.gz", "i"))
    }
    tasks["RTSTRUCT to masks"] = {
        "atlasfuse": [contours, "--reference", series, "-o", out / "a"],
        "plastimatch": plastimatch(
            "--input", contours, *on_series, "--output-prefix", out / "p", "--prefix-format", "nii.gz"
        ),
        "rt-utils": rt_utils("masks", series, contours, out / "r"),
    }
    tasks["masks to RTSTRUCT"] = {
        "atlasfuse": [masks, "--reference", series, "-o", out / "a.dcm"],
        "plastimatch": plastimatch("--input-prefix", masks, *on_series, "--output-dicom", out / "p"),
        "rt-utils": rt_utils("rtstruct", series, masks, out / "r.dcm"),
    }
    unpack = partial(program, "segimage2itkimage", "--inputDICOM", seg, "-t", "nii", "--outputDirectory")
    tasks["SEG to masks"] = {"atlasfuse": [seg, "--reference", series, "-o", out / "a"], "dcmqi": unpack(out)}
    if unpack(parts) and not (parts / "meta.json").exists():
        parts.mkdir(exist_ok=True)
        measure(unpack(parts))
    images = ",".join(str(parts / f"{number}.nii.gz") for number in range(1, 31))
    tasks["masks to SEG"] = {
        "atlasfuse": [masks, "--reference", series, "-o", out / "a.seg.dcm"],
        "dcmqi": program(
            "itkimage2segimage",
            *("--inputImageList", images, "--inputMetadata", parts / "meta.json"),
            *("--inputDICOMDirectory", series, "--outputDICOM", out / "q.dcm"),
        ),
    }
    rows, names = [], ["atlasfuse", "plastimatch", "rt-utils", "dcm2niix", "dcmqi"]
    for task, commands in tasks.items():
        commands["atlasfuse"] = [*ATLASFUSE, "convert", *commands["atlasfuse"]]
        runs = {name: fastest(command) for name, command in commands.items() if command}
        cells = {name: f"{run.seconds:.2f} ({run.cpu_seconds:.2f})" for name, run in runs.items()}
        own, *peers = (run.seconds for run in runs.values())
        rows.append(
            [task, *(cells.get(name, "") for name in names), f"{min(peers) / own:.1f}x" if peers else ""]
        )
    table("512 x 512 x 150, 30 structures: seconds (CPU seconds)", ["", *names, "against the fastest"], rows)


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


def lengths():
    """Of ellipses at 20 random places and angles, against their true perimeter."""
    rows, random = [], np.random.default_rng(0)
    for a, b in ((3, 3), (8, 5), (30, 12), (100, 70)):
        x, y = np.indices((2 * a + 8,) * 2)[..., None] - a - 3 - random.random((2, 1, 1, 20))
        turned = (x + 1j * y) * np.exp(1j * np.pi * random.random(20))
        depth = (1 - np.hypot(turned.real / a, turned.imag / b)) * b
        true = 4 * a * special.ellipe(1 - (b / a) ** 2)
        steps = sum(np.count_nonzero(np.diff(depth > 0, axis=axis)) for axis in (0, 1)) / 20
        found = [
            np.mean(
                [np.linalg.norm(p - np.roll(p, 1, 0), axis=1).sum() for [p] in outlines(depth > 0, given)]
            )
            for given in (None, special.expit(2 * depth))
        ]
        rows.append([f"{a} x {b}", *(f"{100 * (length / true - 1):+.1f}%" for length in (steps, *found))])
    table(
        "Length of outlines",
        ["radii in pixels", "along voxel edges", "from labels", "from probabilities"],
        rows,
    )


if __name__ == "__main__":
    run_parts(conversions, inspect, lengths)
