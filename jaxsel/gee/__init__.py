"""Penalized GEE, and its grid search PGS (Zheng et al.)."""
