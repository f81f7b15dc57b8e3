"""The Bayesian shrinkage mixed model for longitudinal outcomes."""
