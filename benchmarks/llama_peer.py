"""Llamas of 0.95B and 135M beside llama.cpp's Q8_0 and Q4_0, on the same threads, with their heads quantized.

llama-cpp-python is optional: `pip install '.[peers]'` builds it for this CPU. Its models have random weights in the
same shapes, and so has our larger one. Our smaller one is the real SmolLM2.

llama.cpp runs in a process of its own. With AMX, it crashes in a process in which torch has multiplied too.
"""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy
import torch
from optimum.quanto.nn import QLinear
from torch import nn

import qrepack
from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import medians, seconds_of

from . import Options, flux
from .language_model import HUB_MODEL

_LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 14, "num_attention_heads": 32}
_LARGE |= {"num_key_value_heads": 8, "vocab_size": 49152}
_PEER_TYPES = {"qint8": "Q8_0", "qint4": "Q4_0"}
_PROMPT, _DECODED = 256, 16


def _large_model(qtype: str) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**_LARGE)).to(torch.bfloat16)
    qrepack.requantize(model, flux.random_checkpoint(model, qtype), flux.quantization_map(model, qtype))
    return model.eval()


def _small_model(qtype: str) -> nn.Module:
    from transformers import AutoModelForCausalLM

    options = {"weights": qtype, "dtype": torch.bfloat16, "include": ["*", "lm_head"]}
    return qrepack.from_pretrained(AutoModelForCausalLM, HUB_MODEL, **options)


def _write_gguf(path: Path, config: Any, type_name: str) -> None:
    import gguf

    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    keys = width // heads * config.num_key_value_heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4 * _PROMPT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    kind, random = gguf.GGMLQuantizationType[type_name], numpy.random.default_rng(0)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]

    def add_matrix(name: str, outputs: int, inputs: int) -> None:
        blocks = random.integers(256, size=(outputs, inputs // block_values, block_bytes), dtype=numpy.uint8)
        blocks[..., :2] = numpy.float16([1e-3]).view(numpy.uint8)  # Each block starts with its scale.
        writer.add_tensor(f"{name}.weight", blocks.reshape(outputs, -1), raw_dtype=kind)

    shapes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    norms = ["output_norm"]
    add_matrix("token_embd", config.vocab_size, width)  # It also serves as the head.
    for block in range(config.num_hidden_layers):
        norms += [f"blk.{block}.attn_norm", f"blk.{block}.ffn_norm"]
        for name, shape in shapes.items():
            add_matrix(f"blk.{block}.{name}", *shape)
    for name in norms:
        writer.add_tensor(f"{name}.weight", numpy.ones(width, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Peer:
    """A model in llama.cpp, through the C interface, since the Python classes need a tokenizer."""

    def __init__(self, path: Path, threads: int) -> None:
        import llama_cpp

        self._api, settings = llama_cpp, llama_cpp.llama_context_default_params()
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        settings.n_ctx, settings.n_threads = 2 * _PROMPT, threads
        settings.n_threads_batch = settings.n_threads
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self._context = llama_cpp.llama_init_from_model(self._model, settings)

    def seconds_per_step(self, steps: int, length: int) -> float:
        api, tokens = self._api, (self._api.llama_token * length)(*range(length))
        api.llama_memory_clear(api.llama_get_memory(self._context), False)

        def decode() -> None:
            for _ in range(steps):
                if status := api.llama_decode(self._context, api.llama_batch_get_one(tokens, length)):
                    raise RuntimeError(f"llama_decode returned {status}.")

        return seconds_of(decode) / steps

    def __del__(self) -> None:
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)


_peer_for = lru_cache(maxsize=1)(_Peer)


def _peers_seconds_per_step(path: Path, threads: int, steps: int, length: int) -> float:
    return _peer_for(path, threads).seconds_per_step(steps, length)


def _seconds_per_step(model: nn.Module, steps: int, length: int) -> float:
    """Like llama.cpp, this computes the logits of the last token only, and samples nothing."""
    tokens = torch.arange(length)[None]

    def decode() -> None:
        cache = None
        for _ in range(steps):
            cache = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).past_key_values

    return seconds_of(decode) / steps


def _layers_alone(model: nn.Module) -> Callable[[], float]:
    layers = [module for module in model.modules() if isinstance(module, QLinear)]
    calls = [(layer, torch.randn(1, 1, layer.in_features).bfloat16()) for layer in layers]
    return lambda: seconds_of(lambda: [layer(input) for _ in range(_DECODED) for layer, input in calls]) / _DECODED


def _speeds(what: str, tokens: int, ours: float, theirs: float) -> Row:
    return Row(
        what, f"{tokens / ours:.1f} t/s", f"llama.cpp: {tokens / theirs:.1f} t/s", f"{theirs / ours:.2f}x as fast"
    )


def _compare(name: str, model: nn.Module, path: Path, process: Executor, repeats: int) -> Iterator[Row]:
    def peer(steps: int, length: int) -> float:
        return process.submit(_peers_seconds_per_step, path, torch.get_num_threads(), steps, length).result()

    steps = {"qrepack": partial(_seconds_per_step, model), "peer": peer}
    for step in steps.values():
        step(2, 1)
    decoding = {key: partial(step, _DECODED, 1) for key, step in steps.items()}
    times = medians({**decoding, "layers": _layers_alone(model)}, 2 * repeats + 1)
    yield _speeds(f"{name}, decoding", 1, times["qrepack"], times["peer"])
    yield time_beside(
        f"{name}, its quantized layers for one token", times["layers"], "llama.cpp's token", times["peer"]
    )
    times = medians({key: partial(step, 1, _PROMPT) for key, step in steps.items()}, repeats)
    yield _speeds(f"{name}, a prompt of {_PROMPT} tokens", _PROMPT, times["qrepack"], times["peer"])


@torch.inference_mode()
def run(options: Options) -> Iterator[Row]:
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        yield Row("llama.cpp is left out, since it needs llama-cpp-python and gguf", "", "", "")
        return
    builders = {"SmolLM2-135M": _small_model, "a Llama of 0.95B": _large_model}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for (name, build), (qtype, type_name) in product(builders.items(), _PEER_TYPES.items()):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                model, path = build(qtype), Path(folder, "model.gguf")
                _write_gguf(path, model.config, type_name)
                yield from _compare(f"{name}, {qtype}", model, path, process, options.repeats)
                del model
