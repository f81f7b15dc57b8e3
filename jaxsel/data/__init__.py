"""From a user's table to validated arrays."""
