"""Builds models whose weights take no memory, and whose computed buffers are real."""

import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .torch_private import Arguments, Keywords, inference

_default_dtype_lock = threading.RLock()
_DRAWS = {
    *("rand", "randn", "randint", "randperm", "random", "uniform", "normal", "log_normal", "bernoulli", "binomial"),
    *("multinomial", "poisson", "cauchy", "exponential", "geometric", "_standard_gamma", "_sample_dirichlet"),
}
_DRAWS_LIKE = {f"{name}_like": name for name in ("rand", "randn", "randint")}


class _Undisturbing(TorchFunctionMode):
    """Lets a model be built without advancing the global random generator.

    Random functions draw from a copy of that generator. Saving and restoring the global one would undo the draws of
    other threads.

    With `is_weightless`, `torch.empty` also gives tensors on `meta`. That leaves out just the weights, because torch's
    layers allocate those with `torch.empty`, and compute their buffers with other functions.
    """

    def __init__(self, is_weightless: bool, real_calls: Container[int] = ()) -> None:
        super().__init__()
        self._is_weightless = is_weightless
        self._real_calls = real_calls
        self._generator = torch.Generator().set_state(torch.get_rng_state())
        self.allocated: list[Any] = []  # This has the result of each call of `torch.empty`.

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.empty and self._is_weightless:
            device = "cpu" if len(self.allocated) in self._real_calls else "meta"
            self.allocated.append(func(*args, **{**kwargs, "device": device}))
            return self.allocated[-1]
        if name in _DRAWS_LIKE:  # Older versions of torch take no generator here.
            like, *args = args if args else [(kwargs := dict(kwargs)).pop("input")]
            func, name = getattr(torch, _DRAWS_LIKE[name]), _DRAWS_LIKE[name]
            kwargs = {"size": like.shape, "dtype": like.dtype, "device": like.device, **kwargs}
            kwargs.pop("memory_format", None)
        # The functions of `torch.nn.init` are recognized by their `generator`, which they always pass on.
        is_random = name.rstrip("_") in _DRAWS or "generator" in kwargs
        filled = (args[0] if args else kwargs.get("tensor")) if is_random and name.endswith("_") else None
        if isinstance(filled, torch.Tensor) and filled.is_meta:  # There is nothing to draw, and torch is slow at it.
            return filled
        if is_random and kwargs.get("generator") is None and _is_on_cpu(args, kwargs):
            kwargs = {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)


def _is_on_cpu(args: Arguments, kwargs: Keywords) -> bool:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    return all(tensor.is_cpu for tensor in tensors) and torch.device(kwargs.get("device") or "cpu").type == "cpu"


@contextmanager
def weightless(dtype: torch.dtype | None, real_calls: Container[int] = ()) -> Iterator[list[torch.Tensor]]:
    """Yield the list that gets the results of `torch.empty`. The calls whose numbers are given get real memory."""
    mode = _Undisturbing(is_weightless=True, real_calls=real_calls)
    with inference(False), _default_dtype_lock, torch.device("cpu"), mode:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype or previous)
        try:
            yield mode.allocated
        finally:
            torch.set_default_dtype(previous)


@contextmanager
def own_random_numbers() -> Iterator[None]:
    with inference(False), _default_dtype_lock, torch.device("cpu"), _Undisturbing(is_weightless=False):
        yield
