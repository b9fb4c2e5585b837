"""Reads the tensors of a load on several threads.

Note [Reading a checkpoint]
Touching a mapped page of a file that has shrunk kills the process, so a load reads instead, and each byte once:
- A tensor that the model keeps as it is goes straight into its final memory.
- One that is repacked, cast, quantized or uploaded goes into staging memory, which is reused: new pages cost more than
  the read.
What the system has cached is read when it is taken, by the threads of the kernels, which other threads would only
hinder. What must come from the disk is read ahead by a pool, as far as the staging memory allows. The files are checked
for changes after the last read.
"""

import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .._runtime.memory import Arena
from .._runtime.scratch import Pool, in_whole_pages
from .file_access import FileReader
from .weight_files import WeightFile

_SMALL_BYTES = 256 << 10  # Up to here, handing a read to another thread takes longer than the read.
_PIECE_BYTES = 8 << 20
_MAX_THREADS = 8
_AHEAD_BYTES = (32 << 20, 256 << 20)
_AHEAD_SHARE = 64  # Of what is staged. A float checkpoint may be eight times as large as the model that it gives.


# This says what becomes of a stored tensor. The model keeps it as a parameter or as a part of a quantized weight, or
# something else is made from it, or it stays on the disk.
Use = Literal["keep", "keep part", "convert", "leave"]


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
        self._arena = Arena()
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
        is_plain_part = use == "keep part" and file.extents[key].stride is None
        return self._arena.empty(header.shape, header.dtype) if is_plain_part else file.allocate(key)

    def _start(self, name: str, request: Request, tensor: Tensor) -> None:
        # The pieces end at round addresses, so that none splits a huge page.
        first = _PIECE_BYTES - tensor.data_ptr() % _PIECE_BYTES
        cuts = [0, *range(first, request.nbytes, _PIECE_BYTES), request.nbytes]
        self._started[name] = tensor, [self._pool.submit(self._read, request, tensor, *cut) for cut in pairwise(cuts)]
        self._started_bytes += request.nbytes

    def _read(self, request: Request, tensor: Tensor, start: int, end: int) -> None:
        request.file.read_piece(request.key, tensor, start, end, self._reader())

    def _reader(self) -> FileReader:
        if (thread := threading.get_ident()) not in self._readers:
            self._readers[thread] = FileReader()
        return self._readers[thread]
