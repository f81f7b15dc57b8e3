"""Sparse precision matrices, from a correlation matrix."""
