"""Which layers of a model transformers and vLLM both take in compressed-tensors. See Note [vLLM's targets]."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from .. import _libraries
from .._entries.forms import relative_error
from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight, together
from .._errors import CheckpointError, abridged
from .._files.file_contents import Header
from .._files.file_names import ADAPTER_CONFIG
from .._files.json_files import read_json
from .._libraries import transformers_layers
from .._libraries.configs import CONFIG, Json
from .._weight.guide import guided_weight
from .._weight.scheme import Scheme
from .._weight.torch_quantize import packed
from . import vllm_rules
from .writer import Export, Writer, is_matrix, without_adapters

NAME = "compressed-tensors"
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_MIDDLE = 8  # This is the unsigned 4-bit code that stands for 0 in a symmetric scheme.
_NOT_PACKED = "transformers raises on this model if they are packed integers"
_ADAPTED = "transformers cannot apply the adapter beside the source to quantized layers"


class CompressedTensorsWriter(Writer):
    name = NAME
    needs_zero_points = True

    @staticmethod
    def why_not_written(scheme: Scheme) -> str | None:
        if scheme.qtype not in ("qint8", "qfloat8_e4m3fn", "qint4"):
            return f"qrepack writes only qint8, qfloat8 and qint4 as {NAME}"
        if scheme.codes.has_offsets and not scheme.has_zero_points:
            return f"its float shifts are no multiples of its scales, and {NAME} has only integer zero-points"
        return None

    @classmethod
    def entries_for(cls, export: Export) -> Entries:
        path = export.source.location.path
        if export.model is None or not _libraries.transformers.is_model_class(type(export.model)):
            raise CheckpointError(
                f"{NAME} is read by transformers and vLLM, and {path} has no {CONFIG} that names a model of "
                "transformers. Put that beside it, or choose another format."
            )
        if transformers_layers.splits_experts_when_compressed(export.model):
            raise CheckpointError(
                f"The experts of {path} are stored fused, and transformers reads this model from {NAME} only with a "
                "matrix for each expert. Convert it to 'quanto', or quantize it with llm-compressor."
            )
        if split := _libraries.transformers_keys.split_weight(export.model):
            raise CheckpointError(
                f"transformers splits {split} of a {type(export.model).__name__} while it loads, and raises on that in "
                f"{NAME}. Convert {path} to 'quanto' instead."
            )
        return without_adapters(export)

    @classmethod
    def why_not_quantized(cls, export: Export, keys: Collection[str]) -> dict[str, str]:
        reasons: dict[str, str] = {}
        for key, reason in _refused_layers(export, keys):
            reasons.setdefault(key, reason)
        remaining = [key for key in keys if key not in reasons]
        reasons |= dict.fromkeys(_unpackable(export, remaining), _NOT_PACKED)
        reasons |= dict.fromkeys(_adapted(export, remaining), _ADAPTED)
        quantized = {_layer_of(key) for key in keys if key not in reasons}
        for layers in vllm_rules.joined_layers(_matrices_in(export.entries)):
            if not quantized.issuperset(layers):
                partners = (f"{layer}.weight" for layer in layers if layer in quantized)
                reasons |= dict.fromkeys(partners, "vLLM joins each with a layer that is not quantized")
        return reasons

    @classmethod
    def finished(cls, export: Export, stored: Entries) -> Entries:
        """Give 4-bit experts one symmetric scheme, since transformers knows no zero-points of experts."""
        experts = {
            key: value
            for key, value in export.entries.items()
            if isinstance(value, LazyWeight) and value.scheme.has_zero_points and vllm_rules.is_expert(key)
        }
        has_one_scheme = len({value.scheme for value in experts.values()}) <= 1
        if has_one_scheme and all(_is_symmetric(stored[key], value) for key, value in experts.items()):
            return export.entries
        if not export.has_weights:
            raise CheckpointError(
                f"The experts of {export.source.location.path} have zero-points or several sizes of group, on which "
                "transformers raises. Pass weights='qint4' (--weights on the command line) to quantize them again."
            )
        group_size = math.gcd(128, *(value.scheme.group_size or value.shape[1] for value in experts.values()))
        if group_size < 32:
            raise CheckpointError(
                f"The experts of {export.source.location.path} have rows that are no multiple of 32, the smallest "
                "group that vLLM takes. Pass weights='qint8' (--weights on the command line) instead."
            )
        result = dict(export.entries)
        for key, value in experts.items():
            result[key] = _symmetric(export, key, stored[key].values(value.dtype), group_size)
        return result

    @classmethod
    def config_for(cls, export: Export) -> Json:
        model = _model_of(export)
        stored = {_layer_of(k): value.scheme for k, value in export.entries.items() if isinstance(value, LazyWeight)}
        _check_schemes(export, stored)
        _check_rearranged_floats(export, stored)
        # transformers matches the config against the names of its modules, and vLLM against those in the file.
        schemes = stored | {_module_name(export, f"{layer}.weight"): scheme for layer, scheme in stored.items()}
        linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        stacks = [key for key, value in export.entries.items() if _is_stack_of_experts(key, value)]
        if stacks:
            export.note(f"These stay floats, because {NAME} has no form for fused experts: {abridged(stacks)}.")
        floats = {*linears, *_matrices_in(export.entries), *map(_layer_of, stacks)} - schemes.keys()
        head = transformers_layers.head_name(model)
        stored_heads = [layer for layer in stored if _module_name(export, f"{layer}.weight") == head]
        settings = vllm_rules.settings_for(
            schemes,
            floats=floats,
            heads=[head, *stored_heads] if head else [],
            towers=transformers_layers.towers_in(model),
        )
        if getattr(model.config, "is_encoder_decoder", False):
            settings |= _settings_for_generating(export, settings)
        return super().config_for(export) | {"quantization_config": {"quant_method": NAME} | settings}


def _settings_for_generating(export: Export, settings: Json) -> Json:
    """transformers decodes the weights in the model's first forward, but `generate` runs an encoder before that.

    It can decode them as it loads instead, and then takes the first scheme for all layers.
    """
    if len(settings["config_groups"]) == 1:
        return {"dequantize": True}
    export.note("In transformers, call this model once before `generate`, since its layers have several schemes.")
    return {}


def _model_of(export: Export) -> nn.Module:
    assert export.model is not None  # `entries_for` has refused a source without one.
    return export.model


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _module_name(export: Export, key: str) -> str:
    return _layer_of(export.model_key(key))


def _matrices_in(entries: Entries) -> list[str]:
    return [_layer_of(key) for key, value in entries.items() if key.endswith(".weight") and is_matrix(value)]


def _is_stack_of_experts(key: str, value: Lazy) -> bool:
    return len(value.shape) == 3 and ("experts." in key or "_moe." in key)


def _refused_layers(export: Export, keys: Collection[str]) -> Iterator[tuple[str, str]]:
    """List the keys that one of the two readers needs as floats, whatever the scheme, each with the reason."""
    model = _model_of(export)
    modules = dict(model.named_modules(remove_duplicate=False))
    routers = transformers_layers.routers_in(modules)
    towers = tuple(f"{name}." for name in transformers_layers.towers_in(model))
    head = transformers_layers.head_name(model)
    ties = list(_libraries.transformers.declared_ties({"": model}))
    # Only the tie of a decoder's head can be given up. T5 also reads that flag to scale its outputs.
    can_untie = not export.config.get("is_encoder_decoder")
    tied = {key for tie in ties for key in tie if not (can_untie and tie[1] == f"{head}.weight")}
    model_type = model.config.get_text_config().model_type  # type: ignore[union-attr, operator]
    for key in keys:
        name = _module_name(export, key)
        if not is_matrix(export.entries[key]):
            yield key, f"{NAME} quantizes only matrices"
        elif export.model_key(key) in tied:
            yield key, "transformers raises on a tied layer that is quantized"
        elif modules.get(name) in routers:
            yield key, "vLLM's routers take only floats"
        elif name == head:
            if model_type in vllm_rules.MODELS_WITHOUT_HEAD:
                yield key, "vLLM takes this model's logits from its embedding"
        elif not export.has_include and (name.startswith(towers) or not _IN_A_BLOCK.search(name)):
            yield key, "vLLM quantizes few layers outside a language model's blocks, and no `include` names them"


def _unpackable(export: Export, keys: Collection[str]) -> list[str]:
    """Find the integer weights that transformers looks for while it loads, when they have been packed."""
    packed_keys = [key for key in keys if _qtype_of(export, key) in ("qint8", "qint4")]
    names = {_module_name(export, key) for key in packed_keys}
    needed = transformers_layers.layers_that_init_reads(_model_of(export), names)
    found = [key for key in packed_keys if _module_name(export, key) in needed]
    if _is_most(export, found, among=keys):
        raise CheckpointError(
            f"transformers cannot load a {type(export.model).__name__} with packed integers, because it looks for "
            f"{found[0]} and most other weights. Pass weights='qfloat8' (--weights on the command line)."
        )
    return found


def _adapted(export: Export, keys: Collection[str]) -> list[str]:
    layers = _adapted_layers(export, {_module_name(export, key) for key in keys})
    found = [key for key in keys if _module_name(export, key) in layers]
    if _is_most(export, found, among=keys):
        raise CheckpointError(
            f"The adapter in {export.source.location.folder.path} covers most layers, and transformers cannot apply it "
            f"to {NAME}. Merge it first, or save the base model without it and convert that."
        )
    return found


def _is_most(export: Export, keys: Collection[str], *, among: Collection[str]) -> bool:
    sizes = {key: math.prod(export.entries[key].shape) for key in among}
    return 2 * sum(sizes[key] for key in keys) > sum(sizes.values())


def _adapted_layers(export: Export, layers: set[str]) -> set[str]:
    """Find the layers that PEFT will adapt when transformers loads the adapter that is copied beside the export."""
    config = export.source.location.folder.files.get(ADAPTER_CONFIG)
    if config is None:
        return set()
    targets = read_json(config).get("target_modules")
    if isinstance(targets, list):
        endings = tuple(f".{target}" for target in targets)
        return {layer for layer in layers if f".{layer}".endswith(endings)}
    if isinstance(targets, str) and targets != "all-linear":
        with suppress(re.error):
            return {layer for layer in layers if re.fullmatch(targets, layer)}
    return layers


def _qtype_of(export: Export, key: str) -> str | None:
    value = export.entries[key]
    return export.qtypes.get(key) or (value.scheme.qtype if isinstance(value, LazyWeight) else None)


def _check_schemes(export: Export, schemes: dict[str, Scheme]) -> None:
    path = export.source.location.path
    remedy = "Pass weights='qint8' (--weights on the command line)"
    experts = list(filter(vllm_rules.is_expert, schemes))
    for layers in (experts, *vllm_rules.joined_layers(schemes)):
        if len({schemes[layer] for layer in layers}) > 1:
            raise CheckpointError(
                f"{abridged(layers)} in {path} have different schemes, and vLLM and transformers need one. {remedy}."
            )
    if experts and schemes[experts[0]].codes.dtype.is_floating_point:
        raise CheckpointError(
            f"vLLM has no float8 experts without quantized activations, as {path} would have. {remedy}."
        )


def _check_rearranged_floats(export: Export, schemes: dict[str, Scheme]) -> None:
    """transformers unpacks whatever it rearranges, unless the config's scheme is float8."""
    if all(scheme.codes.dtype.is_floating_point for scheme in schemes.values()):
        return
    floats = [key for key, value in export.entries.items() if isinstance(value, LazyTensor)]
    if keys := _libraries.transformers_keys.rearranged_weights(_model_of(export), floats):
        raise CheckpointError(
            f"transformers rearranges {abridged(keys)} while it loads, and raises if they are floats beside packed "
            "integers. If they are experts, quantize them too. Otherwise pass weights='qfloat8' (--weights on the "
            "command line), or convert to 'quanto'."
        )


