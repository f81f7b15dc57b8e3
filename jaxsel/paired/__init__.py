"""Logistic selection with paired markers (Kakourou and Mertens)."""
