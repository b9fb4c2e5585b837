"""Turns a text file into samples for a model that takes tokens."""

import codecs
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import QRepackError

_LONGEST_TOKEN = 16  # In characters, on average. No more of a file is read than this many for each token.
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, characters: int = -1) -> str:
    """Read the start of a text file, in UTF-8 or in the encoding that its byte order mark names."""
    with path.open("rb") as file:
        start = file.read(4)
    encoding = next((name for mark, name in _WIDE_ENCODINGS.items() if start.startswith(mark)), "utf-8-sig")
    try:
        with path.open(encoding=encoding) as file:
            text = file.read(characters)
    except UnicodeError as error:
        raise QRepackError(f"{path} is not text in UTF-8 ({error}). Save it in that encoding.") from None
    if not text.strip():
        raise QRepackError(f"{path} holds no text. Name a file with some pages of the kind that the model will see.")
    return text


def samples_of_text(path: Path, tokenizer: Any, config: Any, *, tokens: int, context: int) -> list[dict[str, Tensor]]:
    """Cut the first `tokens` of a file into windows of `context`, or of as many as the model takes.

    Each window gets the tokenizer's special tokens, as a text of its own would. An encoder-decoder reads the first half
    of its window, and is scored on the second.
    """
    text = read_text(path, tokens * _LONGEST_TOKEN)
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:tokens]
    if len(ids) < 2:
        raise QRepackError(f"{path} holds fewer than two tokens. Name a file with some pages of text.")
    before, after = _special_tokens(tokenizer)
    longest = min(context, tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or context)
    length = max(longest - len(before) - len(after), 2)

    def framed(window: list[int]) -> Tensor:
        return torch.tensor([before + window + after])

    windows = [ids[start : start + length] for start in range(0, len(ids) - 1, length)]
    if not getattr(config, "is_encoder_decoder", False):
        return [{"input_ids": framed(window)} for window in windows]
    return [
        {"input_ids": framed(window[: len(window) // 2]), "labels": framed(window[len(window) // 2 :])}
        for window in windows
    ]


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Find what the tokenizer puts before a text, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
    start = is_special.index(0) if 0 in is_special else len(ids)
    return ids[:start], ids[start + is_special.count(0) :]
