"""Builds models whose weights take no memory, and whose computed buffers are real."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_default_dtype_lock = threading.RLock()


class _WeightsOnMeta(TorchFunctionMode):
    """torch's layers start their weights with `torch.empty`, while buffers are computed from other factories."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **{**(kwargs or {}), "device": "meta"} if func is torch.empty else kwargs or {})


@contextmanager
def weightless(dtype: torch.dtype | None) -> Iterator[None]:
    with _default_dtype_lock, torch.random.fork_rng(devices=[]), torch.device("cpu"), _WeightsOnMeta():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype or previous)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)
