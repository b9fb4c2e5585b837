"""What `inspect` and `verify` find in a whole pipeline, component by component."""

from .._errors import CheckpointError
from .._formats.detection import needs_qrepack
from .._libraries.configs import CONFIG, Json
from .._load.pipelines import SavedPipeline, saved_dtype
from .survey import inspect
from .verify import float_faults, verify


def inspect_pipeline(pipeline: SavedPipeline) -> Json:
    components: dict[str, Json] = {}
    for name, (_, class_name) in pipeline.classes.items():
        components[name] = {"class": class_name}
        if (checkpoint := pipeline.checkpoint(name)) is None:
            continue
        if needs_qrepack(checkpoint):
            components[name] |= inspect(checkpoint)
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
    files, checkpoint = pipeline.source.inside(name).names(), pipeline.checkpoint(name)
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
    return verify(checkpoint) if needs_qrepack(checkpoint) else {"faults": float_faults(checkpoint)}
