"""Simulation studies: every scenario, replicate and method, in parallel and resumable."""
