"""Lists a model's tensors, names them, and quantizes, moves and widens its layers."""
