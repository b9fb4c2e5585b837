"""What a caller asks to have quantized, and how: the arguments `weights`, `group_size`, `include` and `exclude`."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from typing import Any, Literal, NamedTuple

from .._errors import QRepackError
from .._files.sources import PathLike
from .._weight.scheme import CODE_TYPES, GROUP_SIZES, QTYPE_NAMES, Quantization, Weights
from .recipe import Recipe, names_recipe, read_recipe

Patterns = str | Sequence[str] | None
GivenWeights = Weights | Mapping[str, Weights | Literal["float"] | None] | Recipe | PathLike
# This is one qtype for all layers, or one for each pattern. None leaves a pattern's layers float.
Qtypes = str | dict[str, str | None]


class Choice(NamedTuple):
    weights: Qtypes
    group_size: int | None = None
    include: Patterns = None
    exclude: Patterns = None

    @staticmethod
    def checked(weights: object, group_size: object, include: Patterns, exclude: Patterns) -> "Choice":
        qtypes = checked_weights(weights)
        return Choice(qtypes, _checked_group_size(group_size, qtypes), include, exclude)

    @property
    def qtype_by_pattern(self) -> dict[str, str | None]:
        return {"*": self.weights} if isinstance(self.weights, str) else self.weights

    def quantization_for(self, qtype: str) -> Quantization:
        return Quantization(qtype, None, self.group_size if CODE_TYPES[qtype].has_groups else None)


def qtype_named(weights: object, subject: str = "weights") -> str:
    """Return the full name of a qtype that the user gave by name or as quanto's object."""
    name = getattr(weights, "name", weights)
    if not isinstance(name, str) or name not in QTYPE_NAMES:
        raise QRepackError(f"{subject} is {weights!r:.80}. Pass one of {list(QTYPE_NAMES)}.")
    return str(QTYPE_NAMES[name])


def recipe_in(weights: object) -> Recipe | None:
    """Return the recipe that `weights` is, or names by its path. The command line gives it as the only pattern."""
    given: Any = weights["*"] if isinstance(weights, Mapping) and list(weights) == ["*"] else weights
    if isinstance(given, Recipe):
        return given
    return read_recipe(given) if names_recipe(given) else None


def refuse_beside_recipe(group_size: object, include: Patterns, exclude: Patterns) -> None:
    for name, value in {"group_size": group_size, "include": include, "exclude": exclude}.items():
        if value is not None:
            raise QRepackError(f"A recipe says how each layer is quantized. Pass {name} to qrepack.calibrate instead.")


def checked_weights(weights: object) -> Qtypes:
    if (recipe := recipe_in(weights)) is not None:
        return recipe.qtypes
    if not isinstance(weights, Mapping):
        return qtype_named(weights)
    qtypes: dict[str, str | None] = {}
    for pattern, qtype in weights.items():
        if not isinstance(pattern, str):
            raise TypeError(f"The keys of weights are patterns such as '*.attn.*', not {pattern!r:.80}.")
        is_float = qtype is None or qtype == "float"
        subject = "weights" if pattern == "*" else f"weights[{pattern!r:.80}]"
        qtypes[pattern] = None if is_float else qtype_named(qtype, subject)
    if not any(qtypes.values()):
        raise QRepackError(f"weights is {weights!r:.80}, which quantizes nothing. Give a pattern a qtype.")
    return str(qtypes["*"]) if list(qtypes) == ["*"] else qtypes


def first_qtype(weights: Qtypes, names: Sequence[str]) -> str | None:
    """Return the qtype of the first pattern that matches one of a layer's names."""
    patterns = Choice(weights).qtype_by_pattern.items()
    return next((qtype for pattern, qtype in patterns if any(fnmatch(name, pattern) for name in names)), None)


def has_groups(weights: Qtypes) -> bool:
    """Tell whether any of the qtypes is one to which `group_size` applies."""
    qtypes = Choice(weights).qtype_by_pattern.values()
    return any(CODE_TYPES[qtype].has_groups for qtype in qtypes if qtype is not None)


def _checked_group_size(group_size: object, weights: Qtypes) -> int | None:
    if group_size is None:
        return None
    if type(group_size) is not int or group_size not in GROUP_SIZES:
        raise QRepackError(f"group_size is {group_size!r:.80}. Pass one of {list(GROUP_SIZES)}.")
    if not has_groups(weights):
        raise group_size_without_groups()
    return group_size


def group_size_without_groups() -> QRepackError:
    return QRepackError(
        "group_size applies to the qint4 and qint2 layers of `weights`, and there are none. At 8 bits, each row has "
        "one scale. Leave out group_size, or pass weights='qint4'."
    )
