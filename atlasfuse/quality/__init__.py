"""Judges atlases and results without a truth."""
