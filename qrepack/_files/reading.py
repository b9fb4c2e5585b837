"""Reads the tensors of a load on several threads.

Note [Reading a checkpoint]
Touching a mapped page of a file that has shrunk kills the process, so a load reads instead, and each byte once. The
files are checked for changes after the last read.
- Most tensors of a model on the CPU go into a `Batch`, which reads, repacks and quantizes them in one native pass.
- Python takes the others one by one from a `ReadAhead`: those that are cast, say, or uploaded. One that the
  model keeps goes straight into its final memory, and any other into staging memory, which is reused.
A `ReadAhead` reads what the system has cached when it is taken, on the threads of the kernels. What must come from the
disk is read ahead by a pool, as far as the staging memory allows.
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from io import FileIO
from itertools import pairwise
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from typing_extensions import Self

from .._runtime.native import buffer, cpu_launch, lib
from .._runtime.scratch import Pool, in_whole_pages
from .checksums import Check, refuse_damaged
from .file_access import FileReader, changed, open_for_native, system_error, unreadable
from .places import Place

_SMALL_BYTES = 256 << 10  # Up to here, handing a read to another thread takes longer than the read.
_PIECE_BYTES = 8 << 20
_MAX_THREADS = 8
_BATCH_BYTES, _BATCH_FILES = 256 << 20, 32  # Ctrl-C and the progress bar get their turn between two batches.
_AHEAD_BYTES = (32 << 20, 256 << 20)
_AHEAD_SHARE = 64  # Of what is staged. A float checkpoint may be eight times as large as the model that it gives.


# This says what becomes of a stored tensor. It is read in a `Batch`, or the model keeps it as it is, or something else
# is made from it, or it stays on the disk.
Use = Literal["batch", "keep", "convert", "leave"]


class ReadAhead:
    """Gives each announced tensor once. It is fastest in the order in which they were announced."""

    def __init__(self, uses: Mapping[Place, Use]) -> None:
        self._uses = dict(uses)
        self._waiting = deque(place for place in uses if place.extent.nbytes > _SMALL_BYTES)
        self._started: dict[Place, tuple[Tensor, list[Future[None]]]] = {}
        self._started_bytes = 0
        staged = [in_whole_pages(place.extent.nbytes) for place in self._waiting if uses[place] == "convert"]
        ahead = min(max(sum(staged) // _AHEAD_SHARE, _AHEAD_BYTES[0]), _AHEAD_BYTES[1])
        self._staging = Pool(min(sum(staged), max(staged, default=0) + ahead))
        self._is_cached: dict[Place, bool] = {}  # Each is asked about once, since asking brings a page in.
        # Two even on one core, so that the disk always has a request.
        self._pool = ThreadPoolExecutor(min(max(torch.get_num_threads(), 2), _MAX_THREADS), "qrepack-read")
        self._readers: dict[int, FileReader] = {}  # By thread.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        for reader in self._readers.values():
            reader.close()

    def use_of(self, place: Place) -> Use | None:
        return self._uses.get(place)

    def take(self, place: Place) -> Tensor:
        self._run_ahead()
        tensor = self._take(place)
        del self._uses[place]
        place.check(tensor)
        return tensor

    def _take(self, place: Place) -> Tensor:
        if place.extent.nbytes <= _SMALL_BYTES:
            return place.read_with(self._reader())
        if place not in self._started:
            self._waiting.remove(place)
            tensor = self._memory_for(place)
            if tensor is None:  # The caller still holds the staging memory.
                tensor = place.allocate()
            if place.read_if_cached(tensor, self._reader()):
                return tensor
            self._start(place, tensor)
        tensor, pieces = self._started.pop(place)
        self._started_bytes -= place.extent.nbytes
        for piece in pieces:
            piece.result()
        return tensor

    def _run_ahead(self) -> None:
        while self._waiting and self._started_bytes < _AHEAD_BYTES[1]:
            place = self._waiting[0]
            if place not in self._is_cached:
                self._is_cached[place] = place.seems_cached(self._reader())
            if self._is_cached[place]:
                return
            tensor = self._memory_for(place)
            if tensor is None:
                return
            self._start(self._waiting.popleft(), tensor)

    def _memory_for(self, place: Place) -> Tensor | None:
        if self._uses[place] != "convert":
            return place.allocate()
        flat = self._staging.lend(place.extent.nbytes, place.header.dtype)
        return None if flat is None else place.shaped(flat)

    def _start(self, place: Place, tensor: Tensor) -> None:
        nbytes = place.extent.nbytes
        cuts = [*range(0, nbytes, _PIECE_BYTES), nbytes]
        self._started[place] = tensor, [self._pool.submit(self._read, place, tensor, *cut) for cut in pairwise(cuts)]
        self._started_bytes += nbytes

    def _read(self, place: Place, tensor: Tensor, start: int, end: int) -> None:
        place.read_piece(tensor, start, end, self._reader())

    def _reader(self) -> FileReader:
        thread = threading.get_ident()
        if thread not in self._readers:
            self._readers[thread] = FileReader()
        return self._readers[thread]


class Batch:
    """Reads that the native side does together, on all threads. See Note [Loading in one pass] in csrc/cpu/loading.h.

    The memory that it is given has no values before `flush`, and must stay alive until then.
    """

    def __init__(self, on_progress: Callable[[int], object]) -> None:
        self._on_progress = on_progress
        self._files: dict[Path, tuple[FileIO, int]] = {}
        self._tensors: list[lib.TensorRead] = []
        self._weights: list[lib.WeightRead] = []
        self._if_not_finite: list[Callable[[], None]] = []
        self._checks: list[Check] = []
        self._watchers: dict[int, Callable[[memoryview], object]] = {}  # By the tensor's index.
        self._nbytes = 0

    def add_tensor(self, place: Place, tensor: Tensor) -> None:
        if place.key in place.file.unchecked:
            check = place.check_for(tensor).with_digest()
            self._checks.append(check)
            if check.digest is not None:
                self._watchers[len(self._tensors)] = check.digest.update
        self._tensors.append((self._located(place), buffer(tensor)))

    def add_weight(self, read: "lib.WeightRead", if_not_finite: Callable[[], None]) -> None:
        """Add a weight that is repacked or quantized. The places in `read` come from `source`."""
        self._weights.append(read)
        self._if_not_finite.append(if_not_finite)

    def source(self, place: Place) -> "lib.FilePlace":
        """Tell the native side where a part of a weight lies, whose bytes no memory gets unchanged."""
        if place.key in place.file.unchecked:
            self._checks.append(place.check_for(None))
        return self._located(place)

    def _located(self, place: Place) -> "lib.FilePlace":
        file = place.file
        if file.path not in self._files:
            self._files[file.path] = open_for_native(file.path)
        self._nbytes += place.extent.nbytes
        return self._files[file.path][1], place.extent.offset

    def flush_if_full(self) -> None:
        if self._nbytes >= _BATCH_BYTES or len(self._files) >= _BATCH_FILES:
            self.flush()

    def flush(self) -> None:
        outcome = lib.read_batch(self._tensors, self._weights, cpu_launch(), self._watchers)
        if outcome.error:
            path = next(path for path, (_, handle) in self._files.items() if handle == outcome.failed_file)
            raise changed(path) if outcome.error < 0 else unreadable(path, system_error(outcome.error))
        refuse_damaged(self._checks)
        for index in sorted(outcome.not_finite):
            self._if_not_finite[index]()
        self._on_progress(self._nbytes)
        self.discard()

    def discard(self) -> None:
        for file, _ in self._files.values():
            file.close()
        self._files = {}
        self._tensors = []
        self._weights = []
        self._if_not_finite = []
        self._checks = []
        self._watchers = {}
        self._nbytes = 0
