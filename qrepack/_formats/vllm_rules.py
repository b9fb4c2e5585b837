"""What vLLM and transformers require of the layers in a compressed-tensors export, and the config that tells them.

Note [vLLM's targets]
vLLM builds its own modules, under names that are mostly those in the file. It looks each up in `ignore` and then in
`targets`, exactly or by an `re:` pattern, and last by its class. The target "Linear" takes every projection and every
layer of experts, and no head. Projections that vLLM joins into one matrix must all have one scheme, or all be ignored,
and so must the experts of a layer. These rules were read in vLLM 0.32.
"""

import re
from collections.abc import Collection, Iterator, Mapping

from .._libraries.configs import Json
from .._weight.scheme import Scheme

_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST_OF_JOINED = {name: names[0] for names in _JOINED for name in names}
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
_ALL_EXPERTS = r"re:.*\.experts(\.|$)"
# vLLM computes the logits of these model types from the embedding, and has no place for a head.
MODELS_WITHOUT_HEAD = ("cohere", "cohere2", "cohere2_moe", "gemma", "gemma2", "gemma3n", "gemma3n_text")


def is_expert(name: str) -> bool:
    return _EXPERT.match(name) is not None


def joined_layers(layers: Collection[str]) -> list[list[str]]:
    """Group the layers of which vLLM makes one module."""
    groups: dict[str, list[str]] = {}
    for layer in layers:
        parent, _, name = layer.rpartition(".")
        if expert := _EXPERT.match(layer):
            groups.setdefault(expert[1], []).append(layer)
        elif name in _FIRST_OF_JOINED:
            groups.setdefault(f"{parent}.{_FIRST_OF_JOINED[name]}", []).append(layer)
    return list(groups.values())


def settings_for(
    schemes: Mapping[str, Scheme], *, floats: Collection[str], heads: Collection[str], towers: Collection[str]
) -> Json:
    """Write the `quantization_config`, but for its `quant_method`. Each layer comes under all the names that it has.

    `towers` are the modules of a multimodal model beside its language model.
    """
    by_arguments: dict[tuple[Scheme, bool], list[str]] = {}
    # transformers takes the first group for that of the experts.
    for name in sorted(schemes, key=is_expert, reverse=True):
        is_symmetric = is_expert(name) or not schemes[name].has_zero_points
        by_arguments.setdefault((schemes[name], is_symmetric), []).append(name)
    groups = {}
    for number, ((scheme, is_symmetric), names) in enumerate(by_arguments.items()):
        head_names = [name for name in names if name in heads]
        targets = names if len(by_arguments) > 1 else ["Linear", *head_names]
        # vLLM puts a multimodal model's head under its language model, and renames only targets that have a dot.
        targets += [rf"re:.*\.{re.escape(name)}$" for name in head_names if "." not in name and towers]
        groups[f"group_{number}"] = _group_for(scheme, targets, is_symmetric=is_symmetric)
    formats = {str(group["format"]) for group in groups.values()}
    patterns = [pattern for pattern in _patterns_for(floats, towers) if not _matches_any(pattern, schemes)]
    return {
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [*sorted(floats), *patterns],
    }


def _patterns_for(floats: Collection[str], towers: Collection[str]) -> Iterator[str]:
    """List patterns for the float parts whose layers vLLM names in its own way."""
    if any("expert" in name or "moe" in name for name in floats):
        yield _ALL_EXPERTS
    for name in sorted({tower.rpartition(".")[2] for tower in towers}):
        yield rf"re:(.*\.)?{re.escape(name)}(\.|$)"


def _matches_any(pattern: str, names: Collection[str]) -> bool:
    return any(map(re.compile(pattern.removeprefix("re:")).match, names))


def _group_for(scheme: Scheme, targets: list[str], *, is_symmetric: bool) -> Json:
    is_float = scheme.codes.dtype.is_floating_point
    return {
        "targets": targets,
        "format": "naive-quantized" if is_float else "pack-quantized",
        "weights": {
            "num_bits": scheme.codes.bits,
            "type": "float" if is_float else "int",
            "symmetric": is_symmetric,
            "strategy": "group" if scheme.group_size else "channel",
            "group_size": scheme.group_size,
            "dynamic": False,
        },
        "input_activations": None,
    }
