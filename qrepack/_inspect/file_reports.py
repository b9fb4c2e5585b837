"""What `inspect` and `verify` find in one checkpoint's files, which may hold several models."""

from .._errors import CheckpointError
from .._formats.bundles import DENOISER, keys_by_prefix
from .._formats.checkpoint import Checkpoint
from .._formats.interface import NotReadError
from .._formats.quanto import QuantoFormat
from .._libraries.configs import Json
from .survey import inspect, totals_by_dtype
from .verify import file_faults, verify


def inspect_files(checkpoint: Checkpoint) -> Json:
    """For several models, `models` has each one's report. The other fields are the first one's, except for `bytes`."""
    models = _models_in(checkpoint)
    if len(models) == 1:
        return inspect(checkpoint)
    reports = {prefix: _inspect_one_of_several(model, prefix) for prefix, model in models.items()}
    first = next(iter(reports.values()))
    return first | {
        "source": str(checkpoint.location.path),
        "files": list(checkpoint.files),
        "bytes": checkpoint.nbytes,
        "models": reports,
    }


def verify_files(checkpoint: Checkpoint) -> Json:
    faults = file_faults(checkpoint)
    notes = []
    layers = 0
    models = _models_in(checkpoint)
    for prefix, model in models.items():
        report = verify(model) if len(models) == 1 else _verify_one_of_several(model, prefix)
        layers += report["layers"]
        faults += report["faults"]
        notes += [f"{prefix}*: {note}" if prefix else note for note in report["notes"]]
    if any(file.checksums is None for file in checkpoint.files.values()):
        notes.append("The files have no checksums, so damaged values go unnoticed. `qrepack.save` records them.")
    source = str(checkpoint.location.folder.path / checkpoint.location.entry)
    return {"source": source, "ok": not faults, "layers": layers, "faults": faults, "notes": notes}


def _models_in(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """Split the keys by their prefixes, with the denoiser or else the largest model first."""
    parts = keys_by_prefix(checkpoint)
    # A checkpoint of quanto's has one map, and a config's model may have a part that is called `vae`.
    is_one_model = QuantoFormat.claims(checkpoint) or (checkpoint.has_config and DENOISER not in parts)
    if is_one_model or len(parts) < 2:
        return {"": checkpoint}
    models = {prefix: checkpoint.only(keys) for prefix, keys in parts.items()}
    return dict(sorted(models.items(), key=lambda item: (item[0] != DENOISER, -item[1].nbytes)))


def _inspect_one_of_several(model: Checkpoint, prefix: str) -> Json:
    try:
        return inspect(model, has_config=prefix == DENOISER)
    except CheckpointError as error:
        return {
            "format": None,
            "notes": [str(error)],
            "bytes": model.nbytes,
            "qtypes": {},
            "dtypes": totals_by_dtype(model, model),
            "layers": [],
        }


def _verify_one_of_several(model: Checkpoint, prefix: str) -> Json:
    try:
        return verify(model, has_config=prefix == DENOISER)
    except NotReadError as error:  # That is no fault of the file's, and the other models can still be loaded.
        return {"layers": 0, "faults": [], "notes": [f"It was not checked. {error}"]}
    except CheckpointError as error:
        return {"layers": 0, "faults": [str(error)], "notes": []}
