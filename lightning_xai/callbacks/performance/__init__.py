"""How well the model does, and where."""
