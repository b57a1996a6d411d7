"""Comparing our metrics with those that the user's module computes itself."""
