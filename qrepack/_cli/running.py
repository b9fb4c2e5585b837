"""Loads what the command line names in order to run it, and makes its samples."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import qrepack

from .. import _libraries
from .._adapters.additions import additions_in
from .._destination.companions import is_tokenizer_file
from .._errors import CheckpointError, QRepackError, abridged
from .._files.file_names import PIPELINE_INDEX
from .._files.sources import Source
from .._formats.checkpoint import Checkpoint
from .._libraries.configs import class_named_by
from .._load.adapters import base_and_adapter
from .._load.load import build_and_load
from .._load.options import LoadOptions, checked_dtype
from .._load.saved_adapters import for_adapters_base
from .._quality.samples import Sample
from .._quality.texts import read_text, samples_of_text
from .._runtime.devices import DeviceLike


def load_to_run(
    source: Source,
    *,
    variant: str | None,
    dtype: str | None,
    device: DeviceLike,
    merge: Mapping[str, float] | None = None,
) -> Any:
    """Load a model or a pipeline as it is stored, float or quantized. Its files are mapped where they can be."""
    from_pretrained = qrepack.from_pretrained  # The first use of a public name also prepares the libraries.
    if PIPELINE_INDEX in source.names():
        pipeline_class = class_named_by({"_class_name": "DiffusionPipeline"})
        place: dict[str, Any] = {"subfolder": source.subfolder, "revision": source.hub.revision, "variant": variant}
        pipeline = from_pretrained(
            pipeline_class, source.name, dtype=dtype, device=device, mmap=True, merge=merge, **place
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline
    source, adapter = base_and_adapter(source)
    options = LoadOptions(dtype=checked_dtype(dtype), device=device, mmap=True, merge=additions_in(merge, source.hub))
    checkpoint = options.open(source.locate(variant))
    if not checkpoint.has_config:
        raise CheckpointError(
            f"{checkpoint.location.path} has no config.json, so its model cannot be built. Put that file beside it, or "
            "build the model in Python and call qrepack.compare."
        )
    options = replace(for_adapters_base(options, checkpoint, adapter), keeps_floats=True)
    model_class = class_named_by(checkpoint.read_config())
    return build_and_load(model_class, source, checkpoint, options, {}, adapter)[0]


def samples_for(model: Any, sources: list[Source], options: Namespace) -> list[Sample]:
    """Make the samples that `--text` or `--samples` names. The first of the sources that has a tokenizer gives it."""
    samples_option = "--samples" if options.command == "compare" else "--calibrate"
    if options.samples:
        return [_arguments_in(file, model) for file in options.samples]
    if _libraries.diffusers.models_in(model) is not None:
        return _calls_of_pipeline(model, options)
    if getattr(model, "main_input_name", None) != "input_ids":
        raise QRepackError(
            f"A {type(model).__name__} takes no text. Pass {samples_option}, with a safetensors file that holds the "
            "arguments of one call by their names, or name its whole pipeline."
        )
    if options.text is None:
        raise QRepackError("Pass --text, with a file of some pages of the kind that the model will see.")
    tokenizer = _tokenizer_in(sources, samples_option)
    return [*samples_of_text(options.text, tokenizer, model.config, tokens=options.tokens, context=options.context)]


def _arguments_in(file: Path, model: Any) -> Sample:
    arguments = dict(Checkpoint(Source(file).locate()))
    signature = inspect.signature(getattr(model, "forward", model))
    try:
        signature.bind(**arguments)
        if not signature.parameters.keys() & arguments.keys():
            raise TypeError("none of its names is known")
    except TypeError as error:
        raise QRepackError(
            f"{file} does not hold the arguments of a {type(model).__name__}: {error}. Name its tensors after "
            f"{abridged(signature.parameters)}."
        ) from None
    return arguments


def _calls_of_pipeline(pipeline: Any, options: Namespace) -> list[Sample]:
    text = options.text
    parameters = inspect.signature(pipeline).parameters
    if "prompt" not in parameters and options.command != "compare":
        raise QRepackError(
            f"A {type(pipeline).__name__} takes no prompt, so --calibrate cannot run it. Call qrepack.calibrate on its "
            "denoiser in Python, and pass the saved recipe as --weights COMPONENT=FILE."
        )
    if ("prompt" in parameters) != (text is not None):
        remedy = "Pass --text, with one on each line." if text is None else "Leave out --text."
        raise QRepackError(f"A {type(pipeline).__name__} takes {'a' if text is None else 'no'} prompt. {remedy}")
    settings: dict[str, Any] = {"num_inference_steps": options.steps, "output_type": "np"}
    settings = {name: value for name, value in settings.items() if name in parameters}
    lines = [] if text is None else read_text(text).splitlines()
    calls: list[dict[str, Any]] = [{"prompt": line.strip()} for line in lines if line.strip()] or [{}]
    return [partial(_generate, seed=seed, **call, **settings) for seed, call in enumerate(calls)]


def _generate(pipeline: Callable[..., object], seed: int, **arguments: object) -> object:
    torch.manual_seed(seed)
    return pipeline(**arguments)


def _tokenizer_in(sources: list[Source], samples_option: str) -> Any:
    from transformers import AutoTokenizer

    for source in sources:
        folder = source if source.names() else Source(source.fetch().parent)  # A weights file may have been named.
        if any(map(is_tokenizer_file, folder.names())):
            name = str(folder.fetch()) if folder.is_local else folder.name
            place = {} if folder.is_local else {"subfolder": folder.subfolder, "revision": folder.hub.revision}
            try:
                return AutoTokenizer.from_pretrained(name, **place)
            except (ImportError, OSError, ValueError) as error:
                raise QRepackError(f"Cannot load the tokenizer of {source}: {error}") from error
    raise QRepackError(
        f"There is no tokenizer in {' or in '.join(map(str, sources))}. Save it there, or pass {samples_option} with a "
        "safetensors file."
    )
