"""Methods that label a voxel by its patch: non-local means and the random forest."""
