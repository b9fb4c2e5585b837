"""Copies the files that a model needs beside its weights, such as its tokenizer, from where it was loaded."""

import os
import shutil
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path

from torch import nn

from .. import _libraries
from .._errors import CheckpointError, warn
from .._files.file_names import is_file_name
from .._files.folder import Folder
from .._files.json_files import read_json_value
from .._files.sources import HubOptions, Source
from .._libraries.configs import CONFIG
from .._load.adapters import ADAPTER_FILES
from .._load.load import ORIGINS

_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "vocab*.json", "vocab.txt", "*.spm", "*.tiktoken", "tekken.json")
_SENTENCE_PIECES = ("spiece.model", "sentencepiece*.model", "spm*.model")
_TOKENIZER_CONFIG, _MODULES, _TEMPLATES = "tokenizer_config.json", "modules.json", "additional_chat_templates"
_TOKENIZER = (
    *(*_VOCABULARIES, *_SENTENCE_PIECES, _TOKENIZER_CONFIG),
    *("special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("*_vocab.json", "bpe.codes", "dict.txt", "normalizer.json", "chat_template.json", "chat_template.jinja"),
)
_PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json")
_SENTENCE_TRANSFORMERS = (_MODULES, "sentence_*_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("*config.json", "model.safetensors", "pytorch_model.bin")


def tokenizer_files(folder: Folder) -> list[str]:
    """List the files of a tokenizer or a processor, none of which may outlast a save of another in their folder."""
    return _matching(folder.files, (*_TOKENIZER, *_PROCESSOR))


def copy_companions(model: nn.Module, staging: Path, destination: Path, with_adapter: bool = False) -> None:
    """Copy those that neither folder has yet."""
    try:
        origin = ORIGINS.get(model) or _origin_by_name(model)
        for name, file in list(_companions(origin, destination, with_adapter)) if origin else ():
            if not (destination / name).exists() and not (staging / name).exists():
                (staging / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, staging / name)
    except CheckpointError as error:
        if model in ORIGINS:
            warn(f"The tokenizer and the other files of {ORIGINS[model]} were not copied, so save them too. {error}")


def _origin_by_name(model: nn.Module) -> Source | None:
    """Find where transformers loaded a model from. Of a hub id, only what is in the cache is used."""
    name = os.fspath(getattr(model, "name_or_path", "")) if _libraries.transformers.is_model(model) else ""
    return Source(name, hub=HubOptions(local_files_only=True)) if name else None


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def _companions(origin: Source, destination: Path, with_adapter: bool) -> Iterator[tuple[str, Path]]:
    """List each file by the name that it gets."""

    def fetched(inside: str, patterns: Collection[str]) -> dict[str, Path]:
        names = _matching(origin.inside(inside).names(), patterns)
        folder = origin.inside(inside).fetch(names)
        return {os.path.join(inside, name): folder / name for name in names if (folder / name).is_file()}

    if CONFIG not in origin.names():  # Such a folder may hold the files of many models.
        return
    present = os.listdir(destination) if destination.is_dir() else []
    # Files of the source's tokenizer would change one that was saved there with new tokens.
    has_tokenizer = _TOKENIZER_CONFIG in present and _matching(present, (*_VOCABULARIES, *_SENTENCE_PIECES))
    files = fetched("", (*(() if has_tokenizer else _TOKENIZER), *_PROCESSOR, *_SENTENCE_TRANSFORMERS))
    files |= {} if has_tokenizer else fetched(_TEMPLATES, ["*.jinja"])
    files |= fetched("", ADAPTER_FILES) if with_adapter else {}
    modules = read_json_value(files[_MODULES]) if _MODULES in files else []
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and is_file_name(module.get("path")):
            files |= fetched(module["path"], _MODULE_FILES)
    yield from files.items()
    configs = [read_json_value(file) for file in fetched("", [CONFIG, _TOKENIZER_CONFIG, *_PROCESSOR]).values()]
    if named := [name for config in configs for name in _libraries.transformers.code_files_named_in(config)]:
        code = fetched("", ["*.py"])
        for file in (code[name] for name in named if name in code):
            yield from ((path.name, path) for path in _libraries.transformers.with_relative_imports(file))
