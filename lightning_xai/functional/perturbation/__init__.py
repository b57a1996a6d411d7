"""Methods that change the inputs and ask the model again."""
