"""The names that pickles of quantized weights and modules refer to. They stay here for good."""

from ._model.module_methods import BoundWeakly, freeze, load_from_state_dict, new_module  # noqa: F401
from ._model.subclasses import QConv1d, QConv3d, QEmbedding, quantized_class  # noqa: F401
from ._model.unfolding import Expert, ExpertList, TransposedLinear  # noqa: F401
from ._patches.table import install_for_good
from ._tensor.packed_weight import PackedWeight  # noqa: F401
from ._tensor.tensor import receive_weight, unpickle  # noqa: F401

install_for_good()
