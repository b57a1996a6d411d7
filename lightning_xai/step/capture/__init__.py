"""Following a step: recording what it computes from a batch, and computing that again on other inputs."""
