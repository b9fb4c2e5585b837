"""The one decision of a save: which files it replaces, removes and copies, or why it is refused.

It is made from the files that were written, before any of them is moved in. It is also tried before they are written,
with every open question answered in the save's favour, so that a certain refusal does not come after a long wait.
"""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from .._errors import CheckpointError
from .._files.file_names import PIPELINE_INDEX, is_file_name, is_index, is_library_checkpoint, is_weights
from .._files.folder import Folder
from .companions import is_processor_file, is_tokenizer_file, json_or_none
from .comparing import adds_nothing
from .old_companions import Changes, came_with_weights, changed_companions
from .old_weights import is_derived, replaced_file, replaced_weights
from .refusals import needs_overwrite, never_allowed
from .scene import Scene
from .weight_sets import weight_sets_in


def decide(path: Path, scenes: Mapping[str, Scene], staging: Path | None, *, overwrite: bool) -> Changes:
    """Decide for a folder. `scenes` has each model by its subfolder, where "" is the folder itself."""
    _refuse_model_beside_pipeline(path, scenes.get(""))
    changes = Changes({}, set())
    for subfolder, scene in scenes.items():
        copied, removed = _for_model(scene, overwrite=overwrite)
        changes.copied.update({str(PurePosixPath(subfolder, name)): file for name, file in copied.items()})
        changes.removed.update(str(PurePosixPath(subfolder, name)) for name in removed)
    if staging is not None and "" not in scenes:
        changes.removed.update(_for_rest_of_pipeline(path, scenes, staging, overwrite=overwrite))
    return changes


def _refuse_model_beside_pipeline(path: Path, scene: Scene | None) -> None:
    """Keep a folder from getting both, since each loader would find only one. Without a scene, a pipeline is saved.

    Some published pipelines have their denoiser at the top as well, so a folder that has both already takes either.
    """
    if not path.is_dir() or (scene is not None and (scene.file_name is not None or scene.is_adapter_alone)):
        return
    folder = Folder(path)
    models = sorted(filter(is_library_checkpoint, folder.files))
    has_pipeline = PIPELINE_INDEX in folder.files
    if scene is None and models and not has_pipeline:
        raise never_allowed(f"{path / models[0]} is a model, which loaders would still find beside this pipeline")
    if scene is not None and has_pipeline and not models:
        raise CheckpointError(
            f"{path} holds a pipeline, which loaders would find in place of this model. Save into another folder, or "
            "into the subfolder of the component that it replaces."
        )


def _for_model(scene: Scene, *, overwrite: bool) -> Changes:
    if scene.file_name is not None:
        return Changes({}, replaced_file(scene, scene.file_name, overwrite=overwrite))
    if scene.is_adapter_alone:
        return Changes({}, _for_adapter_alone(scene, overwrite=overwrite))
    weights = replaced_weights(scene, overwrite=overwrite)
    copied, removed = changed_companions(scene, overwrite=overwrite)
    return Changes(copied, removed | weights)


def _for_adapter_alone(scene: Scene, *, overwrite: bool) -> set[str]:
    removed = {name for old in scene.replaced for name in old.names}
    if overwrite:
        return removed
    bases = [old for old in scene.staying if is_library_checkpoint(old.entry)]
    if bases and scene.source_checkpoints and not scene.is_in_place and not any(map(scene.is_source_like, bases)):
        raise needs_overwrite(f"{bases[0].path} is another model, and the adapter would be applied to it")
    new = scene.new_weights
    for old in scene.replaced:
        if new and not (old.is_own or came_with_weights(scene, old, bases) or old.has_same_tensors(new)):
            raise needs_overwrite(f"{old.path} is an adapter that qrepack did not save, which this save would replace")
    return removed


def _for_rest_of_pipeline(path: Path, scenes: Mapping[str, Scene], staging: Path, *, overwrite: bool) -> set[str]:
    """Decide for the index, and for the components that their libraries wrote, such as tokenizers and schedulers."""
    new_files = {PIPELINE_INDEX: staging / PIPELINE_INDEX}
    touched = {PIPELINE_INDEX} if (path / PIPELINE_INDEX).is_file() else set()
    for folder in staging.iterdir():
        if folder.is_dir() and folder.name not in scenes:
            new_files |= {file.relative_to(staging).as_posix(): file for file in folder.rglob("*") if file.is_file()}
            touched |= {f"{folder.name}/{name}" for name in _read_by_loaders(path / folder.name)}
    touched |= {name for name in new_files if (path / name).is_file()}
    if overwrite:
        return touched
    owned = _components_of_own_pipeline(path, scenes)
    for name in sorted(touched):
        came_with_pipeline = owned is not None and name.partition("/")[0] in (*owned, PIPELINE_INDEX)
        is_kept = name in new_files and adds_nothing(path / name, new_files[name])
        if not is_kept and not came_with_pipeline:
            raise needs_overwrite(
                f"{path / name} belongs to a float pipeline, or to none that qrepack saved, and would be lost"
            )
    return touched


def _read_by_loaders(component: Path) -> list[str]:
    """List the files of a component that must not outlast the save of another in its place."""
    names = [file.relative_to(component).as_posix() for file in component.rglob("*") if file.is_file()]
    is_checkpoint = {name for name in names if (is_weights(name) or is_index(name)) and is_library_checkpoint(name)}
    return [name for name in names if is_tokenizer_file(name) or is_processor_file(name) or name in is_checkpoint]


def _components_of_own_pipeline(path: Path, scenes: Mapping[str, Scene]) -> list[str] | None:
    """Name the components of the folder's pipeline, if it is quantized or qrepack's own output."""
    index = json_or_none(path / PIPELINE_INDEX)
    names = [name for name in index if is_file_name(name) and (path / name).is_dir()] if isinstance(index, dict) else []
    checkpoints = [old for name in names for old in weight_sets_in(Folder(path / name))]
    if any(map(is_derived, checkpoints)):
        return names
    is_float = not any(scene.new.is_quantized for scene in scenes.values())
    return names if is_float and checkpoints and all(old.is_own for old in checkpoints) else None
