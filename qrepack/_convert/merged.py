"""Merges adapters in a conversion that keeps its source's names. An adapter knows only the model's."""

from .._adapters.additions import merges_own_adapter
from .._entries.lazy import Entries
from .._entries.state import State
from .._entries.tracing import as_entries, as_state_dict
from .._errors import CheckpointError
from .._formats.floats import FloatFormat
from .._formats.interface import Format
from .._libraries import transformers_keys
from .._load.adapters import without_adapter_keys
from .._model.names import Names
from .._passes.experts import as_the_model_has_them
from .._passes.merged_adapters import Merging, with_merged
from .._passes.renaming import under_model_names
from .job import Job


def with_merged_adapters(job: Job, entries: Entries, target: type[Format]) -> Entries:
    options = job.options
    if not options.merge:
        return entries
    if job.model_class is None or (target.is_one_file and job.has_original_names()):
        raise CheckpointError(
            f"An adapter finds its layers by the model's names, and {job.checkpoint.location.path} is converted "
            "without its model. Pass `config`, and convert it to a folder."
        )
    state = State(entries, "quanto" if job.is_quantos else "foreign", files=job.checkpoint)
    is_own = merges_own_adapter(options.merge, job.checkpoint)
    state = without_adapter_keys(job.model, state, is_allowed=is_own, strict=True)

    names = Names(job.model)
    model_key = names.of_keys(state.entries)
    source_keys = {model_key(key): key for key in state.entries}
    named = {name: state.entries[key] for name, key in source_keys.items()}
    # These are the tensors that the library builds out of others, such as a stack from its experts.
    built = {} if job.is_quantos else _without(under_model_names(names, state).entries, named)

    merging = Merging(options.merge, dtype=options.dtype, weights=options.weights, wants_floats=target is FloatFormat)
    merged = with_merged(job.model, State(named | built, state.kind, files=state.files), merging).entries
    result = {source_keys.get(name, name): entry for name, entry in _without(merged, built).items()}
    changed = {name: merged[name] for name in built if merged[name] is not built[name]}
    return result | _as_the_source_has_them(job, names, changed, result)


def _without(entries: Entries, others: Entries) -> Entries:
    return {key: entry for key, entry in entries.items() if key not in others}


def _as_the_source_has_them(job: Job, names: Names, built: Entries, source: Entries) -> Entries:
    if not built:
        return {}
    entries = as_the_model_has_them(names.modules, built)
    if transformers_keys.saves_other_keys(job.model):
        entries = as_entries(transformers_keys.as_saved(job.model, as_state_dict(entries)))
    if not entries.keys() <= source.keys():
        raise CheckpointError(
            f"An adapter changes {next(iter(built))}, which {job.checkpoint.location.path} holds in another form than "
            "its library saves. Pass `merge` to from_pretrained, and save that model."
        )
    return entries
