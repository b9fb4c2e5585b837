"""What `inspect` and `verify` find in a whole pipeline, component by component."""

from .._errors import CheckpointError
from .._formats.detection import needs_qrepack
from .._libraries.configs import CONFIG, Json
from .._load.pipelines import SavedPipeline, saved_dtype
from .file_reports import inspect_files, verify_files
from .verify import file_faults, value_faults


def inspect_pipeline(pipeline: SavedPipeline) -> Json:
    components: dict[str, Json] = {}
    for name, (_, class_name) in pipeline.classes.items():
        components[name] = {"class": class_name}
        if (checkpoint := pipeline.checkpoint(name)) is None:
            continue
        if needs_qrepack(checkpoint):
            components[name] |= inspect_files(checkpoint)
        else:
            components[name] |= {
                "bytes": checkpoint.nbytes,
                "dtype": str(saved_dtype(checkpoint)).removeprefix("torch."),
            }
    size = sum(component.get("bytes", 0) for component in components.values())
    return {"source": str(pipeline.folder), "bytes": size, "components": components}


def verify_pipeline(pipeline: SavedPipeline) -> Json:
    layers, faults, notes = 0, list[str](), list[str]()
    for name in pipeline.classes:
        try:
            report = _verify_component(pipeline, name)
        except CheckpointError as error:
            report = {"faults": [str(error)]}
        layers += report.get("layers", 0)
        faults += [f"{name}: {fault}" for fault in report["faults"]]
        notes += [f"{name}: {note}" for note in report.get("notes", ())]
    return {"source": str(pipeline.folder), "ok": not faults, "layers": layers, "faults": faults, "notes": notes}


def _verify_component(pipeline: SavedPipeline, name: str) -> Json:
    files = pipeline.files_of(name)
    checkpoint = pipeline.checkpoint(name)
    if not files:
        return {"faults": ["Its folder is missing or empty. Download it, or pass the component in when you load."]}
    if checkpoint is None:
        # Tokenizers and schedulers have configs of other names. A processor may bring its model's.
        is_model = CONFIG in files and not any(
            file.endswith("_config.json") and "generation" not in file for file in files
        )
        return {"faults": ["It has a config but no weights. Download them, or name their variant."] if is_model else []}
    if CONFIG not in files:
        return {"faults": [f"It has no {CONFIG}. Copy the original model's there."]}
    if needs_qrepack(checkpoint):
        return verify_files(checkpoint)
    return {"faults": [*file_faults(checkpoint), *value_faults(checkpoint)]}
