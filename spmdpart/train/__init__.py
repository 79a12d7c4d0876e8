"""Training a compiled program: data, optimisers, checkpoints and the loop."""
