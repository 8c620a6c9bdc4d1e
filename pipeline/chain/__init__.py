"""The steps from a training step to a batch of windows."""
