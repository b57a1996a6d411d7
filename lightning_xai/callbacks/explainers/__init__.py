"""Explanations of the probes, followed over the passes."""
