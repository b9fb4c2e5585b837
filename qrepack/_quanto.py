"""The module paths that users' pickles name. docs/architecture.md lists what they look up there."""

import sys

from ._model import module_methods
from ._tensor import packed_weight, tensor

sys.modules[f"{__name__}.tensors"] = tensor
sys.modules[f"{__name__}.module_methods"] = module_methods
sys.modules[f"{__name__}.packed_weight"] = packed_weight
