"""A table of volumes, for statistics."""
