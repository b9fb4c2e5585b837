"""`requantize`: fills a model from a state dict. Knows the bridge."""
