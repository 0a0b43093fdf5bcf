"""The network, the model state, input scaling and targets."""
