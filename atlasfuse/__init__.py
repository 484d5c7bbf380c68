"""Multi-atlas segmentation of NIfTI, NRRD and DICOM volumes."""

__version__ = "0.1.0"
