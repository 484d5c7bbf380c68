"""Atlas-to-target registration: a search for the structures, then greedy's affine and deformable steps.

Everything here is indexed on canonical grids and uses rounded geometry, so that no result depends on how a
file was stored.
"""
