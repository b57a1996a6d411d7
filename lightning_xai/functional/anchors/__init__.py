"""Anchors and their search."""
