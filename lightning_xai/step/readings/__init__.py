"""What the scores and labels that the finder has aligned mean for each task."""
