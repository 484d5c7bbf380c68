"""Overlap, surface distances, and their statistics over cohorts."""
