"""Searches for faults that nobody has named."""
