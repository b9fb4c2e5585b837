"""The passes of a conversion that keeps its source's names. The target format says which layers it takes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from .._adapters.outline import outline_in
from .._entries.forms import Changes, Form, in_forms
from .._entries.lazy import Entries, Lazy, LazyWeight, is_quantized_entry
from .._entries.tracing import as_entries, as_state_dict
from .._errors import CheckpointError, abridged
from .._formats.floats import FloatFormat
from .._formats.interface import ForeignFormat, Format
from .._formats.quanto import QuantoFormat
from .._formats.quanto_faults import module_faults
from .._libraries import transformers_keys
from .._libraries.configs import CONFIG
from .._libraries.transformers_layers import is_conv1d
from .._load.dry_run import DryRun, without_warnings
from .._load.layers import exact_qtype, has_qtype
from .._load.load import load_format
from .._load.options import LoadOptions
from .._load.state_of_checkpoint import note_activations
from .._model.freezing import float32_keys
from .._model.inventory import modules_in
from .._model.names import Names
from .._model.recipe import LayerRecipe
from .._model.selection import layers_for_codes, spared_in
from .._passes.experts import folded, stacks_among
from .._passes.single_files import from_original_names
from .._passes.ties import have_same_values
from .._weight.parts import with_stored_groups
from .._weight.scheme import CODE_TYPES, Quantization, Scheme
from .calibrated import joined_alike, note_excess, recipe_by_key, with_tied_heads, without_embeddings
from .guesses import chosen_among, possible_layers, refuse_wrong_guesses
from .job import Job
from .merged import with_merged_adapters

# This has what the caller asks for each weight, by its key. None keeps the codes that it has.
_Wanted = dict[str, Quantization | None]


def exported_entries(job: Job, target: type[Format], *, with_model: bool) -> Entries:
    """Describe the tensors to write in a format. With the model, a single file's original names become its own."""
    entries = _source_entries(job, target, with_model=with_model)
    entries = with_merged_adapters(job, entries, target)
    entries = target.entries_for(job.export(entries, with_model=with_model))
    if with_model:
        entries = _with_ties(job, entries)
    calibrated: dict[str, LayerRecipe] = {}
    if job.options.recipe is not None:
        entries = with_tied_heads(job, entries) if with_model and target is QuantoFormat else entries
        calibrated = recipe_by_key(job, job.options.recipe, entries, with_model=with_model)
    weights = _weights_to_quantize(job, entries, calibrated, target, with_model=with_model)
    forms = _forms(job, entries, weights, target, with_model=with_model)
    forms |= {key: forms[key]._replace(guide=layer.guide) for key, layer in calibrated.items() if key in weights}
    result = in_forms(entries, forms, job.changes)
    guides = {key: layer.guide for key, layer in calibrated.items() if layer.guide is not None}
    result = target.finished(replace(job.export(result, with_model=with_model), guides=guides), entries)
    note_excess(job, result)
    if with_model and job.is_quantos:
        widened = [key for key in entries if is_quantized_entry(entries[key]) and key not in weights]
        result = _in_float_shapes(job, result, widened, target)
    if not with_model and not job.is_quantos:
        refuse_wrong_guesses(job, result, takes_conv1d=target is QuantoFormat)
    if target is not FloatFormat and not weights:
        raise _nothing_to_quantize(job, with_model=with_model)
    return result


def _source_entries(job: Job, target: type[Format], *, with_model: bool) -> Entries:
    # `save` also puts an adapter among the weights. Its own files are copied or merged.
    adapter_keys = outline_in(job.checkpoint).get("keys", ())
    entries = {key: entry for key, entry in job.format.entries(job.dtype).items() if key not in adapter_keys}
    path = job.checkpoint.location.path
    if job.has_own_layers and not with_model:
        raise CheckpointError(
            f"{path} has layers that only its model explains, and no {CONFIG} that names an installed class. Load "
            "it into the model, and save that."
        )
    if with_model:
        entries = from_original_names(job.model, job.checkpoint, entries.copy, strict=True) or entries
    if isinstance(job.format, ForeignFormat) or job.options.weights is not None:
        note_activations(job.format, job.changes)
    elif reason := job.format.why_not_weights_alone():
        raise CheckpointError(
            f"{path} cannot be converted exactly, because {reason}. Pass `weights` to quantize its weights alone."
        )
    return _with_true_shapes(job, entries, target, with_model=with_model) if job.is_quantos else entries


