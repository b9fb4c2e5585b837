"""Finds, reads and writes the files of a checkpoint. Nothing here knows what their tensors mean."""
