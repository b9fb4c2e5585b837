"""What checkpoints' files are called."""

import re
from collections.abc import Collection

from .._errors import CheckpointError, abridged

TRANSFORMERS_STEM, DIFFUSERS_STEM = "model", "diffusion_pytorch_model"
QUANTO_MAP = "quanto_qmap.json"
# A checkpoint that quanto would misread has its map under this name, which quanto does not look for.
OWN_MAP = "qrepack_qmap.json"
PIPELINE_INDEX, ADAPTER_CONFIG = "model_index.json", "adapter_config.json"
SAFETENSORS_SUFFIXES, PICKLE_SUFFIXES = ("safetensors", "sft"), ("bin", "pt", "pth", "ckpt")
_STANDARD_STEMS = (TRANSFORMERS_STEM, DIFFUSERS_STEM, "pytorch_model")
_INDEX_PARTS = ("safetensors", "bin", "index")
_SHARD = re.compile(r"-\d{5,}-of-\d{5,}")


def is_file_name(name: object) -> bool:
    """Whether it names something directly inside a folder, on every system."""
    return isinstance(name, str) and name not in ("", ".", "..") and not set(name) & set("/\\:\0")


def is_index(name: str) -> bool:
    parts = name.lower().split(".")
    return parts[-1] == "json" and "index" in parts[1:] and not set(parts[1:]).isdisjoint(("safetensors", "bin"))


def is_weights(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in (*SAFETENSORS_SUFFIXES, *PICKLE_SUFFIXES)


def is_library_checkpoint(name: str) -> bool:
    """Tell whether transformers or diffusers could load this weights file or index with the folder's config."""
    return (is_weights(name) or is_index(name)) and stem_of(name).partition(".")[0] in _STANDARD_STEMS


def is_written_by_save(name: str, stem: str) -> bool:
    """Tell whether a file belongs to the safetensors checkpoint `stem`. Extensions count in any case, as for a load."""
    return (is_weights(name) or is_index(name)) and stem_of(name) == stem and "safetensors" in name.lower().split(".")


def index_name(stem: str) -> str:
    """The libraries put a variant after the word `index`."""
    base, dot, variant = stem.partition(".")
    return f"{base}.safetensors.index{dot}{variant}.json"


def stem_of(name: str) -> str:
    """With its variant: `model.fp16` for `model.fp16.safetensors` and for `model.safetensors.index.fp16.json`."""
    if is_index(name):
        return ".".join(part for part in name.split(".")[:-1] if part.lower() not in _INDEX_PARTS)
    return _SHARD.sub("", name.rpartition(".")[0])


def choose_entry(names: Collection[str], variant: str | None, where: object) -> str:
    """The one weights file or index that stands for a folder. The libraries' own names win, then safetensors."""
    entries = sorted(name for name in names if is_index(name) or (is_weights(name) and not _SHARD.search(name)))
    chosen = [name for name in entries if variant is None or stem_of(name).endswith(f".{variant}")]
    standard = [stem if variant is None else f"{stem}.{variant}" for stem in _STANDARD_STEMS]
    if chosen:
        ranks = {
            name: (stem_of(name) not in standard, set(name.lower().split(".")[1:]).isdisjoint(SAFETENSORS_SUFFIXES))
            for name in chosen
        }
        best = [name for name in chosen if ranks[name] == min(ranks.values())]
        if len(best) == 1:
            return best[0]
        raise CheckpointError(f"{where} holds several checkpoints: {abridged(best)}. Pass the path of the one to load.")
    if entries:
        raise CheckpointError(f"{where} has no variant {variant!r}. It has {abridged(entries)}.")
    if shards := sorted(name for name in names if _SHARD.search(name)):
        raise CheckpointError(f"{where} has shards ({abridged(shards)}) but no index for them. Download it again.")
    if PIPELINE_INDEX in names:
        raise CheckpointError(
            f"{where} is a whole pipeline. Name one model, such as the subfolder 'transformer', or pass a pipeline's "
            "class to from_pretrained."
        )
    raise CheckpointError(f"{where} holds no safetensors, .bin or .pt file. Check the path and the subfolder.")


def map_names(names: Collection[str], entry: str) -> list[str]:
    """The files that may be the quantization map of a weights file or index. Not those named after another one."""
    stem = stem_of(entry)
    own_stems = {stem, stem.rpartition(".")[0] or stem}
    other_stems = {stem_of(name) for name in names if is_weights(name) or is_index(name)} - own_stems

    def is_its_map(name: str) -> bool:
        base, _, extension = name.rpartition(".")
        return extension.lower() == "json" and (
            base in ("quanto_qmap", "qrepack_qmap", "quantization_map", *(f"{own}_map" for own in own_stems))
            or (base.endswith("_quantization_map") and base.removesuffix("_quantization_map") not in other_stems)
        )

    # A variant's own map wins over that of the checkpoint beside it.
    return [own] if "." in stem and (own := f"{stem}_map.json") in names else sorted(filter(is_its_map, names))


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
