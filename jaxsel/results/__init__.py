"""Result types, plots and the saved format that the methods share."""
