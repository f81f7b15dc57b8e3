"""The mixed model for binary and count responses."""
