"""Writes checkpoints, converts them, and reports on them."""
