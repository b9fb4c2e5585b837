"""Runs a model on the user's samples, one at a time."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._errors import QRepackError
from .._libraries.wrappers import models_inside
from .._runtime.devices import CPU
from .outputs import Output, is_encoder_decoder, judged_output

# A sample is a model's first argument, its keyword arguments, or a function that takes the model and runs it.
Sample = Tensor | Mapping[str, Any] | Callable[[Any], Any]
Samples = Iterable[Sample] | Callable[[Any], Any]

_KINDS = (
    "Pass a list of inputs, each a tensor or a dict of keyword arguments, or a function that takes the model, runs it "
    "and returns a tensor."
)
_TOKENIZE = "Tokenize text first, as in `[tokenizer(text, return_tensors='pt') for text in texts]`."


def listed(samples: Samples) -> list[Sample]:
    """Check the samples, and return them as a list. A function, a tensor or a dict alone is one sample."""
    if isinstance(samples, str | Tensor | Mapping) or not isinstance(samples, Iterable):
        found: list[Any] = [samples]
    else:
        found = list(samples)
    if not found:
        raise QRepackError(f"There are no samples. {_KINDS}")
    for number, sample in enumerate(found):
        if isinstance(sample, str):
            raise QRepackError(f"Sample {number} is text. {_TOKENIZE}")
        if not isinstance(sample, Tensor | Mapping) and not callable(sample):
            raise QRepackError(f"Sample {number} is a {type(sample).__name__}. {_KINDS}")
        if _is_empty(sample):
            raise QRepackError(f"Sample {number} is empty. Leave it out.")
    return found


def run(model: Any, sample: Sample) -> Output:
    """Run a model on one sample, in eval mode and from a fixed seed, so that two models see the same noise.

    The model's modes and the caller's random state are left as they were. The caller decides about gradients.
    """
    with _evaluating(model), _seeded():
        if not isinstance(sample, Tensor | Mapping):
            return judged_output(model, {}, sample(model))
        inputs = _placed(sample, model)
        if isinstance(inputs, Tensor) and not _takes_tokens(model):
            return judged_output(model, {}, model(inputs))
        arguments = _completed(inputs, model)
        return judged_output(model, arguments, model(**arguments))


def _is_empty(sample: Sample) -> bool:
    if isinstance(sample, Mapping):
        tokens = sample.get("input_ids")
        return not sample or (isinstance(tokens, Tensor) and tokens.numel() == 0)
    return isinstance(sample, Tensor) and sample.numel() == 0


def models_in(model: Any) -> dict[str, nn.Module]:
    """Name a pipeline's models. A model alone has the empty name."""
    return models_inside(model, "Samples run on a module or a pipeline")


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    training = [module for root in models_in(model).values() for module in root.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _seeded() -> Iterator[None]:
    # Reading a GPU's random state would start CUDA in a program that does not use it.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else range(0)
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(0)
        yield


def _takes_tokens(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def _placed(sample: Tensor | Mapping[str, Any], model: Any) -> Tensor | dict[str, Any]:
    """Move a sample to the model's device, and give its floats the model's dtype."""
    parameters = [parameter for root in models_in(model).values() for parameter in root.parameters()]
    device = next((parameter.device for parameter in parameters if not parameter.is_meta), CPU)
    dtype = next((parameter.dtype for parameter in parameters if parameter.is_floating_point()), None)

    def place(tensor: Tensor) -> Tensor:
        # A vector may hold timesteps, which 16 bits would round.
        is_cast = tensor.is_floating_point() and tensor.ndim > 1
        return tensor.to(device=device, dtype=dtype if is_cast else None)

    inputs = sample if isinstance(sample, Tensor) else dict(sample)
    placed: Tensor | dict[str, Any] = tree_map_only(Tensor, place, inputs)
    return placed


def _completed(inputs: Tensor | dict[str, Any], model: Any) -> dict[str, Any]:
    """Add what a model of transformers needs beside its tokens."""
    arguments: dict[str, Any] = {"input_ids": inputs} if isinstance(inputs, Tensor) else dict(inputs)
    tokens = arguments.get("input_ids")
    if not _takes_tokens(model) or tokens is None:
        return arguments
    if not isinstance(tokens, Tensor):
        raise QRepackError(f"A sample's input_ids is a {type(tokens).__name__}, not a tensor. {_TOKENIZE}")
    if tokens.ndim == 1:
        arguments = tree_map_only(Tensor, lambda tensor: tensor[None], arguments)
    parameters = inspect.signature(model.forward).parameters
    if "use_cache" in parameters:
        arguments.setdefault("use_cache", False)
    has_decoder_input = arguments.keys() & {"labels", "decoder_input_ids", "decoder_inputs_embeds"}
    if is_encoder_decoder(model) and "decoder_input_ids" in parameters and not has_decoder_input:
        # A decoder needs some text too, and the encoder's is the only one at hand.
        arguments["decoder_input_ids"] = arguments["input_ids"]
        arguments.setdefault("decoder_attention_mask", arguments.get("attention_mask"))
    return arguments
