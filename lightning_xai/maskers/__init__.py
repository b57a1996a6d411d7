"""Where a perturbation method meets a kind of data."""
