"""DICOM series and structure sets."""
