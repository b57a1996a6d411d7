"""The audit of the training set."""
