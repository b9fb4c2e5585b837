"""Knows which keys of a checkpoint make a quantized weight, with one module for each format."""
