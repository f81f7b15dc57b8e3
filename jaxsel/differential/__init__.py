"""Markers as outcomes: one linear mixed model per marker."""
