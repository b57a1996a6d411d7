"""Reading a validation step: record its torch calls, find its predictions, verify them, and replay them."""
