"""Tests of single markers, and the ranking that PGS starts from."""
