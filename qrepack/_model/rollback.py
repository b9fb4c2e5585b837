from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_forward_hooks", "_forward_pre_hooks")


@contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """Puts back each module's attributes, tensors and children if the block raises, for whatever reason.

    No tensor is copied, so the block must replace tensors and never write into them.
    """
    tables: list[Any] = []
    for module in model.modules():
        tables += [vars(module), *(vars(module)[name] for name in _TABLES)]
    contents: list[Any] = [table.copy() if isinstance(table, dict | set) else dict(table.items()) for table in tables]
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents, strict=True):
            if isinstance(table, dict | set):
                table.clear()
                table.update(content)
            else:  # TorchScript's tables have fixed keys.
                for name in [name for name, value in table.items() if value is not content[name]]:
                    table[name] = content[name]
        raise
