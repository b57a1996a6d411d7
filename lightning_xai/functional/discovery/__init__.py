"""Searches for shortcuts and weak slices."""
