"""Ways to draw the coefficients. All target the same posterior exactly."""
