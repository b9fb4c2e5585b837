from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_forward_hooks", "_forward_pre_hooks")


@contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """Puts back each module's attributes, tensors and children if the block raises, for whatever reason.

    No tensor is copied, so the block must replace tensors and never write into them.
    """
    saved = [
        (module, vars(module).copy(), [vars(module)[name].copy() for name in _TABLES]) for module in model.modules()
    ]
    try:
        yield
    except BaseException:
        for module, attributes, tables in saved:
            vars(module).clear()
            vars(module).update(attributes)
            for name, content in zip(_TABLES, tables, strict=True):
                attributes[name].clear()
                attributes[name].update(content)
        raise
