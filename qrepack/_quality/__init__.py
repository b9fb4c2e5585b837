"""Measures what quantizing costs a model, and lowers that cost."""
