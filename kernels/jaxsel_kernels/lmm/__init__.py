"""Kernels of the longitudinal mixed model; docs/lmm-method.md gives the mathematics."""
