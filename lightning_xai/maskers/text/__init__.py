"""The parts of texts."""
