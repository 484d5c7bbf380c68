"""Contours, the Gaussian process and spectral voting; patch labelling by non-local means and forests."""
