"""pydicom, set up so that it never quotes a header: its text may identify the patient."""

import logging
import warnings
from pathlib import Path
from typing import Any

from atlasfuse.errors import AtlasfuseError
from atlasfuse.io.dicom.elements import IMPLICIT

MISSING = "a library for DICOM is missing. Install it with: pip install 'atlasfuse[dicom]'"

try:
    import pydicom as pydicom
except ImportError:
    raise AtlasfuseError(MISSING) from None

pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
pydicom.config.settings.writing_validation_mode = pydicom.config.IGNORE
warnings.filterwarnings("ignore", module="pydicom|highdicom")
for _name in ("pydicom", "highdicom"):
    logging.getLogger(_name).addHandler(logging.NullHandler())
    logging.getLogger(_name).propagate = False


def read_dataset(path: Path, *, pixels: bool = False) -> Any:
    dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    dataset.file_meta.setdefault("TransferSyntaxUID", IMPLICIT)
    return dataset
