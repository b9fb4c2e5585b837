"""Finds the PEFT adapter that a folder holds, alone or beside its base model."""

from pathlib import Path
from typing import Any

from .file_names import ADAPTER_CONFIG, CONFIG
from .json_files import read_json
from .listing import Listing
from .location import PathLike

ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


def base_and_adapter(source: PathLike, subfolder: str, hub: dict[str, Any]) -> tuple[PathLike, Path | None]:
    """Return the source of the base model, and the local folder of the adapter if there is one."""
    listing = Listing(source, **hub)
    if ADAPTER_CONFIG not in (names := listing.names(subfolder)):
        return source, None
    folder = listing.fetch(subfolder, ADAPTER_FILES)
    return source if CONFIG in names else str(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")), folder
