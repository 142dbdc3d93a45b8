"""Reading a model from its own training step: what the loss compares, and how the network is called."""
