"""What `inspect` and `verify` find in a whole pipeline, component by component."""

from typing import Any

from .._errors import CheckpointError
from .file_names import CONFIG
from .maps import is_quantized
from .pipelines import SavedPipeline, saved_dtype
from .survey import inspect
from .verify import float_faults, verify


def inspect_pipeline(pipeline: SavedPipeline, variant: str | None) -> dict[str, Any]:
    components: dict[str, dict[str, Any]] = {}
    for name, (_, class_name) in pipeline.classes.items():
        components[name] = {"class": class_name}
        if (tensors := pipeline.checkpoint(name, variant)) is None:
            continue
        if is_quantized(tensors):
            components[name] |= inspect(tensors.location, None)
        else:
            components[name] |= {"bytes": tensors.nbytes, "dtype": str(saved_dtype(tensors)).removeprefix("torch.")}
    size = sum(component.get("bytes", 0) for component in components.values())
    return {"source": str(pipeline.folder), "bytes": size, "components": components}


def verify_pipeline(pipeline: SavedPipeline, variant: str | None) -> dict[str, Any]:
    layers, faults, notes = 0, list[str](), list[str]()
    for name in pipeline.classes:
        try:
            report = _verify_component(pipeline, name, variant)
        except CheckpointError as error:
            report = {"faults": [str(error)]}
        layers += report.get("layers", 0)
        faults += [f"{name}: {fault}" for fault in report["faults"]]
        notes += [f"{name}: {note}" for note in report.get("notes", ())]
    return {"source": str(pipeline.folder), "ok": not faults, "layers": layers, "faults": faults, "notes": notes}


def _verify_component(pipeline: SavedPipeline, name: str, variant: str | None) -> dict[str, Any]:
    files, tensors = pipeline.files_of(name), pipeline.checkpoint(name, variant)
    if not files:
        return {"faults": ["Its folder is missing or empty. Download it, or pass the component in when you load."]}
    if tensors is None:
        # Tokenizers and schedulers have configs of other names. A processor may bring its model's.
        is_model = CONFIG in files and not any(
            file.endswith("_config.json") and "generation" not in file for file in files
        )
        return {"faults": ["It has a config but no weights. Download them, or name their variant."] if is_model else []}
    if CONFIG not in files:
        return {"faults": [f"It has no {CONFIG}. Copy the original model's there."]}
    return verify(tensors.location, None) if is_quantized(tensors) else {"faults": float_faults(tensors)}
