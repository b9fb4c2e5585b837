"""Checkpoints in other tools' formats, written by those tools' own code."""

import json

import pytest
import torch
from torch import nn

from .checkpoints import write_weights


def net(dtype=torch.bfloat16, device=None):
    layers = nn.Linear(256, 512), nn.LayerNorm(512), nn.Linear(512, 256, bias=False), nn.Linear(256, 6)
    return nn.Sequential(*layers).to(device, dtype)


def declaration(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


COMFY_KINDS = {
    "int8": ("int8_tensorwise", {}),
    "int8 by row": ("int8_tensorwise", {"per_channel": True}),
    "rotated": ("int8_tensorwise", {"per_channel": True, "convrot": True}),
    "e4m3": ("float8_e4m3fn", {"dtype": torch.float8_e4m3fn}),
    "e5m2": ("float8_e5m2", {"dtype": torch.float8_e5m2}),
}


def comfy_state(state, layers, kind="int8 by row"):
    """Return a state dict with these layers quantized by comfy-kitchen, and the one that it decodes that to."""
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    name, options = COMFY_KINDS[kind]
    layout = kitchen.TensorWiseINT8Layout if name.startswith("int8") else kitchen.TensorCoreFP8Layout
    stored, values = dict(state), dict(state)
    for layer in layers:
        codes, params = layout.quantize(state[f"{layer}.weight"], **options)
        stored |= {f"{layer}.weight{suffix}": part for suffix, part in layout.state_dict_tensors(codes, params).items()}
        stored[f"{layer}.comfy_quant"] = declaration(format=name, **{"convrot": True} if kind == "rotated" else {})
        values[f"{layer}.weight"] = layout.dequantize(codes, params)
    return stored, values


def write_comfy(path, state, layers=("0", "2"), kind="int8 by row"):
    stored, values = comfy_state(state, layers, kind)
    write_weights(path, stored)
    return stored, values


def write_gguf(path, state, layers=("0", "2"), kind="Q8_0", reshaped=()):
    """Return the values that the gguf package decodes the file to."""
    gguf = pytest.importorskip("gguf")
    writer, values, qtype = gguf.GGUFWriter(path, "flux"), {}, gguf.GGMLQuantizationType[kind]
    for key, tensor in state.items():
        array = tensor.float().numpy()
        if key in reshaped:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(array.shape))
            array = array.reshape(-1, 256)
        if key.removesuffix(".weight") in layers:
            writer.add_tensor(key, blocks := gguf.quantize(array, qtype), raw_dtype=qtype)
            array = gguf.dequantize(blocks, qtype)
        else:
            writer.add_tensor(key, array)
        values[key] = torch.from_numpy(array).view(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def write_compressed(folder, model, weights, activations=None, format=None):
    """Quantize a model of transformers in place, save it, and return the values that the library decodes."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    values = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            scheme, weight = module.quantization_scheme.weights, module.weight.data
            rows, columns = [*module.weight_scale.shape, 1][:2]
            tiles = weight.view(rows, len(weight) // rows, columns, -1)
            scale, zero_point = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme)
            module.weight_scale.data.copy_(scale.view(module.weight_scale.shape))
            if (stored := getattr(module, "weight_zero_point", None)) is not None:
                stored.data.copy_(zero_point.view(stored.shape))
            values[f"{name}.weight"] = fake_quantize(weight, module.weight_scale.data, stored, scheme)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return values


def values_in(model):
    return {
        key: tensor.dequantize() if hasattr(tensor, "qtype") else tensor for key, tensor in model.named_parameters()
    }


def assert_values(model, expected, tolerance=0.0):
    for key, found in values_in(model).items():
        wanted = expected[key].to(found.dtype).double()
        assert float((found.double() - wanted).norm()) <= tolerance * float(wanted.norm()), key


def qtypes_in(model):
    return {name: module.weight.qtype.name for name, module in model.named_modules() if hasattr(module, "qweight")}
