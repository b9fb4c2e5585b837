"""Finds the files that a model needs beside its weights, such as its tokenizer, and copies them."""

import json
import shutil
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from .. import _libraries
from .._files.file_names import is_file_name
from .._files.json_files import as_plain_utf8
from .._files.sources import Source
from .._libraries.configs import CONFIG
from .._load.adapters import ADAPTER_FILES

TOKENIZER_CONFIG, TEMPLATES = "tokenizer_config.json", "additional_chat_templates"
_MODULES = "modules.json"
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model*", "vocab*.json", "vocab.txt", "*.spm", "*.tiktoken", "tekken.json"),
    *("spiece.model", "sentencepiece*.model", "spm*.model"),
)
_TOKENIZER = (
    *(*_VOCABULARIES, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("*_vocab.json", "bpe.codes", "dict.txt", "normalizer.json", "chat_template.json", "chat_template.jinja"),
)
_PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json")
_SENTENCE_TRANSFORMERS = (_MODULES, "sentence_*_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("*config.json", "model.safetensors", "pytorch_model.bin")

Companions = dict[str, Path]  # By the path that each has inside the model's folder.


def is_tokenizer_file(name: str) -> bool:
    return name.startswith(f"{TEMPLATES}/") or ("/" not in name and _matches(name, _TOKENIZER))


def is_processor_file(name: str) -> bool:
    return _matches(name, _PROCESSOR)


def is_whole_tokenizer(names: Collection[str]) -> bool:
    return TOKENIZER_CONFIG in names and any(_matches(name, _VOCABULARIES) for name in names)


def companions_of(source: Source, *, with_adapter: bool) -> Companions:
    """Fetch what a model's source has to offer."""
    if CONFIG not in source.names():  # Such a folder may hold the files of many models.
        return {}
    files = companions_in(source) | _fetched(source, "", ADAPTER_FILES if with_adapter else ())
    configs = _fetched(source, "", [CONFIG, TOKENIZER_CONFIG, *_PROCESSOR]).values()
    named = [name for file in configs for name in _libraries.transformers.code_files_named_in(json_or_none(file))]
    code = _fetched(source, "", ["*.py"]) if named else {}
    for name in code.keys() & named:
        files |= {path.name: path for path in _libraries.transformers.with_relative_imports(code[name])}
    return files


def companions_in(folder: Source) -> Companions:
    """List the files that loaders find by their names alone, and those of the modules of sentence-transformers."""
    files = _fetched(folder, "", (*_TOKENIZER, *_PROCESSOR, *_SENTENCE_TRANSFORMERS))
    files |= _fetched(folder, TEMPLATES, ["*.jinja"])
    modules = json_or_none(files.get(_MODULES))
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and is_file_name(module.get("path")):
            files |= _fetched(folder, module["path"], _MODULE_FILES)
    return files


def copy_companion(file: Path, copy: Path) -> None:
    """Copy a file. The libraries read JSON only as UTF-8 without a BOM."""
    copy.parent.mkdir(exist_ok=True)
    if copy.suffix == ".json":
        copy.write_bytes(as_plain_utf8(file.read_bytes()))
    else:
        shutil.copyfile(file, copy)


def json_or_none(file: Path | None) -> Any:
    """Parse a file that is only evidence. A tokenizer may be larger than `read_json` allows."""
    try:
        return None if file is None else json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _fetched(source: Source, subfolder: str, patterns: Collection[str]) -> Companions:
    inside = source.inside(subfolder)
    names = [name for name in inside.names() if _matches(name, patterns)]
    folder = inside.fetch(names)
    return {str(PurePosixPath(subfolder, name)): folder / name for name in names if (folder / name).is_file()}
