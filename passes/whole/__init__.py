"""Passes on whole tensors, before any layout is chosen."""
