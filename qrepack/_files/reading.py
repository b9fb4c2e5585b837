"""Reads the tensors of a load on several threads.

Note [Reading a checkpoint]
Touching a mapped page of a file that has shrunk kills the process, so a load reads instead, and each byte once. The
files are checked for changes after the last read.
- Most tensors of a model on the CPU go into a `Batch`, which reads, repacks and quantizes them in one native pass.
- Python takes the others one by one from a `ReadAhead`: those that are tied, cast, rearranged or uploaded. One that the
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
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .._runtime.native import buffer, cpu_launch, lib
from .._runtime.scratch import Pool, in_whole_pages
from .file_access import FileReader, changed, open_for_native, system_error, unreadable
from .file_contents import Contents, Extent, Header
from .weight_files import WeightFile

_SMALL_BYTES = 256 << 10  # Up to here, handing a read to another thread takes longer than the read.
_PIECE_BYTES = 8 << 20
_MAX_THREADS = 8
_BATCH_BYTES, _BATCH_FILES = 256 << 20, 32  # Ctrl-C and the progress bar get their turn between two batches.
_AHEAD_BYTES = (32 << 20, 256 << 20)
_AHEAD_SHARE = 64  # Of what is staged. A float checkpoint may be eight times as large as the model that it gives.


# This says what becomes of a stored tensor. It is read in a `Batch`, or the model keeps it as it is, or something else
# is made from it, or it stays on the disk.
Use = Literal["batch", "keep", "convert", "leave"]


class Request(NamedTuple):
    file: WeightFile
    key: str  # As the file spells it.
    use: Use

    @property
    def nbytes(self) -> int:
        return self.file.extents[self.key].nbytes


class ReadAhead:
    """Gives each requested tensor once. It is fastest in the order of the requests."""

    def __init__(self, requests: Mapping[str, Request]) -> None:
        self._requests = dict(requests)
        self._waiting = deque(name for name, request in requests.items() if request.nbytes > _SMALL_BYTES)
        self._started: dict[str, tuple[Tensor, list[Future[None]]]] = {}
        self._started_bytes = 0
        staged = [in_whole_pages(requests[name].nbytes) for name in self._waiting if requests[name].use == "convert"]
        ahead = min(max(sum(staged) // _AHEAD_SHARE, _AHEAD_BYTES[0]), _AHEAD_BYTES[1])
        self._staging = Pool(min(sum(staged), max(staged, default=0) + ahead))
        self._is_cached: dict[str, bool] = {}  # Each is asked about once, since asking brings a page in.
        # Two even on one core, so that the disk always has a request.
        self._pool = ThreadPoolExecutor(min(max(torch.get_num_threads(), 2), _MAX_THREADS), "qrepack-read")
        self._readers: dict[int, FileReader] = {}  # By thread.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        for reader in self._readers.values():
            reader.close()

    def __contains__(self, name: str) -> bool:
        return name in self._requests

    def take(self, name: str) -> Tensor:
        self._run_ahead()
        request = self._requests.pop(name)
        if request.nbytes <= _SMALL_BYTES:
            return request.file.read(request.key, self._reader())
        if name not in self._started:
            self._waiting.remove(name)
            if (tensor := self._place_for(request)) is None:  # The caller still holds the staging memory.
                tensor = request.file.allocate(request.key)
            if request.file.read_if_cached(request.key, tensor, self._reader()):
                return tensor
            self._start(name, request, tensor)
        tensor, pieces = self._started.pop(name)
        self._started_bytes -= request.nbytes
        for piece in pieces:
            piece.result()
        return tensor

    def _run_ahead(self) -> None:
        while self._waiting and self._started_bytes < _AHEAD_BYTES[1]:
            request = self._requests[name := self._waiting[0]]
            if name not in self._is_cached:
                self._is_cached[name] = request.file.seems_cached(request.key, self._reader())
            if self._is_cached[name] or (tensor := self._place_for(request)) is None:
                return
            self._start(self._waiting.popleft(), request, tensor)

    def _place_for(self, request: Request) -> Tensor | None:
        file, key, use = request
        header = file.headers[key]
        if use == "convert":
            flat = self._staging.lend(request.nbytes, header.dtype)
            return None if flat is None else file.shaped(key, flat)
        return file.allocate(key)

    def _start(self, name: str, request: Request, tensor: Tensor) -> None:
        cuts = [*range(0, request.nbytes, _PIECE_BYTES), request.nbytes]
        self._started[name] = tensor, [self._pool.submit(self._read, request, tensor, *cut) for cut in pairwise(cuts)]
        self._started_bytes += request.nbytes

    def _read(self, request: Request, tensor: Tensor, start: int, end: int) -> None:
        request.file.read_piece(request.key, tensor, start, end, self._reader())

    def _reader(self) -> FileReader:
        if (thread := threading.get_ident()) not in self._readers:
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
        self._checks: list[Callable[[], None]] = []
        self._nbytes = 0

    def place_of(self, file: WeightFile, key: str) -> "lib.FilePlace":
        """Say where a tensor lies, for one of this batch's reads."""
        if file.path not in self._files:
            self._files[file.path] = open_for_native(file.path)
        extent = file.extents[key]
        self._nbytes += extent.nbytes
        return self._files[file.path][1], extent.offset

    def add_tensor(self, place: "lib.FilePlace", tensor: Tensor) -> None:
        self._tensors.append((place, buffer(tensor)))

    def add_weight(self, read: "lib.WeightRead", if_not_finite: Callable[[], None]) -> None:
        self._weights.append(read)
        self._checks.append(if_not_finite)

    def flush_if_full(self) -> None:
        if self._nbytes >= _BATCH_BYTES or len(self._files) >= _BATCH_FILES:
            self.flush()

    def flush(self) -> None:
        outcome = lib.read_batch(self._tensors, self._weights, cpu_launch())
        if outcome.error:
            path = next(path for path, (_, handle) in self._files.items() if handle == outcome.failed_file)
            raise changed(path) if outcome.error < 0 else unreadable(path, system_error(outcome.error))
        for index in sorted(outcome.not_finite):
            self._checks[index]()
        self._on_progress(self._nbytes)
        self.discard()

    def discard(self) -> None:
        for file, _ in self._files.values():
            file.close()
        self._files, self._tensors, self._weights, self._checks, self._nbytes = {}, [], [], [], 0


def read_at(file: WeightFile, offset: int, header: Header) -> Tensor:
    """Read any run of a file's bytes as a tensor."""
    window = file.holding(Contents({"": header}, {"": Extent(offset, header.nbytes)}))
    tensor = window.allocate("")
    if header.nbytes < _PIECE_BYTES // 4:
        with FileReader() as reader:
            window.read_piece("", tensor, 0, header.nbytes, reader)
    else:
        batch = Batch(lambda _: None)
        try:
            batch.add_tensor(batch.place_of(window, ""), tensor)
            batch.flush()
        finally:
            batch.discard()
    file.check_unchanged()
    return tensor
