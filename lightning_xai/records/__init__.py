"""The ledger, the report and the stored run. Nothing here imports torch."""
