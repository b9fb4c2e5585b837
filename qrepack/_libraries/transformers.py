"""Asks transformers how it initialises a model, which weights it ties, and what it keeps in float32."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._errors import CheckpointError
from .._runtime.torch_private import tree_leaves
from .._runtime.weightless import own_random_numbers
from .classes import derives_from, is_instance_of, library_version, tensors_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The library draws random values for each tensor and module that lacks this mark.
HAS_VALUES = "_is_hf_initialized"


def is_model(module: nn.Module) -> bool:
    return is_instance_of(module, "transformers", "PreTrainedModel")


def is_model_class(cls: object) -> bool:
    """Tell whether a class builds a model of the library. Auto classes and quanto's wrappers do."""
    cls = getattr(cls, "auto_class", None) or cls
    return isinstance(cls, type) and any(
        derives_from(cls, "transformers", n) for n in ("PreTrainedModel", "_BaseAutoModelClass")
    )


def is_version_5() -> bool:
    return library_version("transformers") >= (5, 0)


def constructor_of(module: "PreTrainedModel") -> Callable[[], nn.Module] | None:
    """Return a function that builds the module anew from its config, if it has one."""
    return (lambda: type(module)(deepcopy(module.config))) if is_model(module) else None


def float32_keys(model: "PreTrainedModel", dtype: torch.dtype) -> list[str]:
    """List the tensors that the library's own loader keeps in float32 when it is asked for `dtype`."""
    names = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())] if dtype.itemsize == 2 else []
    names += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    names += vars(model).get("dtype_plan", ())  # Version 5.0 keeps those of the second list in bfloat16 too.
    tensors = tensors_in(model)
    # A model that was built in `dtype` has chosen float32 for whatever it holds in that.
    is_built_in_dtype = any(tensor.dtype == dtype for tensor in tensors.values())
    return [
        key
        for key, tensor in tensors.items()
        if (is_built_in_dtype and tensor.dtype == torch.float32)
        or any(re.search(name.replace("*", ".*"), key) for name in names)
    ]


def declared_ties(modules: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """List the keys that models declare tied, the leader first. accelerate's `init_empty_weights` unties them."""
    for path, model in modules.items():
        if "config" not in vars(model) or not is_model(model):
            continue
        prefix = path and f"{path}."
        if is_version_5():
            yield from ((prefix + a, prefix + b) for b, a in model.get_expanded_tied_weights_keys().items())
        elif getattr(model.config, "tie_word_embeddings", False) and model.get_output_embeddings() is not None:
            names = {id(child): name for name, child in model.named_modules()}
            ends = [names.get(id(end)) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
            yield f"{prefix}{ends[0]}.weight", f"{prefix}{ends[1]}.weight"


def possible_ties(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """List the ties of the models' classes, also those that a config has turned off.

    quanto's wrapper does that after quantizing the head, yet saves the other tied tensors, such as a bias, only once.
    """
    for path, module in modules.items():
        if isinstance(ties := getattr(type(module), "_tied_weights_keys", None), dict):
            prefix = path and f"{path}."
            yield from ((prefix + leader, prefix + follower) for follower, leader in ties.items())


def initialize(model: "PreTrainedModel", keys: Collection[str] = ()) -> None:
    """Have the library give a new, weightless model's tensors of these keys their first values, as its loader would.

    Version 5 also computes the non-persistent buffers in that step, in float32 whatever the model's dtype is.
    """
    modules, paths = dict(model.named_modules(remove_duplicate=False)), set[str]()
    for key, tensor in tensors_in(model).items():
        path, _, name = key.rpartition(".")
        is_wanted = key in keys or (name in modules[path]._non_persistent_buffers_set and is_version_5())
        if is_wanted and tensor.is_meta:
            values = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")
            setattr(modules[path], name, nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values)
        if is_wanted:  # Any module around a tensor may be the one that initialises it.
            paths.update(".".join(key.split(".")[:depth]) for depth in range(key.count(".") + 1))
        setattr(getattr(modules[path], name), HAS_VALUES, not is_wanted)
    wanted = {modules[path] for path in paths}
    for module in modules.values():
        vars(module)[HAS_VALUES] = module not in wanted
    if wanted:
        with own_random_numbers():
            model.initialize_weights()


def code_files_named_in(config: object) -> list[str]:
    """List the Python files that a config's `auto_map` names, except those of other repositories."""
    auto_map = config.get("auto_map") if isinstance(config, dict) else None
    references = tree_leaves(auto_map)
    return [f"{name.partition('.')[0]}.py" for name in references if isinstance(name, str) and "--" not in name]


def with_relative_imports(file: Path) -> list[Path]:
    from transformers.dynamic_module_utils import get_relative_import_files

    try:
        return [file, *map(Path, get_relative_import_files(file))]
    except FileNotFoundError as error:
        raise CheckpointError(f"{file} imports {error.filename}, which does not exist.") from error
