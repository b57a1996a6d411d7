"""Seeded random validation steps, each with the true value of the metric that it logs."""
