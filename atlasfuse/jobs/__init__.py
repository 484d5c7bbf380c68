"""Whole jobs, from file names to files: what the commands, `batch` and the Python API run."""
