"""Power and sample size, by simulating from a pilot fit."""
