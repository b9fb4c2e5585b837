"""Writes one checkpoint from another, a few tensors at a time."""