def _is_symmetric(stored: Lazy, wanted: LazyWeight) -> bool:
    """Tell whether the source has the wanted codes already, around the middle of their range."""
    if not isinstance(stored, LazyWeight) or stored.scheme != wanted.scheme:
        return False
    return bool(stored.parts[2].read().eq(_MIDDLE).all())


def _symmetric(export: Export, key: str, values: LazyTensor, group_size: int) -> LazyWeight:
    """Describe the 4-bit codes of a matrix, with the middle of their range as every zero-point."""
    groups = math.prod(values.shape) // group_size
    scheme = Scheme("qint4", group_size, has_zero_points=True)

    def fit() -> list[Tensor]:
        rows = values.read()
        weight = guided_weight(rows, scheme, export.guides[key], key, is_symmetric=True)
        export.errors[key] = relative_error(weight.dequantize(), rows)
        return [weight.data, weight.scale]

    def make() -> list[Tensor]:
        rows = values.read().view(-1, group_size).float()
        # The codes run from -8 to 7, so the largest magnitude lies half a step from the end on either side.
        scale = (rows.abs().amax(dim=1, keepdim=True) / (_MIDDLE - 0.5)).to(values.dtype)
        if not scale.isfinite().all():
            raise CheckpointError(f"{key} has values that are not finite. Exclude it, or download the file again.")
        scale = scale.clamp(min=torch.finfo(values.dtype).tiny)
        codes = (rows / scale).round_().clamp_(-_MIDDLE, _MIDDLE - 1)
        norm = float(rows.norm())
        error = rows.addcmul_(codes, scale.float(), value=-1)
        export.errors[key] = float(error.norm()) / norm if norm else 0.0
        unsigned = codes.add_(_MIDDLE).to(torch.uint8).view(groups, group_size)
        return [packed(unsigned, 4), scale]

    headers = [Header(((groups + 1) // 2, group_size), torch.uint8), Header((groups, 1), values.dtype)]
    zero_points = LazyTensor.full((groups, 1), _MIDDLE, torch.uint8)
    return LazyWeight(scheme, values.shape, (*together(fit if key in export.guides else make, headers), zero_points))
