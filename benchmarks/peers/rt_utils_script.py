"""The three conversions, as a user of rt-utils would write them: python THIS TASK SERIES INPUT OUTPUT."""

import sys
from pathlib import Path

import nibabel
import numpy as np
from rt_utils import RTStructBuilder, image_helper

task, series, source, output = sys.argv[1:]
if task == "masks":
    structures = RTStructBuilder.create_from(series, source)
    Path(output).mkdir(exist_ok=True)
    for name in structures.get_roi_names():
        mask = structures.get_roi_mask_by_name(name).astype(np.uint8).swapaxes(0, 1)
        nibabel.save(nibabel.Nifti1Image(mask, np.eye(4)), Path(output) / f"{name}.nii.gz")
elif task == "rtstruct":
    structures = RTStructBuilder.create_new(series)
    for file in sorted(Path(source).glob("*.nii.gz")):
        structures.add_roi(np.asarray(nibabel.load(file).dataobj).swapaxes(0, 1) != 0, name=file.name[:-7])
    structures.save(output)
else:
    slices = image_helper.load_sorted_image_series(series)
    array = np.stack([each.pixel_array + np.int16(each.RescaleIntercept) for each in slices]).T
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), output)