def _with_true_shapes(job: Job, entries: Entries, target: type[Format], *, with_model: bool) -> Entries:
    """Make the checks of a load, and find the length of the rows that quanto stores in groups."""
    fault = next(module_faults(job.checkpoint), None)
    if fault is not None:
        raise CheckpointError(fault)
    loaded: Entries = {}
    if with_model:
        model = job.empty_model()
        run = DryRun(model)
        with without_warnings():
            load_format(model, job.format, LoadOptions(loads_adapter=True), run, Changes())
        model_key = Names(model).of_keys(entries)
        loaded = {key: run.entries[model_key(key)] for key in entries if model_key(key) in run.entries}
    result = dict(entries)
    for key, entry in entries.items():
        if not isinstance(entry, LazyWeight) or not entry.scheme.codes.has_groups:
            continue
        stored = job.format.stored_weights.get(key)
        if key in loaded:
            shape = loaded[key].shape
            scheme = with_stored_groups(entry.scheme, shape, entry.parts[1])
            result[key] = replace(entry, scheme=scheme, shape=shape)
        elif stored is not None and not stored.is_shape_known:
            remedy = f"Put the model's {CONFIG} beside {job.checkpoint.location.path}, or pass `config`"
            if target.is_one_file:  # It takes no config.
                remedy = "Convert the model's float or 8-bit file instead"
            raise CheckpointError(f"The codes of {key} are in groups, which do not show its shape. {remedy}.")
    return result


def _with_ties(job: Job, entries: Entries) -> Entries:
    """Make one entry of the tensors that the model ties, unless they were saved with different values."""
    result = dict(entries)
    for leader, follower in job.ties_among(entries):
        if leader in entries and follower in entries and have_same_values(entries[leader], entries[follower]):
            result[follower] = result[leader]
    return result


def _weights_to_quantize(
    job: Job, entries: Entries, calibrated: Mapping[str, LayerRecipe], target: type[Format], *, with_model: bool
) -> _Wanted:
    if target is FloatFormat:
        return {}
    layers = _layers_of_model(job, entries) if with_model else possible_layers(job, entries)
    if target is QuantoFormat and job.is_quantos:
        own = {key: key.rpartition(".")[0] for key, entry in entries.items() if isinstance(entry, LazyWeight)}
        layers = own | layers
    if job.options.recipe is None:
        wanted = _wanted_quantizations(job, entries, layers, with_model=with_model)
    else:
        wanted = {key: layer.quantization for key, layer in calibrated.items()}
        if target is not QuantoFormat:
            keys = without_embeddings(job, entries, calibrated)
            wanted = joined_alike({key: calibrated[key] for key in keys if key in layers})
    qtypes = {key: asked.weights for key, asked in wanted.items() if asked is not None}
    reasons = target.why_not_quantized(replace(job.export(entries, with_model=with_model), qtypes=qtypes), wanted)
    for reason in dict.fromkeys(reasons.values()):
        floats = [key for key in reasons if reasons[key] == reason]
        if any(is_quantized_entry(entries[key]) for key in floats):
            job.changes.remarks.append(f"Since {reason}, these are now floats: {abridged(floats)}.")
        else:
            job.changes.remarks.append(f"These stay floats, because {reason}: {abridged(floats)}.")
    return {key: asked for key, asked in wanted.items() if key not in reasons and len(entries[key].shape) > 1}


def _wanted_quantizations(job: Job, entries: Entries, layers: Mapping[str, str], *, with_model: bool) -> _Wanted:
    """`layers` names the layer of each key that can be quantized."""
    options = job.options
    if options.weights is None:
        return dict.fromkeys(key for key in layers if is_quantized_entry(entries[key]))
    is_float = isinstance(job.format, FloatFormat)
    if with_model and not job.is_quantos and (is_float or options.has_patterns):
        model_key = Names(job.model).of_keys(entries)
        chosen = options.selection_in(job.model, {model_key(key): entries[key] for key in entries}).quantizations
        return {key: chosen[name] for key, name in layers.items() if name in chosen}

    named: Collection[str] = ()
    if is_float or options.has_patterns:
        _, chosen, named, _ = chosen_among(job, entries, layers)
        wanted = {key: chosen[name] for key, name in layers.items() if name in chosen}
    else:
        asked = options.choice.quantization_for(str(options.weights))
        wanted = {key: asked for key in layers if is_quantized_entry(entries[key])}
    if with_model and options.include is None:
        spared = {qtype: spared_in(job.model, qtype) for qtype in {str(asked.weights) for asked in wanted.values()}}
        for key, (qtype, _, _) in list(wanted.items()):
            if layers[key] in spared[str(qtype)] and layers[key] not in named and not has_qtype(entries[key], qtype):
                del wanted[key]
    return dict(wanted)


