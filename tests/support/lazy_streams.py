"""A stand-in for `torch.cuda`'s streams, on which work runs as late as its events allow. A missing wait shows."""

from collections import deque
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.finished + len(stream.queue)

    def synchronize(self):
        while self.stream.finished < self.position:
            self.stream.queue.popleft()()
            self.stream.finished += 1


class LazyStream(torch.Stream):
    def __new__(cls):
        return super().__new__(cls, device="cpu")

    def __init__(self):
        self.queue, self.finished = deque(), 0

    __eq__, __hash__ = object.__eq__, object.__hash__

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        self.queue.append(Event(other).synchronize)

    def wait_event(self, event):
        self.queue.append(event.synchronize)

    def synchronize(self):
        Event(self).synchronize()


class LazyStreams(TorchDispatchMode):
    """While active, non-blocking copies join the current stream's queue."""

    def __init__(self):
        super().__init__()
        self.default = self.current = LazyStream()
        self.recorded = set()  # The addresses that `record_stream` was called on.

    def Stream(self, device=None):
        return LazyStream()

    def default_stream(self):
        return self.default

    def current_stream(self, device=None):
        return self.current

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def copy_later(self, source):
        return torch.full_like(source, 111).copy_(source, non_blocking=True)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.record_stream.default:
            return self.recorded.add(args[0].data_ptr())
        if op is torch.ops.aten.copy_.default and args[2:] == (True,):
            self.current.queue.append(lambda: args[0].copy_(args[1]))
            return args[0]
        return op(*args, **kwargs or {})
