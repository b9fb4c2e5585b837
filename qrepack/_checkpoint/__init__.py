"""Checkpoints in files: finding, reading, checking and writing them."""
