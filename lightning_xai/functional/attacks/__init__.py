"""Adversarial attacks and their audit."""
