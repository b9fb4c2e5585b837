"""Looks into a folder or a hub repository as transformers and diffusers would, before anything is loaded."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from .file_names import CONFIG, DIFFUSERS_STEM, GENERATION_CONFIG, TRANSFORMERS_STEM, is_index, map_names
from .folder import Folder
from .hub import Repository
from .index import read_index
from .location import PathLike, is_hub_id, locate, settled
from .maps import has_quanto_keys, is_quantized
from .tensors import StoredTensors


class Listing:
    """The files of a source. One that is neither a folder nor a hub id has none."""

    def __init__(
        self,
        source: PathLike,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool | None = False,
    ) -> None:
        self.source, self._root = source, Path(os.path.expanduser(source))
        self._repository: Repository | None = None
        self.is_local = not is_hub_id(source)
        if not self.is_local:
            options: dict[str, Any] = {"revision": revision, "token": token, "cache_dir": cache_dir}
            repository = Repository(str(source), options, bool(local_files_only))
            if repository.paths is None:
                self._root = repository.cached()
            else:
                self._repository = repository

    def names(self, subfolder: str) -> Collection[str]:
        if self._repository is not None:
            return [path.name for path in self._repository.paths or () if path.parent == PurePosixPath(subfolder)]
        return settled(self._root / subfolder).files if os.path.isdir(self._root / subfolder) else ()

    def fetch(self, subfolder: str, names: Collection[str]) -> Path:
        """Return the local folder that has those files, as far as the source has them."""
        if self._repository is None:
            return self._root / subfolder
        return self._repository.fetch([PurePosixPath(subfolder, name) for name in names]) / subfolder

    def is_quantized(self, subfolder: str, entries: Sequence[str]) -> bool:
        """Tell whether the first of these weights files or indexes is quanto's, without fetching any shard."""
        names = self.names(subfolder)
        entry = next((entry for entry in entries if entry in names), None)
        if entry is None or not is_index(entry):
            return (tensors := self.checkpoint(subfolder, entries)) is not None and is_quantized(tensors)
        index = read_index(Folder(self.fetch(subfolder, [entry])).files[entry])
        return has_quanto_keys(index, bool(map_names(names, entry)))

    def checkpoint(self, subfolder: str, entries: Sequence[str]) -> StoredTensors | None:
        """Fetch and open the first of these weights files or indexes that is there, with its config and its map."""
        names = self.names(subfolder)
        if (entry := next((entry for entry in entries if entry in names), None)) is None:
            return None
        folder = self.fetch(subfolder, [entry, CONFIG, GENERATION_CONFIG, *map_names(names, entry)])
        if is_index(entry) and self._repository is not None:
            self.fetch(subfolder, set(read_index(folder / entry).values()))
        return StoredTensors(locate(folder / entry))


def library_entries(library: str, variant: str | None, use_safetensors: bool | None = None) -> list[str]:
    """List the weights files and indexes that a library looks for, in its order."""
    tag = f".{variant}" if variant else ""
    is_diffusers = library == "diffusers"
    stems = {
        "safetensors": DIFFUSERS_STEM if is_diffusers else TRANSFORMERS_STEM,
        "bin": DIFFUSERS_STEM if is_diffusers else "pytorch_model",
    }
    entries = []
    for suffix, stem in stems.items():
        if use_safetensors in (None, suffix == "safetensors"):
            file, index = f"{stem}{tag}.{suffix}", f"{stem}.{suffix}.index{tag}.json"
            entries += [index, file] if is_diffusers else [file, index]
    return entries


def file_of(tensors: StoredTensors) -> Path:
    """Return the source that leads a load to this very checkpoint."""
    return tensors.location.folder.path / tensors.location.entry
