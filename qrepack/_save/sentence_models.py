"""Saves a model of sentence-transformers as its transformers model, with everything else as that model's companions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from .. import _libraries
from .._destination.companions import companions_of
from .._errors import CheckpointError
from .._files.sources import Source
from .._libraries.classes import is_instance_of
from .._libraries.configs import CONFIG
from .._libraries.wrappers import unwrapped

_MODEL_CLASSES = ("SentenceTransformer", "SparseEncoder", "CrossEncoder")


def is_sentence_model(model: nn.Module) -> bool:
    is_sequence = isinstance(model, nn.Sequential)
    return is_sequence and any(is_instance_of(model, "sentence_transformers", name) for name in _MODEL_CLASSES)


@contextmanager
def taken_apart(model: Any) -> Iterator[tuple[nn.Module, Source]]:
    """Give the transformers model inside, and a temporary folder in which the library has saved all the rest."""
    inside = (child for child in model[0].children() if _libraries.transformers.is_model(unwrapped(child)))
    if (inner := next(inside, None)) is None:
        raise _not_taken_apart("does not start with a transformers model")
    config: Any = unwrapped(inner).config
    with TemporaryDirectory() as temporary:
        vars(inner)["save_pretrained"] = lambda folder, **_: config.save_pretrained(folder)
        try:
            model.save(temporary, create_model_card=False)
        finally:
            del vars(inner)["save_pretrained"]
        source = Source(temporary)
        written = {file.relative_to(temporary).as_posix() for file in Path(temporary).rglob("*") if file.is_file()}
        if unknown := written - {CONFIG, *companions_of(source, with_adapter=False)}:
            raise _not_taken_apart(f"needs {min(unknown)}, which qrepack does not know")
        yield inner, source


def _not_taken_apart(reason: str) -> CheckpointError:
    return CheckpointError(f"This model of sentence-transformers {reason}. Save it with its own `save_pretrained`.")
