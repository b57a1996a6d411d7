"""What a model's outputs and labels mean. Methods ask a task, and so are written once for all tasks."""
