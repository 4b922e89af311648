"""One training step: gradients, layer state and optimizers."""
