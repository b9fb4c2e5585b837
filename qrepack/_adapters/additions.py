"""The adapters that `merge=` names, and which component of a pipeline gets which."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from .. import _libraries
from .._errors import CheckpointError, QRepackError, abridged
from .._files.file_names import ADAPTER_CONFIG
from .._files.sources import HubOptions, PathLike, Source
from .._files.stored_tensors import StoredTensors
from .lora_files import Lora, read_lora

Merge = PathLike | Sequence[PathLike] | Mapping[PathLike, float] | Mapping[str, float] | None
_PEFT_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


class Addition(NamedTuple):
    """One adapter to be merged. For a component of a pipeline, the file has been read, and these are its tensors."""

    source: Source
    strength: float
    lora: Lora | None = None

    def peft_folder(self) -> Path | None:
        """Fetch PEFT's files, if the source is such a folder or the weights file in one."""
        if self.source.is_local and (path := self.source.fetch()).is_file():
            return path.parent if path.name in _PEFT_FILES and (path.parent / ADAPTER_CONFIG).is_file() else None
        return self.source.fetch(_PEFT_FILES) if ADAPTER_CONFIG in self.source.names() else None


def additions_in(merge: object, hub: HubOptions) -> tuple[Addition, ...]:
    """Check the `merge` of a call."""
    if isinstance(merge, tuple) and all(isinstance(item, Addition) for item in merge):
        return merge
    if merge is None:
        return ()
    if isinstance(merge, str | os.PathLike):
        merge = [merge]
    if not isinstance(merge, Mapping | list | tuple) or not all(isinstance(name, str | os.PathLike) for name in merge):
        raise TypeError(f"merge is {merge!r:.80}. Pass a path, a list of paths, or a dict from paths to strengths.")
    additions = []
    for name in merge:
        strength = merge[name] if isinstance(merge, Mapping) else 1.0
        if not isinstance(strength, Real) or not math.isfinite(strength):
            raise QRepackError(f"The strength of {name} is {strength!r:.80}. Pass a finite number, such as 0.8.")
        # The revision is the base's.
        additions.append(Addition(Source(name, None, hub._replace(revision=None)), float(strength)))
    return tuple(additions)


def merges_folder(additions: Sequence[Addition], folder: Path) -> bool:
    """Tell whether an adapter that lies beside the weights is merged, and so must not be added as well."""
    folders = (addition.peft_folder() for addition in additions)
    return any(found is not None and found.samefile(folder) for found in folders)


def merges_own_adapter(additions: Sequence[Addition], files: StoredTensors | None) -> bool:
    return files is not None and merges_folder(additions, files.location.folder.path)


def by_component(
    additions: Sequence[Addition], loader: Any, components: Collection[str], unet_config: object
) -> dict[str, tuple[Addition, ...]]:
    """Share out a pipeline's adapters. PEFT's folders, and keys that name no component, are for its one denoiser."""
    denoiser = next((name for name in _libraries.diffusers.DENOISERS if name in components), "denoiser")
    shares: dict[str, tuple[Addition, ...]] = dict.fromkeys(components, ())
    for addition in additions:
        parts = {denoiser: addition}
        if addition.peft_folder() is None:
            lora = read_lora(addition.source, loader, is_layer=lambda _: False, unet_config=unet_config)
            parts = {name: addition._replace(lora=part) for name, part in split(lora, denoiser).items()}
        if strangers := [name for name in parts if name not in components]:
            raise CheckpointError(
                f"{addition.source} adapts {abridged(strangers)}, but the models that are loaded from the files are "
                f"{list(components)}. Let the pipeline load that component too."
            )
        shares |= {name: (*shares[name], part) for name, part in parts.items()}
    return shares


def split(lora: Lora, denoiser: str) -> dict[str, Lora]:
    """Cut a LoRA by component. The keys of each part start with that component's name."""

    def with_component(key: str) -> str:
        start = key.partition(".")[0]
        is_component = start in _libraries.diffusers.DENOISERS or start.startswith("text_encoder")
        return key if is_component else f"{denoiser}.{key}"

    def part_of(table: Mapping[str, Any] | None, component: str) -> dict[str, Any]:
        named = {with_component(key): value for key, value in (table or {}).items()}
        return {key: value for key, value in named.items() if key.startswith(f"{component}.")}

    names = dict.fromkeys(with_component(key).partition(".")[0] for key in lora.tensors)
    parts = {}
    for name in names:
        alphas = part_of(lora.alphas, name)
        metadata = part_of(lora.metadata, name)
        parts[name] = Lora(part_of(lora.tensors, name), alphas or None, metadata or None)
    return parts
