"""Finds a recipe's layers among the keys of a conversion that keeps its source's names."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from .._entries.lazy import Entries, LazyWeight
from .._errors import CheckpointError, abridged
from .._formats import vllm_rules
from .._libraries.transformers_layers import is_conv1d
from .._model.names import Names
from .._model.recipe import LayerRecipe, Recipe
from .._model.selection import layers_by_recipe
from .._sizes import format_size
from .._weight.scheme import CODE_TYPES, Quantization
from .job import Job


def with_tied_heads(job: Job, entries: Entries) -> Entries:
    """Add the heads that the source leaves out. One that shares an embedding's codes needs its own entry in the map."""
    return entries | {
        follower: entries[leader]
        for leader, follower in job.ties_among(entries)
        if leader in entries and follower not in entries
    }


def recipe_by_key(job: Job, recipe: Recipe, entries: Entries, *, with_model: bool) -> dict[str, LayerRecipe]:
    """Return what the recipe says of each weight that it quantizes. It is checked against the model and the values."""
    if not with_model:
        raise CheckpointError(
            f"A recipe finds its layers by the model's names, and {job.checkpoint.location.path} is converted without "
            "its model. Pass `config`, and convert it to a folder."
        )
    layers = layers_by_recipe(job.model, recipe)
    names = Names(job.model)
    model_key = names.of_keys(entries)
    layer_names = {key: model_key(key).removesuffix(".weight") for key in entries if key.endswith(".weight")}
    # The float weight of a `Conv1D` has a row for each input.
    for key, name in list(layer_names.items()):
        if name in names.modules and is_conv1d(names.modules[name]) and not isinstance(entries[key], LazyWeight):
            del layer_names[key]
    keys = {name: key for key, name in layer_names.items()}

    def values_of(name: str) -> Tensor | None:
        return entries[keys[name]].values().peek() if name in keys else None

    recipe.check_values(values_of)
    for derivation in names.rearrangement(entries).derivations if names.stacks else ():
        for number, rows in enumerate(derivation.rows_by_expert or ()):
            layer_names |= dict.fromkeys(rows, f"{names.inside_wrappers(derivation.target)}.{number}")
    return {key: layers[name] for key, name in layer_names.items() if name in layers}


def without_embeddings(job: Job, entries: Entries, keys: Collection[str]) -> list[str]:
    """Leave out the embeddings, which only quanto's format holds quantized, and the heads that are tied to them."""
    names = Names(job.model)
    model_key = names.of_keys(entries)
    modules = {key: names.modules.get(model_key(key).removesuffix(".weight")) for key in keys}
    tables = {entries[key] for key in keys if isinstance(modules[key], nn.Embedding)}
    floats = [key for key in keys if entries[key] in tables]
    if floats:
        job.changes.remarks.append(
            f"These stay floats, because the format has no quantized embeddings: {abridged(floats)}."
        )
    return [key for key in keys if key not in floats]


def joined_alike(layers: Mapping[str, LayerRecipe]) -> dict[str, Quantization | None]:
    """Give the layers that vLLM joins into one matrix, and all experts, the finest scheme that any of them has."""

    def fineness(key: str) -> tuple[int, int]:
        shape, quantization, _ = layers[key]
        assert quantization is not None
        return CODE_TYPES[str(quantization.weights)].bits, -(quantization.group_size_in(shape) or shape[1])

    wanted = {key: layer.quantization for key, layer in layers.items()}
    joined = vllm_rules.joined_layers([key.removesuffix(".weight") for key in layers])
    families = [[f"{name}.weight" for name in names] for names in joined]
    for keys in filter(None, [*families, list(filter(vllm_rules.is_expert, layers))]):
        wanted |= dict.fromkeys(keys, layers[max(keys, key=fineness)].quantization)
    return wanted


def note_excess(job: Job, entries: Entries) -> None:
    """Say so if the layers that a format cannot hold make the model larger than its recipe."""
    recipe = job.options.recipe
    nbytes = 0 if recipe is None else sum(entry.nbytes for entry in set(entries.values()))
    if recipe is not None and nbytes > (recipe.max_size or recipe.plain_bytes):
        job.changes.remarks.append(
            f"The model has {format_size(nbytes)}, which is larger than its recipe allows. To spend a size on the "
            "layers that compressed-tensors holds, calibrate with to='compressed-tensors'."
        )
