"""Keeps alive the module paths that users' older pickles name. Each is an empty module that forwards a few names."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_NAMES = {
    "_quanto": "",
    "_quanto.tensors": "unpickle",
    "_quanto.module_methods": "new_module BoundWeakly freeze load_from_state_dict",
    "_quanto.packed_weight": "PackedWeight",
    "_quanto.views": "ReadOnlyQBytesTensor",
    "_model.embeddings": "QEmbedding quantized_embedding_class",
    "_core": "",
    "_core.formats": "format_named",
}


def _find(names: list[str], name: str) -> object:
    if name not in names:
        raise AttributeError(name)
    pickles = import_module("qrepack.pickles")
    replaced = {
        "ReadOnlyQBytesTensor": import_module("optimum.quanto").WeightQBytesTensor,
        "quantized_embedding_class": lambda cls: pickles.quantized_class(cls, pickles.QEmbedding),
        "format_named": str,  # A `PackedWeight` looks its packing up by this key.
    }
    return replaced.get(name) or getattr(pickles, name)


for _path, _names in _NAMES.items():
    sys.modules[f"qrepack.{_path}"] = _module = ModuleType(f"qrepack.{_path}")
    vars(_module).update(__path__=[], __getattr__=partial(_find, _names.split()))
