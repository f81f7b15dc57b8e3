"""Devices, precision, batching, progress and checkpoints, for every method."""
