"""Segmentation: what its outputs and labels mean, and where a step judges them."""
