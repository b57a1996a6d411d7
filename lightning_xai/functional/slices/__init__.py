"""Figures per slice of the data."""
