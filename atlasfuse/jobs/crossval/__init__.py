"""Compares methods on a user's own atlases."""
