"""`qrepack quantize --calibrate`: it calibrates, converts with the recipe, and compares the result with its source."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from .. import _libraries
from .._errors import QRepackError, warn
from .._files.sources import Source
from .._model.components import settings_by_component, usual_weights
from .._model.recipe import Recipe
from .._quality.calibrate import calibrate
from .._quality.compare import compare
from .._quality.holding_back import divided
from .._quality.samples import Sample
from .._runtime.devices import resolve_device
from .running import load_to_run, samples_for

_CHOICES = ("weights", "group_size", "include", "exclude")
Convert = Callable[[Mapping[str, Any]], None]  # It takes the arguments of `qrepack.convert`.


def quantize_calibrated(source: Source, options: Namespace, arguments: Mapping[str, Any], convert: Convert) -> None:
    device = resolve_device(options.device)
    reference = load_to_run(
        source, variant=options.variant, dtype=options.dtype, device=device, merge=arguments["merge"]
    )
    is_text = not options.calibrate.name.endswith(".safetensors")
    files = {"text": options.calibrate, "samples": None} if is_text else {"text": None, "samples": [options.calibrate]}
    samples = samples_for(reference, [source], Namespace(**vars(options) | files))
    models = _libraries.diffusers.models_in(reference)
    try:
        if models is None:
            recipe = _recipe_for(reference, samples, options, arguments)
            settings = dict.fromkeys(_CHOICES) | {"weights": recipe}
        else:
            recipe, settings = _calibrated_pipeline(reference, models, samples, options, arguments)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:  # Any model's code may run here.
        if isinstance(error, QRepackError):
            raise
        raise QRepackError(f"The model cannot run these samples ({type(error).__name__}: {error}).") from error
    print(recipe)
    if options.save_recipe:
        recipe.save(options.save_recipe)
    try:
        convert({**arguments, **settings})
    except (QRepackError, OSError):
        if not options.save_recipe:
            path = Path(tempfile.mkdtemp(prefix="qrepack-"), "recipe.safetensors")
            recipe.save(path)
            warn(f"The calibration is kept. To try again, pass --weights {path}, without --calibrate.")
        raise
    model = load_to_run(Source(options.destination), variant=None, dtype=None, device=device)
    print("On the samples that were held back:", compare(reference, model, divided(samples)[1]), sep="\n")


def _recipe_for(model: nn.Module, samples: list[Sample], options: Namespace, own: Mapping[str, Any]) -> Recipe:
    choices = {name: own[name] for name in _CHOICES}
    return calibrate(model, samples, max_size=options.max_size, to=options.to, **choices)


def _calibrated_pipeline(
    pipeline: Any,
    models: Mapping[str, nn.Module],
    samples: list[Sample],
    options: Namespace,
    arguments: Mapping[str, Any],
) -> tuple[Recipe, dict[str, Any]]:
    """Calibrate the denoiser. Return its recipe, and the settings of all components."""
    if options.to != "quanto":
        raise QRepackError(f"The readers of {options.to} take one model, not a pipeline. Name one with --subfolder.")
    weights = usual_weights(arguments["weights"], models, models.__getitem__)
    own = settings_by_component({**arguments, "weights": weights}, models, models, models.__getitem__)
    name = next((name for name in _libraries.diffusers.DENOISERS if own.get(name, {}).get("weights")), None)
    if name is None:
        raise QRepackError(
            "--calibrate is for a pipeline's denoiser, and --weights leaves that float. Give it a qtype."
        )
    recipe = _recipe_for(models[name], [partial(_run, pipeline, sample) for sample in samples], options, own[name])
    own[name] = dict.fromkeys(_CHOICES) | {"weights": recipe}
    by_choice = {
        choice: {part: own[part][choice] for part in own if own[part][choice] is not None} for choice in _CHOICES
    }
    return recipe, {choice: values or None for choice, values in by_choice.items()}


def _run(pipeline: Any, sample: Any, _: nn.Module) -> object:
    return pipeline(**sample) if isinstance(sample, Mapping) else sample(pipeline)
