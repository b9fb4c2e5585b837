"""The steps of `from_pretrained` for a source that comes with adapters. See Note [Saved adapters]."""

from dataclasses import replace

from torch import nn

from .._adapters.base_record import recorded_base
from .._adapters.outline import outline_in
from .._adapters.restoring import add_from_folder, add_from_outline
from .._errors import CheckpointError
from .._files.file_names import ADAPTER_CONFIG
from .._files.json_files import read_json
from .._formats.checkpoint import Checkpoint
from .._formats.detection import is_quantized
from .._formats.quanto import QuantoFormat
from .._formats.quanto_maps import parse_map
from .adapters import Adapter
from .options import LoadOptions


def holds_adapters(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint has adapters that only qrepack can add."""
    return "configs" in outline_in(checkpoint)


def for_adapters_base(options: LoadOptions, checkpoint: Checkpoint, adapter: Adapter | None) -> LoadOptions:
    """Have a base quantized as it was when the adapter was trained, unless the caller has chosen."""
    if options.takes_floats or not (adapter or holds_adapters(checkpoint)) or QuantoFormat.claims(checkpoint):
        return options
    if adapter is None:  # The model was saved as floats, and stays so.
        checkpoint.given_map = {}
        return replace(options, quantization_map={})
    if (base := recorded_base(adapter.folder)) is None:
        return options
    if is_quantized(checkpoint) and adapter.folder == checkpoint.location.folder.path:
        return options  # A conversion has made these codes for the adapter, which it copied.
    if base.is_calibrated:
        raise CheckpointError(
            f"The adapter {adapter.folder} was trained on a base that a recipe quantized, and plain rounding would "
            "give it another. Pass that recipe as `weights` to qrepack.from_pretrained."
        )
    options = replace(options, dtype=options.dtype or base.dtype)
    if is_quantized(checkpoint):
        return replace(options, layers_in_training=parse_map(base.quantization_map))
    checkpoint.given_map = base.quantization_map
    return replace(options, quantization_map=base.quantization_map)


def modules_saved_by(adapter: Adapter | None) -> tuple[str, ...]:
    """List the modules that an adapter has trained whole, such as a new head. Its base need not have them."""
    names = None if adapter is None else read_json(adapter.folder / ADAPTER_CONFIG).get("modules_to_save")
    return tuple(map(str, names)) if isinstance(names, list) else ()


def add_adapters(model: nn.Module, checkpoint: Checkpoint, adapter: Adapter | None, *, strict: bool) -> None:
    if adapter is None and holds_adapters(checkpoint):
        with checkpoint.location.blaming_changes():
            add_from_outline(model, outline_in(checkpoint), checkpoint)
    elif adapter is not None and not adapter.is_added_by_caller:
        add_from_folder(model, adapter.folder, adapter.name or "default", checkpoint, strict=strict)
