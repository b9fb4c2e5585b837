"""Fills a model from a state dict or a checkpoint."""
