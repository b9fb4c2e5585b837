"""Writes checkpoints: those of a model in memory, and the files of any entries."""
