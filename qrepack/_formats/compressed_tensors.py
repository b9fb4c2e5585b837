"""compressed-tensors, which transformers and vLLM read. The model's config lists the schemes.

A layer `L` has `L.weight_scale`, and its codes in `L.weight` or packed into the int32 words of `L.weight_packed`: the
first column in the lowest bits, with half the range added to each code. Zero-points are packed likewise, down the rows.
A value is `(code - zero_point) * scale`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._entries.lazy import Lazy, LazyTensor, LazyWeight, decoded, together
from .._files.file_contents import Header
from .._libraries.configs import CONFIG, Json
from .._runtime.devices import CPU
from .._weight.scheme import SCALE_DTYPES, STORED_GROUP_SIZES, Scheme
from .._weight.torch_quantize import packed, unpacked
from .._weight.weight import Weight
from .checkpoint import Checkpoint
from .compressed_tensors_writer import NAME, CompressedTensorsWriter
from .interface import BYTE_QTYPES, ForeignFormat, StoredWeight, not_read
from .recoding import flip_signs, read_as_plain, with_neighbours
from .vllm_rules import is_expert

_PACKED, _SCALE, _SHAPE, _ZERO_POINT, _ORDER = "_packed", "_scale", "_shape", "_zero_point", "_g_idx"
_ACTIVATION_KEYS = tuple(f".{side}_{name}" for side in ("input", "output", *"qkv") for name in ("scale", "zero_point"))
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")


class _Layer(NamedTuple):
    shape: tuple[int, int]
    bits: int
    is_packed: bool
    tile: tuple[int, int]  # The rows and the columns that share a scale.
    has_zero_points: bool
    is_reordered: bool


def _settings_in(checkpoint: Checkpoint) -> Json | None:
    config = checkpoint.whole_config() if checkpoint.has_config else {}
    places = (config, config.get("text_config"))
    found = (
        p.get(name) for p in places if isinstance(p, dict) for name in ("quantization_config", "compression_config")
    )
    return next((s for s in found if isinstance(s, dict) and s.get("quant_method") == NAME), None)


class CompressedTensorsFormat(CompressedTensorsWriter, ForeignFormat):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._layers: dict[str, _Layer] = {}

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        endings = (f".weight{_PACKED}", f".weight{_SCALE}", ".bitmask")
        return any(key.endswith(endings) for key in checkpoint) and _settings_in(checkpoint) is not None

    @cached_property
    def _groups(self) -> list[Json]:
        settings = _settings_in(self.checkpoint) or {}
        sparsity, groups = settings.get("sparsity_config"), settings.get("config_groups")
        if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
            raise not_read(self.checkpoint, f"sparse {NAME}", f"its {CONFIG} has a sparsity_config")
        if settings.get("transform_config"):
            raise not_read(self.checkpoint, f"rotated {NAME}", f"its {CONFIG} has a transform_config")
        if isinstance(groups, dict) and (presets := [name for name in groups if isinstance(groups[name], list)]):
            raise not_read(self.checkpoint, f"preset {NAME}", f"its {CONFIG} only names the scheme {presets[0]!r:.40}")
        if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
            raise self.inconsistent(f"its {CONFIG} has no config_groups that spell out their schemes")
        for kind in (part.get("format") for part in (settings, *groups.values())):
            if kind is not None and kind not in _FORMATS:
                raise not_read(self.checkpoint, f"{kind!s:.40}".upper(), f"its {CONFIG} names the format {kind!r:.40}")
        return list(groups.values())

    def weights(self) -> dict[str, StoredWeight]:
        groups = self._groups
        endings = (f".weight{_PACKED}", f".weight{_SCALE}")
        keys = dict.fromkeys(key.rpartition("_")[0] for key in self.checkpoint.headers if key.endswith(endings))
        for key, header in self.checkpoint.headers.items():
            if key.endswith(".weight") and header.dtype.itemsize == 1 and key not in keys:
                raise self.inconsistent(f"{key} holds codes, and has no scale")
        schemes = [group["weights"] for group in groups if isinstance(group.get("weights"), dict)]
        return {key: self._describe(key, schemes) for key in keys}

    def _describe(self, key: str, schemes: list[Json]) -> StoredWeight:
        suffixes = ("", _PACKED, _SCALE, _SHAPE, _ZERO_POINT, _ORDER)
        parts = {suffix: header for suffix in suffixes if (header := self.checkpoint.header_of(key + suffix))}
        if _SCALE not in parts or ("" in parts) == (_PACKED in parts) or (_PACKED in parts and _SHAPE not in parts):
            raise self.inconsistent(f"{key} lacks its codes, its scale or its shape")
        if "" in parts and parts[""].dtype in SCALE_DTYPES:
            raise not_read(self.checkpoint, f"calibrated but not compressed {NAME}", f"{key} is {parts[''].dtype}")
        shape = parts[""].shape if "" in parts else self._recorded_shape(key, parts[_SHAPE])
        fitting = {layer for scheme in schemes if (layer := _fitted(scheme, shape, parts))}
        if not fitting and (unread := next(filter(None, map(_unread_kind, schemes)), None)):
            raise not_read(self.checkpoint, f"{unread} {NAME}", f"{key} fits no other scheme in its {CONFIG}")
        if len(fitting) != 1:
            found = ", ".join(f"weight{suffix} {list(part.shape)} {part.dtype}" for suffix, part in parts.items())
            raise self.inconsistent(
                f"the tensors of {key} ({found}) fit {len(fitting) or 'none'} of the schemes in its {CONFIG} that "
                "qrepack reads, which are integers of 2, 4 or 8 bits and float8"
            )
        layer = fitting.pop()
        if layer.is_reordered:  # Many checkpoints record an order that changes nothing.
            order = self.tensor(key + _ORDER).read()
            if not bool((order == -1).all()) and (order.min() < 0 or int(order.max()) * layer.tile[1] >= shape[1]):
                raise self.inconsistent(f"{key}{_ORDER} names groups that do not exist")
            usual = torch.arange(shape[1], device=CPU) // layer.tile[1]
            layer = layer._replace(is_reordered=bool(order.min() >= 0 and (order != usual).any()))
        if layer.has_zero_points and not layer.is_packed:
            layer = layer._replace(has_zero_points=bool(self.tensor(key + _ZERO_POINT).read().float().any()))
        self._layers[key] = layer
        scheme = _exact_scheme(layer, parts[""].dtype if "" in parts else torch.int8)
        return StoredWeight(tuple(key + suffix for suffix in parts), scheme, layer.shape, parts[_SCALE].dtype)

    def _recorded_shape(self, key: str, header: Header) -> tuple[int, ...]:
        if header not in (((2,), torch.int64), ((2,), torch.int32)):
            raise self.inconsistent(f"{key}{_SHAPE} is not the shape of a matrix")
        return tuple(self.tensor(key + _SHAPE).read().tolist())

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> Lazy:
        layer, scheme, scale = self._layers[key], stored.scheme, self.tensor(key + _SCALE)
        (n, k), codes = layer.shape, self.tensor(key + _PACKED if layer.is_packed else key)
        if isinstance(scheme, str):
            return decoded(scheme, layer.shape, dtype, partial(self._decoder, key, codes))
        if not scheme.codes.is_packed:
            codes = codes.then(partial(_signed_bytes, k), layer.shape, torch.int8) if layer.is_packed else codes
            return LazyWeight.of_bytes(scheme.qtype, codes, scale)
        sides = n * k // layer.tile[1], 1
        data = _plain_nibbles(codes, layer)
        zero_points = LazyTensor.full(sides, 8, torch.uint8)
        if layer.has_zero_points:
            zero_points = self.tensor(key + _ZERO_POINT).then(lambda z: _rows(z, 4, n).view(sides), sides, torch.uint8)
        return LazyWeight(scheme, layer.shape, (data, scale.reshaped(sides), zero_points))

    def _decoder(self, key: str, stored: LazyTensor) -> Callable[[slice], Tensor]:
        (n, k), bits, is_packed, (height, width), has_zero_points, is_reordered = self._layers[key]
        codes, scale = stored.read(), self.tensor(key + _SCALE).read().view(-(-n // height), -1)
        zero_points = torch.full(scale.shape, 2.0 ** (bits - 1) * is_packed, device=CPU)
        if has_zero_points:
            found = self.tensor(key + _ZERO_POINT).read()
            if found.dtype == torch.int32 and is_packed:
                zero_points = _rows(found, bits, n).float()
            else:
                zero_points += found.float().view(scale.shape)
        columns = self.tensor(key + _ORDER).read().long() if is_reordered else torch.arange(k, device=CPU) // width

        def decode(rows: slice) -> Tensor:
            tiles = torch.arange(n, device=CPU)[rows] // height
            values = (_columns(codes[rows], bits, k) if is_packed else codes[rows]).float()
            return (values - zero_points[tiles][:, columns]) * scale[tiles].float()[:, columns]

        return decode

    def other_keys(self) -> list[str]:
        return [key for key in self.checkpoint if key.endswith(_ACTIVATION_KEYS)]

    def why_not_weights_alone(self) -> str | None:
        if any(group.get("input_activations") or group.get("output_activations") for group in self._groups):
            return "its scheme also quantizes activations"
        has_cache = (_settings_in(self.checkpoint) or {}).get("kv_cache_scheme")
        return "its scheme also quantizes the activations in the attention's cache" if has_cache else None

    @classmethod
    def spelled(cls, key: str, weight: LazyWeight) -> dict[str, LazyTensor]:
        """Experts are symmetric, so their readers have no place for zero-points."""
        tensors = super().spelled(key, weight)
        if not is_expert(key):
            return tensors
        headers = {name: tensor.header for name, tensor in tensors.items() if name != key + _ZERO_POINT}

        def make() -> list[Tensor]:
            written = cls.write(key, weight.read())
            return [written[name] for name in headers]

        return dict(zip(headers, together(make, list(headers.values())), strict=True))

    @classmethod
    def write(cls, key: str, weight: Weight) -> dict[str, Tensor]:
        (n, k), bits = weight.shape, weight.packing.bits
        scale = {key + _SCALE: weight.scale.reshape(n, -1)}
        if weight.data.is_floating_point():
            return {key: weight.data, **scale}
        # vLLM runs integer weights without quantized activations only in the packed form.
        tensors = {key + _SHAPE: torch.tensor([n, k], device=CPU), **scale}
        if weight.shift is None:
            return {key + _PACKED: _words(flip_signs(weight.data.contiguous()).view(torch.uint8), bits), **tensors}
        if _has_whole_words(weight.shape) and not weight.data.is_meta:
            words = with_neighbours(weight.data).view(torch.int32).view(n, -1)
        else:
            words = _words(unpacked(weight.data, bits, len(weight.scale)).view(n, k), bits)
        zero_points = _words(weight.shift.view(n, -1).T, bits).T.contiguous()
        return {key + _PACKED: words, key + _ZERO_POINT: zero_points, **tensors}


def _unread_kind(scheme: Json) -> str | None:
    """Name a scheme that the format allows, and that qrepack does not read."""
    bits = scheme.get("num_bits", 8)
    kind = "float" if scheme.get("type") == "float" else "int"
    if type(bits) is int and 0 < bits <= 16 and bits not in ((8,) if kind == "float" else (2, 4, 8)):
        return f"{bits}-bit {kind}"
    if scheme.get("strategy") in ("tensor_group", "attn_head"):
        return str(scheme["strategy"])
    return None


def _fitted(scheme: Json, shape: tuple[int, ...], parts: Mapping[str, Header]) -> _Layer | None:
    """Describe a layer under one of the config's schemes, if its tensors fit that."""
    bits, is_packed = scheme.get("num_bits", 8), _PACKED in parts
    if type(bits) is not int or bits not in (2, 4, 8) or len(shape) != 2 or min(shape) < 1:
        return None
    (n, k), size, block = shape, scheme.get("group_size"), scheme.get("block_structure")
    strategy = scheme.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    tile = {"tensor": [n, k], "channel": [1, k], "group": [1, size], "block": block}.get(str(strategy))
    if not isinstance(tile, list) or len(tile) != 2 or not all(type(side) is int and side > 0 for side in tile):
        return None
    height, width = min(tile[0], n), min(tile[1], k)
    grid, zero_points = (-(-n // height), -(-k // width)), parts.get(_ZERO_POINT)
    grids = [grid, *([(), (1,)] if grid == (1, 1) else [grid[:1]] if grid[1] == 1 else [])]
    if scheme.get("type", "int") == "float":
        has_codes = not is_packed and bits == 8 and parts[""].dtype == torch.float8_e4m3fn
    elif is_packed:
        has_codes = parts[_PACKED] == ((n, -(-k * bits // 32)), torch.int32)
    else:
        has_codes = parts[""].dtype == torch.int8
    if zero_points is None:
        has_offsets = scheme.get("symmetric", True) is True
    elif is_packed and zero_points.dtype == torch.int32:
        has_offsets = height == 1 and zero_points.shape == (-(-n * bits // 32), grid[1])
    else:
        has_offsets = zero_points.shape in grids and (not is_packed or height > 1)
    has_order = _ORDER not in parts or parts[_ORDER] in (((k,), torch.int32), ((k,), torch.int64))
    if not (has_codes and has_offsets and has_order and parts[_SCALE].shape in grids):
        return None
    if parts[_SCALE].dtype not in SCALE_DTYPES:
        return None
    # Codes that are not packed take a byte each, whatever their range.
    return _Layer(
        (n, k), bits if is_packed else 8, is_packed, (height, width), zero_points is not None, _ORDER in parts
    )


def _exact_scheme(layer: _Layer, codes: torch.dtype) -> Scheme | str:
    (n, k), bits, _, (height, width), has_zero_points, is_reordered = layer
    if bits == 8 and width == k and height in (1, n) and not has_zero_points:
        return Scheme(BYTE_QTYPES[codes])
    has_known_groups = width == k or (width in STORED_GROUP_SIZES and k % width == 0)
    if bits == 4 and height == 1 and has_known_groups and not is_reordered:
        return Scheme("qint4", None if width == k else width, has_zero_points=True)
    kind = f"{'float' if codes.is_floating_point else 'int'}{bits} with a scale for each {height} x {width} values"
    return kind + " and zero-points" * has_zero_points + ", reordered" * is_reordered


def _columns(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpack the first `count` unsigned codes of each row."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    codes = torch.stack([(data >> offset) & (2**bits - 1) for offset in range(0, 8, bits)], dim=-1)
    return codes.flatten(1)[:, :count]


def _rows(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpack the first `count` unsigned codes of each column."""
    offsets = torch.arange(0, 32, bits, dtype=torch.int32, device=CPU)[:, None]
    return (words[:, None] >> offsets).to(torch.uint8).bitwise_and_(2**bits - 1).flatten(0, 1)[:count]


def _words(codes: Tensor, bits: int) -> Tensor:
    """Undo `_columns`, for 4 or 8 bits."""
    if spare := -codes.shape[1] % (32 // bits):
        codes = pad(codes, (0, spare))
    data = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return data.contiguous().flatten().view(torch.int32).view(len(codes), -1)


def _signed_bytes(count: int, words: Tensor) -> Tensor:
    return flip_signs(words).view(torch.int8)[:, :count]


def _has_whole_words(shape: Sequence[int]) -> bool:
    """Tell whether 4-bit codes fill their rows of words, and come in two halves of whole rows."""
    return shape[0] % 2 == shape[1] % 8 == 0


def _plain_nibbles(words: LazyTensor, layer: _Layer) -> LazyTensor:
    (n, k), width = layer.shape, layer.tile[1]
    shape = (n * k // width + 1) // 2, width
    if _has_whole_words(layer.shape):
        return LazyTensor(shape, torch.uint8, lambda: read_as_plain(words).view(shape))
    return words.then(lambda found: packed(_columns(found, 4, k).reshape(-1, width), 4), shape, torch.uint8)
