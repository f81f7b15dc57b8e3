"""Penalized generalized estimating equations."""
