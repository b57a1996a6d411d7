"""Intervals, paired tests and bins, on plain arrays. No torch."""
