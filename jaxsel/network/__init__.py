"""Sparse graphs, and generalized least squares for a network of responses."""
