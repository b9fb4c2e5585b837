"""What a load says when the checkpoint and the model do not match."""

from collections.abc import Mapping

from torch import nn

from .. import _libraries
from .._errors import CheckpointError, abridged, warn
from .._formats.comfy_extras import ZERO_TIMESTEP
from .._libraries.wrappers import unwrapped
from .._model.inventory import Slot
from .._model.qmodules import is_qmodule
from .._tensor.cell import is_offloaded


def _complain(strict: bool, message: str) -> None:
    if strict:
        raise CheckpointError(
            f"{message} Use the model configuration and the quantization map that the checkpoint was saved with, or "
            "pass strict=False to load the rest."
        )
    warn(message)


def complain_of_unmatched(unmatched: Mapping[str, str], *, strict: bool) -> None:
    if unmatched:
        entries = abridged(f"{found} at {name!r}" for name, found in unmatched.items())
        _complain(strict, f"Expected a quantizable module for each entry of the quantization map, found {entries}.")


def complain_of_missing(missing_keys: list[str], slots: list[Slot], spare: list[str], *, strict: bool) -> None:
    if not missing_keys:
        return
    message = f"Expected these keys in the checkpoint, found them missing: {abridged(missing_keys)}."
    if any("lora_" in key or ".modules_to_save." in key for key in missing_keys):
        message += " Adapters that start from the base's weights must be added after the base is loaded."
    if strict:
        message += f" It has these, which nothing uses: {abridged(spare)}." if spare else ""
    elif on_meta := [slot.key for slot in slots if slot.tensor.is_meta]:
        message += f" These had no values, and are filled with NaN (integers with 0): {abridged(on_meta)}."
    else:
        message += " The model keeps the values that it had for them, or gets those that its library starts with."
    _complain(strict, message)


def refuse_contradicted_marker(unexpected_keys: list[str]) -> None:
    if any(key.endswith(ZERO_TIMESTEP) for key in unexpected_keys):
        message = f"The checkpoint has {ZERO_TIMESTEP}, so its model needs zero_cond_t=True, which the config lacks."
        _complain(strict=True, message=message)


def refuse_lost_biases(modules: Mapping[str, nn.Module], unexpected_keys: list[str]) -> None:
    """Refuse to run a quantized layer without the bias that it was saved with.

    A library's model is left to its config, since the library's own loader skips such a bias too.
    """
    model = unwrapped(modules[""])
    if _libraries.transformers.is_model(model) or _libraries.diffusers.is_model(model):
        return
    for key in unexpected_keys:
        path, _, name = key.rpartition(".")
        if name == "bias" and path in modules and is_qmodule(modules[path]):
            _complain(strict=True, message=f"The checkpoint has {key}, and the model's layer has no bias.")


def refuse_offloaded(modules: Mapping[str, nn.Module], filled: list[Slot]) -> None:
    """Refuse an offloaded model, whose next upload would bring the old values back."""
    names = [name for name, module in modules.items() if _libraries.accelerate.offloaded_tensors(module)]
    names += [slot.key for slot in filled if is_offloaded(slot.tensor)]
    if names:
        raise CheckpointError(f"The model is offloaded ({abridged(names)}). Load it before offloading it.")
