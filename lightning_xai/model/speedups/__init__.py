"""Faster ways to the same outputs. Each is checked against the plain way before it is used."""
