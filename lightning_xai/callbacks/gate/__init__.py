"""Failing a run on a threshold."""
