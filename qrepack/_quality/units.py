"""Lists the choices that a calibration has: the weights that get one scheme together, and the schemes they may get."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from torch import nn

from .._errors import QRepackError
from .._formats import vllm_rules
from .._libraries.transformers_layers import is_conv1d
from .._libraries.wrappers import bare_name
from .._model.choice import Choice
from .._model.inventory import Slot, modules_in
from .._model.selection import chosen_layers, layer_shapes, spared_in, unexcluded
from .._model.unfolding import Expert, TransposedLinear
from .._weight.scheme import CODE_TYPES, GROUP_SIZES, Quantization
from .layers import Matrix, shared_biases, weight_groups

Option = Quantization | None  # None stands for floats.
_ALL_EXPERTS = "experts"


@dataclass(eq=False)
class Unit:
    """Weights that get one scheme: a layer's, or all those of a stack of experts."""

    plain: Option  # This is what they get without calibration.
    matrices: list[Matrix] = field(default_factory=list)
    sizes: dict[Option, int] = field(default_factory=dict)  # These are their bytes with each option, in rising order.


@dataclass(frozen=True)
class Survey:
    units: list[Unit]
    other_bytes: int  # This is the size of the tensors that are in no unit.
    shapes: dict[str, tuple[int, ...]]  # This has every layer that could be quantized, by its name without wrappers.

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for unit in self.units for matrix in unit.matrices]

    @property
    def plain_bytes(self) -> int:
        return self.other_bytes + sum(unit.sizes[unit.plain] for unit in self.units)

    @property
    def least_bytes(self) -> int:
        return self.other_bytes + sum(min(unit.sizes.values()) for unit in self.units)


def survey(model: nn.Module, choice: Choice, *, is_for_export: bool) -> Survey:
    """The model's experts must be layers. An export to compressed-tensors has zero-points, and only Linear layers."""
    modules = modules_in(model)
    plain = _plain_quantizations(model, choice, is_for_export=is_for_export)
    takes_embeddings = choice.include is None and isinstance(choice.weights, str) and not is_for_export
    allowed = unexcluded(model, choice.exclude) if takes_embeddings else set()
    groups = weight_groups(modules)
    sharing_biases = shared_biases(groups)
    options: dict[Matrix, Option] = {}
    other_bytes = 0
    for group in groups:
        found = list(_matrices_in(group, plain, allowed, takes_heads=choice.include is not None))
        taken = {layer for matrix, _ in found for layer in matrix.layers.values()}
        if any(slot.module not in taken for slot in group):
            other_bytes += group[0].tensor.numel() * group[0].tensor.dtype.itemsize
        for matrix, option in found:
            matrix.has_own_bias &= sharing_biases.isdisjoint(matrix.layers.values())
            if is_for_export:
                _prepare_for_export(matrix)
            options[matrix] = option
    units = _units_of(options, is_for_export=is_for_export)
    if not units:
        remedy = "compressed-tensors holds only Linear layers" if is_for_export else "Name some with `include`"
        raise QRepackError(f"A {type(model).__name__} has no layer to calibrate. {remedy}.")
    for unit in units:
        _list_options(unit, choice, is_for_export=is_for_export)
    shapes = {bare_name(name, model): shape for name, shape in layer_shapes(model).items()}
    return Survey(units, other_bytes, shapes)


def _plain_quantizations(model: nn.Module, choice: Choice, *, is_for_export: bool) -> dict[nn.Module, Quantization]:
    """Find what a load of the float checkpoint would do, though this model may be quantized already."""
    selection = chosen_layers(model, choice)
    spared = {qtype: spared_in(model, str(qtype)) for qtype, _, _ in set(selection.quantizations.values())}
    plain = {}
    for name, layer in selection.modules.items():
        quantization = selection.quantizations[name]
        if choice.include is None and name in spared[quantization.weights] and name not in selection.named:
            continue
        if is_for_export and (not isinstance(layer, nn.Linear) or isinstance(layer, TransposedLinear)):
            continue
        if is_for_export and quantization.group_size_in(layer.get_parameter("weight").shape) == 96:
            quantization = quantization._replace(group_size=64)
        plain[layer] = quantization
    return plain


