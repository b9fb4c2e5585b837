"""The module paths that users' pickles name. docs/architecture.md lists what they look up there."""

import sys
from types import ModuleType

from optimum.quanto import WeightQBytesTensor

from ._model import module_methods
from ._tensor import packed_weight, tensor

sys.modules[f"{__name__}.tensors"] = tensor
sys.modules[f"{__name__}.module_methods"] = module_methods
sys.modules[f"{__name__}.packed_weight"] = packed_weight
sys.modules[f"{__name__}.views"] = views = ModuleType(f"{__name__}.views")
vars(views)["ReadOnlyQBytesTensor"] = WeightQBytesTensor  # Format 1 pickled the transpose of a weight by this name.
