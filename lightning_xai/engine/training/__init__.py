"""Listening to the training steps."""
