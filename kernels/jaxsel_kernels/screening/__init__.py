"""Testing each marker on its own, beside the covariates."""
