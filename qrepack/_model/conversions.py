"""transformers 5 fuses some tensors, such as the experts of a mixture, and saves them apart."""

from copy import deepcopy
from functools import partial
from typing import Any

from torch import nn

from .._errors import CheckpointError
from .._tensor.stored import tensor_key
from .source import Source
from .wrappers import is_instance_of, unwrapped


def fuse_entries(model: nn.Module, source: Source) -> None:
    """Has the library's own converters build the tensors that the checkpoint lacks. Quantized ones are left alone."""
    inner: Any = unwrapped(model)
    if not is_instance_of(inner, "transformers", "PreTrainedModel"):
        return
    prefix = next(name and f"{name}." for name, module in model.named_modules() if module is inner)
    places = {key for key, _ in inner.named_parameters(prefix[:-1], remove_duplicate=False)}
    absent = places - set(map(tensor_key, source.origins))
    strays = [key for key in source.origins if key == tensor_key(key) and key not in places and "_scale" not in key]
    if not (absent and strays):
        return
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # transformers 4
        return
    steps = get_model_conversion_mapping(inner)
    renamings, converters = (
        [step for step in steps if isinstance(step, kind)] for kind in (loading.WeightRenaming, loading.WeightConverter)
    )
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    jobs = {}
    for key in sorted(strays, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key.removeprefix(prefix), renamings, converters)
        if pattern is not None and prefix + target in absent:
            if target not in jobs:
                jobs[target] = deepcopy(by_pattern[pattern])
            jobs[target].add_tensor(target, key, pattern, partial(source.take, key))
    for target, job in jobs.items():
        try:
            results = job.convert(target, model=inner, config=inner.config)
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"Cannot fuse {target} from its parts ({error}). Is the checkpoint complete?"
            ) from error
        source.put({prefix + key: value[0] if isinstance(value, list) else value for key, value in results.items()})
