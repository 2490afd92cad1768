"""The encoder families, their checkpoints and the forward pass."""
