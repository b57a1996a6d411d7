"""Runs the callbacks through each pass of a Trainer, on one shared recording."""
