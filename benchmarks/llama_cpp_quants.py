"""Quantizes a Llama with llama.cpp's own programs and an importance matrix, and reads the result back as floats."""

import copy
import json
import shutil
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from .scoring import CALIBRATION_TOKENS, CONTEXT, reference_text

_PROGRAMS = ("llama-imatrix", "llama-quantize")
_TYPES = ("Q4_0", "IQ4_NL", "Q4_K_M")


def is_installed() -> bool:
    return all(map(shutil.which, _PROGRAMS)) and find_spec("gguf") is not None


def quantized_models(model: Any, tokenizer: Any) -> Iterator[tuple[str, int, Any]]:
    """Yield each type's name, the bytes of its tensors, and a copy of the model with its values."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    rounded = copy.deepcopy(model)
    parameters = {names.get_name(key, try_suffixes=[".weight"]): value for key, value in rounded.named_parameters()}
    threads = str(torch.get_num_threads())
    with TemporaryDirectory() as folder:
        floats, text, matrix, result = (Path(folder, name) for name in ("f.gguf", "text", "i.gguf", "q.gguf"))
        _write_gguf(floats, parameters, model.config, tokenizer)
        text.write_text(reference_text(), encoding="utf-8")
        chunks = ["-c", str(CONTEXT), "--chunks", str(CALIBRATION_TOKENS // CONTEXT), "--no-ppl"]
        _run("llama-imatrix", "-m", floats, "-f", text, "-o", matrix, "-t", threads, *chunks)
        for kind in _TYPES:
            _run("llama-quantize", "--imatrix", matrix, floats, result, kind, threads)
            tensors = gguf.GGUFReader(result).tensors
            for tensor in tensors:
                values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                parameter = parameters[tensor.name]
                parameter.data[_row_order(tensor.name, len(parameter), model.config)] = values.to(parameter.dtype)
            yield kind, sum(int(tensor.n_bytes) for tensor in tensors), rounded


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)


def _row_order(name: str, rows: int, config: Any) -> torch.Tensor:
    """llama.cpp's rotary embedding pairs neighbouring rows, where transformers' pairs the halves of a head."""
    order = torch.arange(rows)
    if not name.endswith(("attn_q.weight", "attn_k.weight")):
        return order
    return order.view(-1, 2, config.head_dim // 2).transpose(1, 2).flatten()


def _write_gguf(path: Path, parameters: dict[Any, Any], config: Any, tokenizer: Any) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base((getattr(config, "rope_parameters", None) or vars(config))["rope_theta"])
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in vocabulary["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    for name, parameter in parameters.items():
        writer.add_tensor(name, parameter.detach()[_row_order(name, len(parameter), config)].float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