def _matrices_in(
    group: list[Slot], plain: dict[nn.Module, Quantization], allowed: set[nn.Module], *, takes_heads: bool
) -> Iterator[tuple[Matrix, Option]]:
    """Make matrices of some tied tensors, each with its plain option."""
    layers: dict[nn.Module, str] = {}
    for slot in group:
        if slot.name == "weight":
            layers.setdefault(slot.module, slot.key.rpartition(".")[0])
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding)]
    if tables and plain.keys().isdisjoint(tables) and not takes_heads:
        is_whole = all(slot.module in allowed and slot.name == "weight" for slot in group)
        # `max_norm` writes to the table.
        if is_whole and all(table.max_norm is None for table in tables):
            yield Matrix({name: layer for layer, name in layers.items()}), None
        return
    alike: dict[tuple[Quantization, bool], dict[str, nn.Module]] = {}
    for layer, name in layers.items():
        if layer in plain:
            alike.setdefault((plain[layer], is_conv1d(layer)), {})[name] = layer
    for (quantization, _), named in alike.items():
        yield Matrix(named), quantization


def _units_of(plain: dict[Matrix, Option], *, is_for_export: bool) -> list[Unit]:
    """The experts of a stack get one scheme. In an export all experts do, and so do the layers that vLLM joins."""
    families: dict[str, str] = {}
    if is_for_export:
        joined = vllm_rules.joined_layers([matrix.name for matrix in plain])
        families = {name: names[0] for names in joined for name in names}
        plain = plain | _with_common_groups({matrix: option for matrix, option in plain.items() if matrix.is_symmetric})
    units: dict[Hashable, Unit] = {}
    for matrix, option in plain.items():
        family = families.get(matrix.name, matrix.name)
        if isinstance(matrix.layers[matrix.name], Expert):
            family = matrix.name.rpartition(".")[0]
        units.setdefault((_ALL_EXPERTS if matrix.is_symmetric else family, option), Unit(option)).matrices.append(
            matrix
        )
    return list(units.values())


def _with_common_groups(experts: dict[Matrix, Option]) -> dict[Matrix, Option]:
    packed = {matrix: option for matrix, option in experts.items() if option and matrix.scheme(option).codes.has_groups}
    sizes = (matrix.scheme(option).group_size or matrix.shape[1] for matrix, option in packed.items())
    size = max(math.gcd(max(GROUP_SIZES), *sizes), min(GROUP_SIZES))
    return {matrix: option._replace(group_size=size) for matrix, option in packed.items()}


def _prepare_for_export(matrix: Matrix) -> None:
    """transformers takes no zero-points of experts, so theirs are the middle code."""
    matrix.has_zero_points = True
    matrix.is_symmetric = isinstance(matrix.layers[matrix.name], Expert) or vllm_rules.is_expert(matrix.name)
    matrix.has_own_bias &= not matrix.is_symmetric


def _list_options(unit: Unit, choice: Choice, *, is_for_export: bool) -> None:
    """A unit may keep its plain option, or get the asked qtype in other groups, or any wider one."""
    asked = str(choice.weights if unit.plain is None else unit.plain.weights)
    qtypes = [asked, *(qtype for qtype in ("qint4", "qint8") if CODE_TYPES[qtype].bits > CODE_TYPES[asked].bits)]
    options: list[Option] = [unit.plain]
    if not unit.matrices[0].is_symmetric:  # transformers raises on float experts beside packed layers.
        options.append(None)
    for qtype in qtypes:
        sizes = [choice.group_size] if choice.group_size else GROUP_SIZES
        options += [Quantization(qtype, None, size) for size in (sizes if CODE_TYPES[qtype].has_groups else [None])]
        if CODE_TYPES[qtype].has_groups and not (choice.group_size or is_for_export):
            options.append(Quantization(qtype, None))
    # Several sizes may give the same groups. quanto's own choice is then preferred, which stock quanto can load.
    options.sort(key=lambda option: (option != unit.plain, option is not None and option.group_size is not None))
    distinct: dict[Hashable, Option] = {}
    for option in options:
        schemes = option and tuple(matrix.scheme(option) for matrix in unit.matrices)
        if option == unit.plain or not (is_for_export and schemes and len(set(schemes)) > 1):
            distinct.setdefault(schemes, option)
    sizes_by_option = {option: sum(matrix.nbytes(option) for matrix in unit.matrices) for option in distinct.values()}
    unit.sizes = dict(sorted(sizes_by_option.items(), key=lambda item: item[1]))
