"""What the terminal shows. Nothing here imports JAX."""
