"""Calling a user's model safely: outputs, gradients, layers and batching."""
