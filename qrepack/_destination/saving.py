"""Puts what a writer makes into its destination, as one step, if `decide` allows it."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from .._errors import CheckpointError, warn
from .._files.pipeline_recovery import finish_pipeline_save
from .._files.replacing import refuse_files_in_use, replace_files
from .._files.sources import PathLike
from .companions import copy_companion
from .decision import decide
from .new_model import NewModel, Staging
from .scene import Scene


def save_folder(folder: PathLike, model: NewModel, *, overwrite: bool) -> None:
    """Save one model into its folder, with its source's companions."""
    with _saving_into(folder) as path:
        _save(path, {"": lambda: Scene(path, model, has_companions=True)}, None, overwrite=overwrite)


def save_single_file(file: Path, model: NewModel, *, overwrite: bool) -> None:
    """Save a model as one file, among any others. Its `write` makes a file of that name, and nothing else."""
    with _saving_into(file.parent) as path:
        scenes = {"": lambda: Scene(path, model, has_companions=False, file_name=file.name)}
        _save(path, scenes, None, overwrite=overwrite)


def save_pipeline_folder(
    folder: PathLike, models: Mapping[str, NewModel], write_rest: Callable[[Path], object], *, overwrite: bool
) -> None:
    """Save each model into the subfolder of its name. `write_rest` adds the index and the other components."""
    with _saving_into(folder) as path:
        finish_pipeline_save(path)
        scenes = {name: partial(Scene, path / name, model, has_companions=False) for name, model in models.items()}
        _save(path, scenes, write_rest, overwrite=overwrite)


def _save(
    path: Path,
    scene_makers: Mapping[str, Callable[[], Scene]],
    write_rest: Callable[[Path], object] | None,
    *,
    overwrite: bool,
) -> None:
    def stage(staging: Path) -> set[str] | None:
        scenes = {subfolder: make() for subfolder, make in scene_makers.items()}  # The folders are locked by now.
        refuse_files_in_use(path, decide(path, scenes, None, overwrite=overwrite).removed)
        for subfolder, scene in scenes.items():
            (staging / subfolder).mkdir(exist_ok=True)
            scene.new.write(Staging(staging / subfolder, scene.record.as_notes(), bool(scene.config_sharers)))
            scene.look_at_staged(staging / subfolder)
        if any(scene.new_weights is None for scene in scenes.values()):
            return None  # The libraries write no weights on a rank above 0.
        scenes = {subfolder: _with_true_source(scene) for subfolder, scene in scenes.items()}
        if write_rest is not None:
            write_rest(staging)
        changes = decide(path, scenes, staging, overwrite=overwrite)
        for name, file in changes.copied.items():
            copy_companion(file, staging / name)
        return changes.removed

    replace_files(path, stage, subfolders=scene_makers.keys() - {""})


def _with_true_source(scene: Scene) -> Scene:
    if not scene.has_lost_its_source():
        return scene
    if scene.offer:
        warn(
            f"{scene.new.source} holds another model than when this one was loaded from it, so its tokenizer and its "
            "other files were not copied. Save this model's own into the folder."
        )
    return scene.without_source()


@contextmanager
def _saving_into(folder: PathLike) -> Iterator[Path]:
    path = Path(os.path.expanduser(folder))
    try:
        yield path
    except OSError as error:
        raise CheckpointError(
            f"Cannot save into {path}: {error}. The folder still holds a whole checkpoint, if it held one. Check the "
            "free space and the permissions, and save again."
        ) from error
