"""Multiplies by a quantized weight, and chooses the kernel and the layout for that."""
