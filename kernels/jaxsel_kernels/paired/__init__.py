"""Logistic selection among clusters that each have a primary and perhaps a secondary marker."""
