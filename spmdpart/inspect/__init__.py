"""What a compiled program does and why, as plain data. Nothing here imports JAX."""
