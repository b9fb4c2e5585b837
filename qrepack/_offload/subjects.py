"""Finds the models in what `offload` was given, with their parts in a pipeline, and checks that they can be taken."""

from typing import NamedTuple

from torch import nn

from .. import _libraries
from .._errors import QRepackError
from .._libraries.diffusers import DENOISER_HELPERS, DENOISERS
from .._libraries.wrappers import models_inside
from .._model.inventory import slots_of
from .._tensor.cell import is_offloaded
from .hooks import has_hooks
from .planning import USUAL_STEPS

_EXPECTATION = "offload takes a module, a diffusers pipeline or a list of those"


class Subjects(NamedTuple):
    """The models, each once. The other fields follow their positions."""

    models: list[nn.Module]
    names: list[str]  # Each is a position in the list, a component's name, or both. A lone module has none.
    runs: list[int]  # These estimate each model's steps for one result.
    helpers: dict[int, list[int]]  # Each ControlNet has the denoisers of its pipelines.


def subjects_of(given: object) -> Subjects:
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise QRepackError(f"{_EXPECTATION}, and the list is empty.")
    pipelines = [models_inside(item, _EXPECTATION) for item in items]
    names: dict[nn.Module, str] = {}
    for position, pipeline in enumerate(pipelines):
        for name, model in pipeline.items():
            names.setdefault(model, f"{position}.{name}".rstrip(".") if len(items) > 1 else name)
    inner = {module for model in names for module in model.modules() if module is not model}
    models = [model for model in names if model not in inner]  # A part of another model runs as that one.
    for model in models:
        _check(model)
    runs, helpers = [1] * len(models), dict[int, list[int]]()
    for pipeline in pipelines:
        positions = {name: models.index(model) for name, model in pipeline.items() if model not in inner}
        denoisers = [positions[name] for name in DENOISERS if name in positions]
        served_by = [positions[name] for name in DENOISER_HELPERS if name in positions]
        for helper in served_by:
            helpers.setdefault(helper, []).extend(denoisers)
        for position in denoisers + served_by:
            runs[position] = USUAL_STEPS
    return Subjects(models, [names[model] for model in models], runs, helpers)


def _check(model: nn.Module) -> None:
    _libraries.fsdp.refuse_sharded(model, "Offload")
    for path, module in model.named_modules():
        if _libraries.accelerate.has_hook(module) or _libraries.diffusers.has_group_offloading(module):
            raise QRepackError(
                f"{path or 'The model'} is moved by another library's hooks. Remove them first, with "
                "`pipe.remove_all_hooks()` or accelerate's `remove_hook_from_submodules`, or load the model again."
            )
        slots = list(slots_of(module, path))
        if has_hooks(module) or any(is_offloaded(slot.tensor) for slot in slots):
            raise QRepackError(
                f"{type(model).__name__}{f'.{path}' if path else ''} is offloaded already. Call `remove()` on the "
                "first handle. To offload pipelines or models that share it, pass them together, as in "
                "`qrepack.offload([pipe, other_pipe], device)`."
            )
        for slot in slots:
            if slot.tensor.is_meta:
                raise QRepackError(f"{slot.key} is on the meta device, and has no values. Load the model first.")
