"""How the command line spells qtypes, dtypes and adapters. Reading them needs no import of torch."""

import os
from argparse import ArgumentTypeError
from contextlib import suppress

_SHORT_QTYPES = {"int2": "qint2", "int4": "qint4", "int8": "qint8", "fp8": "qfloat8", "float8": "qfloat8"}
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
QTYPES = ("qint2", "qint4", "qint8", "qfloat8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2")
QTYPES_HELP = f"{', '.join(QTYPES)}, or for short int2, int4, int8 and fp8"
DTYPES_HELP = f"{', '.join(_SHORT_DTYPES.values())}, or for short bf16, fp16 and fp32"


def _full_qtype(text: str) -> str | None:
    name = text.lower()
    return name if name in QTYPES else _SHORT_QTYPES.get(name)


def _full_dtype(text: str) -> str | None:
    name = text.lower().removeprefix("torch.")
    return name if name in _SHORT_DTYPES.values() else _SHORT_DTYPES.get(name)


def with_strength(word: str) -> tuple[str, float]:
    """A path may have colons of its own."""
    path, _, strength = word.rpartition(":")
    with suppress(ValueError):
        if path and not os.path.exists(word):
            return path, float(strength)
    return word, 1.0


def qtype(text: str) -> str:
    name = _full_qtype(text)
    if name is not None:
        return name
    hint = f" For floats, run `qrepack convert --to float --dtype {text}`." if _full_dtype(text) else ""
    raise ArgumentTypeError(f"{text!r} is no qtype. Pass one of {QTYPES_HELP}.{hint}")


def dtype(text: str) -> str:
    name = _full_dtype(text)
    if name is not None:
        return name
    hint = f" To quantize, pass --weights {text}." if _full_qtype(text) else ""
    raise ArgumentTypeError(f"{text!r} is no dtype of floats. Pass one of {DTYPES_HELP}.{hint}")


def weights_setting(text: str) -> str:
    """Spell out the qtype at the end of a `--weights`, unless the file of a recipe is there."""
    layers, sign, name = text.rpartition("=")
    is_recipe = any(mark in name for mark in "./\\")
    return text if is_recipe or (sign and name == "float") else layers + sign + qtype(name)
