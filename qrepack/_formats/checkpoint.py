"""An opened checkpoint: its tensors, and what its files say about the model."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

from .._errors import CheckpointError
from .._files.json_files import read_json
from .._files.sources import Location, PathLike
from .._files.stored_tensors import StoredTensors
from .._libraries.configs import BUILD_IT, CONFIG, Json
from . import mmgp_header

GivenMap = Mapping[str, object] | PathLike | None


class Checkpoint(StoredTensors):
    """`given_map` is a quantization map, or its file, that stands in for the checkpoint's own."""

    def __init__(
        self, location: Location, *, mmap: bool = False, checksums: bool = True, given_map: GivenMap = None
    ) -> None:
        super().__init__(location, mmap=mmap, checksums=checksums)
        self.given_map = given_map
        self.embedded_maps: dict[Path, object] = {}
        self.embedded_config: Json | None = None
        for file in self.files.values():
            self.embedded_config = self.embedded_config or mmgp_header.config_in(file)
            if (embedded := mmgp_header.map_in(file)) is not None:
                self.embedded_maps[file.path] = embedded
            aliases, ties = mmgp_header.ties_in(file)
            self.add_aliases(file, aliases)
            self.ties |= ties

    @property
    def has_config(self) -> bool:
        return self.embedded_config is not None or CONFIG in self.location.folder.files

    def use_config(self, config: Json) -> None:
        """Describe the model by another config. How the weights are stored is still for the checkpoint's to say."""
        own = self.whole_config() if self.has_config else {}
        self.embedded_config = config | {"quantization_config": own.get("quantization_config")}

    def read_config(self) -> Json:
        config = self.whole_config()
        config.pop("quantization_config", None)  # It would hand the model to the library's own quantizer.
        return config

    def whole_config(self) -> Json:
        """Read the model's config. One inside the file wins, since a folder may hold the files of many models."""
        folder = self.location.folder
        if not self.has_config:
            raise CheckpointError(f"{folder.path} has no {CONFIG}. Copy the original model's there, or: {BUILD_IT}")
        return deepcopy(self.embedded_config) or read_json(folder.files[CONFIG])
