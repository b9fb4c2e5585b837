"""Tells whether two configs or two tokenizers mean the same, although a library has written them differently."""

from pathlib import Path
from typing import Any, Literal

from .companions import TEMPLATES, TOKENIZER_CONFIG, Companions, json_or_none
from .record import digest_of

# These fields say how and by what a model was stored, and not what it is.
_STORAGE_FIELDS = ("dtype", "torch_dtype", "quantization_config", "compression_config", "transformers_version")

Relation = Literal["same", "extended", "different", "unknown"]


def says_the_same(old: Path, new: Path) -> bool:
    """Compare two files. Of JSON, only the fields that both have count, since the libraries fill in defaults."""
    if digest_of(old) == digest_of(new):
        return True
    first, second = (json_or_none(file) if file.suffix == ".json" else None for file in (old, new))
    return isinstance(first, dict) and isinstance(second, dict) and _agree(first, second)


def adds_nothing(old: Path, new: Path) -> bool:
    """Tell whether nothing that `old` says would be lost if `new` replaced it."""
    if not says_the_same(old, new):
        return False
    first, second = (json_or_none(file) if file.suffix == ".json" else None for file in (old, new))
    return not (isinstance(first, dict) and isinstance(second, dict)) or _settings(first).keys() <= second.keys()


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not name.startswith("_") and name not in _STORAGE_FIELDS}


def _agree(first: object, second: object) -> bool:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first == second or first is None or second is None
    return all(_agree(value, second.get(name)) for name, value in _settings(first).items())


def vocabulary_relation(found: Companions, original: Companions) -> Relation:
    """Tell how a tokenizer's vocabulary relates to that of the one which the model came with."""
    for name in ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model"):
        if name not in found or name not in original:
            continue
        if digest_of(found[name]) == digest_of(original[name]):
            return "same"
        ours, theirs = _vocabulary(found[name]), _vocabulary(original[name])
        if not ours or not theirs:
            return "unknown"
        return "same" if ours == theirs else "extended" if ours > theirs else "different"
    return "unknown"


def _vocabulary(file: Path) -> set[tuple[str, int]]:
    """Return each token with its id, or nothing if the file is of no known kind."""
    try:
        if file.suffix == ".txt":
            return {(token, id) for id, token in enumerate(file.read_text(encoding="utf-8").splitlines())}
        content = json_or_none(file)
        if file.name == "vocab.json":
            return set(content.items())
        tokens = content["model"]["vocab"]
        if isinstance(tokens, list):  # A unigram model lists each piece with its score.
            tokens = {piece: id for id, (piece, _) in enumerate(tokens)}
        return {*tokens.items(), *((token["content"], token["id"]) for token in content.get("added_tokens", ()))}
    except (KeyError, TypeError, ValueError, AttributeError):
        return set()


def chat_templates(files: Companions) -> dict[str, object]:
    """Return a tokenizer's templates by name. Older libraries kept them in its config."""
    config = json_or_none(files.get(TOKENIZER_CONFIG))
    inline = config.get("chat_template") if isinstance(config, dict) else None
    templates: dict[str, object] = {"default": inline} if isinstance(inline, str) else {}
    if isinstance(inline, list):
        templates = {str(entry.get("name")): entry.get("template") for entry in inline if isinstance(entry, dict)}
    for name, file in files.items():
        if name == "chat_template.jinja" or name.startswith(f"{TEMPLATES}/"):
            templates[file.stem if "/" in name else "default"] = file.read_text(encoding="utf-8", errors="replace")
    return templates