def _layers_of_model(job: Job, entries: Entries) -> dict[str, str]:
    """Name the Linear or Conv2d whose weight each key is, or the stack of experts that it becomes a part of."""
    names = Names(job.model)
    model_key = names.of_keys(entries)
    known = {key: name for key, name in layers_for_codes(names.modules).items() if name not in names.stacks}
    layers = {key: known[model_key(key)] for key in entries if model_key(key) in known}
    for derivation in names.rearrangement(entries).derivations if names.stacks else ():
        keys = (key for rows in derivation.rows_by_expert or () for key in rows)
        layers |= dict.fromkeys(keys, names.inside_wrappers(derivation.target))
    return layers


def _forms(job: Job, entries: Entries, weights: _Wanted, target: type[Format], *, with_model: bool) -> dict[str, Form]:
    """Say what becomes of each entry that may change. Without `dtype`, floats stay as they are."""
    kept = float32_keys(modules_in(job.model), job.dtype) if with_model else set()
    model_key = Names(job.model).of_keys(entries) if kept else str
    forms = {}
    for key, entry in entries.items():
        scheme = _scheme_for(job, key, entry, weights[key], target) if key in weights else None
        is_cast = job.options.dtype is not None and entry.dtype.is_floating_point
        if scheme is None and not is_quantized_entry(entry) and not is_cast:
            continue
        keeps_scales = job.is_quantos or (target.has_wide_scales and scheme is not None)
        if isinstance(entry, LazyWeight) and keeps_scales and not is_cast:
            forms[key] = Form(scheme, entry.dtype)
        else:
            forms[key] = Form(scheme, torch.float32 if model_key(key) in kept else job.dtype)
    return forms


def _scheme_for(job: Job, key: str, entry: Lazy, asked: Quantization | None, target: type[Format]) -> Scheme:
    """Keep the codes that the source has, unless `weights` or `group_size` asks for others."""
    wanted = asked or Quantization(exact_qtype(key, entry, job.checkpoint.location.path), None)
    qtype = str(wanted.weights)
    has_zero_points = target.needs_zero_points and CODE_TYPES[qtype].has_offsets
    size = wanted.group_size_in(entry.shape)
    if isinstance(entry, LazyWeight) and entry.scheme.qtype == qtype:
        lacks_zero_points = has_zero_points and not entry.scheme.has_zero_points
        has_other_groups = wanted.group_size is not None and entry.scheme.group_size != size
        if asked is None or not (lacks_zero_points or has_other_groups):
            return entry.scheme
    columns = math.prod(entry.shape[1:])
    if has_zero_points and size == 96:  # These codes are meant for vLLM, whose kernels have no such groups.
        size = math.gcd(columns, 64)
    return Scheme(qtype, size, has_zero_points=has_zero_points)


def _in_float_shapes(job: Job, entries: Entries, widened: Collection[str], target: type[Format]) -> Entries:
    """Transpose the dequantized weight of each `Conv1D` back, and stack those of the experts again."""
    modules = modules_in(job.model)
    model_key = Names(job.model).of_keys(entries)
    keys = {model_key(key): key for key in widened}
    stacks = stacks_among(modules, keys)
    if stacks and target not in (FloatFormat, QuantoFormat):
        raise CheckpointError(
            f"The experts of {next(iter(stacks))} are stored fused, which {target.name} has no form for. Convert the "
            "float checkpoint instead, with `weights`."
        )
    result = folded(modules, entries, keys)
    if stacks and target is FloatFormat and transformers_keys.saves_other_keys(job.model):
        return as_entries(transformers_keys.as_saved(job.model, as_state_dict(result)))
    return result


def _nothing_to_quantize(job: Job, *, with_model: bool) -> CheckpointError:
    remedy = "Name the layers with `include`, or convert it to 'float'"
    if with_model and any(map(is_conv1d, job.model.modules())):
        remedy = "Its layers are Conv1D, which only quanto's format holds. Convert it to 'quanto' or 'float'"
    return CheckpointError(
        f"{job.checkpoint.location.path} has no Linear layer that is quantized, or found to quantize. {remedy}."
    )
