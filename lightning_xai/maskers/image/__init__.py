"""The parts of images."""
