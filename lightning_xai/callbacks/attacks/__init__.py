"""Robustness to adversarial attacks."""
