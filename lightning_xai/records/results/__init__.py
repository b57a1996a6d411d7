"""What a ledger says of the predictions in it: a task's metrics over any rows. It needs no torch."""
