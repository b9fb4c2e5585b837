"""The source of one conversion: its format, its dtype and its model, if it has one."""

from functools import cached_property, partial
from typing import Any

from torch import nn

from .. import _libraries
from .._adapters.additions import merges_folder
from .._entries.forms import Changes
from .._entries.lazy import Entries
from .._errors import CheckpointError
from .._files.file_names import ADAPTER_CONFIG, OWN_MAP, is_library_checkpoint
from .._files.sources import Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._formats.quanto import QuantoFormat
from .._formats.quanto_maps import find_map
from .._formats.writer import Export
from .._libraries.configs import Json, class_named_by
from .._load.empty_models import build_empty
from .._load.options import LoadOptions
from .._model.names import Names
from .._passes.bundles import main_model, one_model
from .._passes.single_files import from_original_names


class Job:
    """`needs_class` says that a config without an installed class is an error."""

    def __init__(self, whole: Checkpoint, origin: Source, options: LoadOptions, *, needs_class: bool) -> None:
        self.whole = whole  # The files may hold other models too.
        self.origin = origin
        self.options = options
        self.changes = Changes(measures_floats=True)
        self.config: Json = whole.read_config() if whole.has_config else {}
        self.model_class = self._find_class(needs_class=needs_class)
        self.checkpoint = self._one_model()
        self.format = format_of(self.checkpoint)
        self.is_quantos = isinstance(self.format, QuantoFormat)
        if whole.given_map is not None and not self.is_quantos:
            raise CheckpointError(f"{whole.location.path} is not quanto's, and has no map. Pass `weights` instead.")
        self.dtype = options.dtype or self.format.dtype()

    def _find_class(self, *, needs_class: bool) -> Any:
        try:
            return class_named_by(self.config) if self.config or needs_class else None
        except CheckpointError:
            if needs_class:
                raise
            self.changes.remarks.append("No installed library has the class in the source's config.")
            return None

    def _one_model(self) -> Checkpoint:
        if self.model_class is None:  # A checkpoint of quanto's has one map, and so is one model.
            return self.whole if QuantoFormat.claims(self.whole) else main_model(self.whole)
        return one_model(self.whole, self.model_class, partial(build_empty, self.model_class, self.whole))

    @cached_property
    def takes_adapter(self) -> bool:
        """Whether the source has an adapter beside it that is not merged, and so must come along."""
        if ADAPTER_CONFIG not in self.origin.names():
            return False
        return not merges_folder(self.options.merge, self.origin.fetch([ADAPTER_CONFIG]))

    def empty_model(self) -> nn.Module:
        return build_empty(self.model_class, self.checkpoint, self.dtype)

    @cached_property
    def model(self) -> nn.Module:
        """The float model, without values."""
        return self.empty_model()

    @cached_property
    def has_own_layers(self) -> bool:
        """Whether the source may have transposed or split a layer. See Note [Unfolded layers]."""
        found = find_map(self.checkpoint) if self.is_quantos else None
        return found is not None and found.origin.endswith(OWN_MAP)

    @property
    def model_explains_layers(self) -> bool:
        """Whether the model can give the shapes and the kinds of quanto's layers, and keep the source's names."""
        checkpoint = self.checkpoint
        # A folder of single files may hold the config of any one of them.
        owns_config = checkpoint.embedded_config is not None or is_library_checkpoint(checkpoint.location.entry)
        if self.has_own_layers:
            return self.model_class is not None
        is_transformers = self.is_quantos and owns_config and "architectures" in self.config
        return is_transformers and _libraries.transformers.is_model_class(self.model_class)

    def has_original_names(self) -> bool:
        """Tell whether the source has to be renamed to fit the model that its config names."""
        if self.model_class is None:
            return False
        describe = partial(self.format.entries, self.dtype)
        return bool(from_original_names(self.model, self.checkpoint, describe, strict=False))

    def ties_among(self, entries: Entries) -> list[tuple[str, str]]:
        """List the pairs of keys that the model declares tied, the leader first, as the entries name them."""
        ties = list(_libraries.transformers.declared_ties({"": self.model}))
        model_key = Names(self.model).of_keys(entries) if ties else str
        keys = {model_key(key): key for key in entries}
        return [(keys.get(leader, leader), keys.get(follower, follower)) for leader, follower in ties]

    def export(self, entries: Entries, *, with_model: bool) -> Export:
        """Describe the conversion to its target format."""
        # A folder of single files may hold a config that says nothing about this one's names.
        is_foreign = not with_model and "_class_name" in self.config and self.has_original_names()
        return Export(
            source=self.checkpoint,
            entries=entries,
            config={} if is_foreign else self.config,
            model=self.model if with_model else None,
            model_key=Names(self.model).of_keys(entries) if with_model else str,
            has_include=self.options.include is not None,
            has_weights=self.options.weights is not None,
            errors=self.changes.errors,
            note=self.changes.remarks.append,
        )
