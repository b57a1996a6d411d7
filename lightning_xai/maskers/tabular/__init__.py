"""The parts of a table's rows."""
