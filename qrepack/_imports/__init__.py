"""Presents another format's checkpoint, or one with a model's original names, as one that the loader reads."""
