"""Scores results against a truth."""
