"""The tensor that holds a `Weight`: its reads, its writes and its `linear`. This layer knows quanto's tensors."""

from . import compiled
