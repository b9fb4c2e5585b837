import argparse
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import qrepack

from .early_checks import check_paths, unreadable_report
from .spellings import DTYPES_HELP, QTYPES_HELP, dtype, qtype, weights_setting

_SUMMARIES = {
    "quantize": "write a quantized copy of a float checkpoint, without ever holding the model in memory",
    "convert": "write a checkpoint in another format, exactly or quantized again, a few tensors at a time",
    "bench": "time quantizing, loads, forwards, moves, saves and offloading beside quanto and plain copies",
    "compare": "run a quantized model beside its float one, and show the sizes, the loss and the costliest layers",
    "inspect": "show a checkpoint's qtypes and sizes, and the layout that each device would give its layers",
    "verify": "check a checkpoint's index, map, shapes and scales, and exit with 1 on a fault",
    "doctor": "show the versions, and whether the CPU and CUDA kernels work here",
}
_SOURCE = "a checkpoint's file, folder, index or hub id"


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (number := kind(text)) < float("inf"):
            raise ValueError(text)
        return number

    return positive


def _add_source_options(command: argparse.ArgumentParser, source: str = "SOURCE", *, has_map: bool = True) -> None:
    group = command.add_argument_group(f"finding {source}'s files")
    if has_map:
        group.add_argument("--quantization-map", metavar="FILE", help="by default it is found beside the weights")
    group.add_argument("--subfolder", help=f"a folder inside {source}, such as 'transformer'")
    group.add_argument("--variant", help="such as 'fp16', for model.fp16.safetensors")
    group.add_argument("--revision", help="a branch, tag or commit on the hub")


def _add_bench_options(command: argparse.ArgumentParser) -> None:
    subject = command.add_mutually_exclusive_group()
    subject.add_argument(
        "source", metavar="SOURCE", nargs="?", help=f"{_SOURCE}, float or quantized (default: a small model)"
    )
    subject.add_argument(
        "--preset", choices=["flux", "t5-xxl", "llama-8b"], help="a generated checkpoint of that shape"
    )
    add = command.add_argument
    add("--scale", type=_positive(float), help="the share of the preset's blocks (default: 0.1)")
    add("--qtype", type=qtype, help="without SOURCE (default: qint4)")
    add("--weights", type=qtype, metavar="QTYPE", help="the qtype for a float SOURCE (default: qint8)")
    add("--device", default="cpu", help="such as cuda or cuda:1 (default: cpu)")
    add("--cache", choices=["warm", "cold"], default="warm", help="the page cache before a load (default: warm)")
    add(
        "--only",
        action="append",
        default=[],
        choices=["quantize", "load", "forward", "move", "save", "offload"],
        help="one step; may be repeated",
    )
    add("--repeats", type=_positive(int), default=3, metavar="N", help="runs of each step (default: 3)")
    add(
        "--time-limit",
        type=_positive(float),
        metavar="SECONDS",
        help="for a step of quanto's (default: 30, and 2 to 5 for the default model)",
    )
    add("--work-dir", metavar="FOLDER", help="where to write checkpoints (default: the temporary folder)")
    _add_result_options(command)


def _add_result_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--json", type=Path, metavar="FILE", help="write the results there too")
    add("--plot", type=Path, metavar="FILE", help="draw a chart, as .png, .svg or .pdf; needs matplotlib")


def _add_running_options(add: Callable[..., object]) -> None:
    add("--tokens", type=_positive(int), default=4096, metavar="N", help="how much of the text (default: 4096)")
    add("--context", type=_positive(int), default=512, metavar="N", help="tokens in one call (default: 512)")
    add("--steps", type=_positive(int), default=20, metavar="N", help="a pipeline's denoising steps (default: 20)")
    add("--device", default="cpu", help="such as cuda or cuda:1 (default: cpu)")


def _add_calibration_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("calibrating, which runs the model and loses less").add_argument
    add(
        "--calibrate",
        type=Path,
        metavar="FILE",
        help="text, a pipeline's prompts, or a safetensors file with one call's arguments",
    )
    add("--max-size", metavar="SIZE", help="that the model must fit, such as 4GB (default: that of plain --weights)")
    add("--save-recipe", type=Path, metavar="FILE", help="keep the result there, for a later --weights FILE")
    _add_running_options(add)


def _add_compare_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("reference", metavar="FLOAT", help="the folder or hub id of the float model or pipeline, or of a qint8 one")
    add("source", metavar="QUANTIZED", help="that of the quantized one")
    samples = command.add_mutually_exclusive_group()
    samples.add_argument("--text", type=Path, metavar="FILE", help="text, or for a pipeline a prompt on each line")
    samples.add_argument(
        "--samples", type=Path, nargs="+", metavar="FILE", help="safetensors files, each with one call's arguments"
    )
    _add_running_options(add)
    add("--dtype", type=dtype, help=f"in which both run: {DTYPES_HELP} (default: each one's own)")
    add("--no-layers", dest="rank_layers", action="store_false", help="save the time and memory of ranking the layers")
    _add_result_options(command)
    _add_source_options(command, "FLOAT", has_map=False)


def _add_convert_options(command: argparse.ArgumentParser, *, needs_weights: bool) -> None:
    add = command.add_argument
    add("source", metavar="SOURCE", help=f"{_SOURCE}, or a pipeline's")
    add("destination", metavar="DESTINATION", help="a folder, or for comfy a .safetensors file")
    add("--to", default="quanto", choices=["quanto", "compressed-tensors", "comfy", "float"], help="(default: quanto)")
    add(
        "--weights",
        action="append",
        required=needs_weights,
        type=weights_setting,
        metavar="[PATTERN=]QTYPE",
        help=f"{QTYPES_HELP}; may be repeated, and a layer gets its first match; or a recipe's file",
    )
    add("--group-size", type=int, choices=[32, 64, 128], help="of qint4 and qint2 (default: 128 where the rows allow)")
    add("--include", action="extend", nargs="+", metavar="PATTERN", help="with --weights, the layers to quantize")
    add("--exclude", action="extend", nargs="+", metavar="PATTERN", help="with --weights, layers to leave float")
    add("--merge", action="append", metavar="ADAPTER[:STRENGTH]", help="PEFT's folder or a LoRA file; may be repeated")
    add("--dtype", type=dtype, help=f"of the floats: {DTYPES_HELP} (default: the checkpoint's)")
    add("--config", metavar="FOLDER", help="or hub id with a single file's config, to give it diffusers' names")
    add("--max-shard-size", default="5GB", metavar="SIZE", help="of one file (default: 5GB)")
    add("--overwrite", action="store_true", help="allow the source or a float checkpoint to be replaced")
    add("--no-checksums", dest="checksums", action="store_false", help="take a file that was edited on purpose")
    _add_source_options(command)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qrepack", description=qrepack.__doc__)
    parser.add_argument("--version", action="version", version=f"qrepack {qrepack.__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands = {name: subparsers.add_parser(name, help=text, description=text) for name, text in _SUMMARIES.items()}
    _add_bench_options(commands["bench"])
    _add_convert_options(commands["quantize"], needs_weights=True)
    _add_calibration_options(commands["quantize"])
    _add_convert_options(commands["convert"], needs_weights=False)
    _add_compare_options(commands["compare"])
    for name in ("inspect", "verify"):
        commands[name].add_argument("source", metavar="SOURCE", help=_SOURCE)
        commands[name].add_argument("--json", action="store_true", help="print JSON, with every layer and fault")
    for name in ("bench", "inspect", "verify"):
        _add_source_options(commands[name])
    return parser


def _run(options: argparse.Namespace) -> int:
    try:
        check_paths(options)
    except qrepack.CheckpointError as error:
        if options.command != "verify" or not options.json:
            raise
        print(json.dumps(unreadable_report(options.source, error), indent=2))
        return 1
    # The commands import torch, which takes seconds.
    if "torch" not in sys.modules:
        print("Importing torch ...", file=sys.stderr, flush=True)
    if options.command == "doctor":
        from .doctor import doctor

        return doctor()
    if options.command == "bench":
        from .bench import bench

        return bench(options)
    if options.command == "compare":
        from .compare import compare

        return compare(options)
    from .checkpoints import convert, inspect, quantize, verify

    commands = {"convert": convert, "inspect": inspect, "quantize": quantize, "verify": verify}
    return commands[options.command](options)


def _say(message: object, *_: object, **__: object) -> None:
    print("qrepack:", *str(message).split(), file=sys.stderr)


def _parse_and_run(arguments: Sequence[str] | None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.print_help()
        return 0
    if options.command == "bench" and ((options.scale and not options.preset) or (options.qtype and options.source)):
        parser.error("bench takes --scale only with --preset, and --qtype only without SOURCE (a float one: --weights)")
    if options.command == "bench" and options.weights and not options.source:
        parser.error("bench takes --weights only with a float SOURCE. Without one, use --qtype")
    with warnings.catch_warnings():
        warnings.showwarning = _say
        return _run(options)


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError as error:
        sys.stdout = None  # Otherwise Python tries again as it exits, and complains at length.
        if isinstance(error, BrokenPipeError):
            raise
        raise qrepack.QRepackError(f"Cannot write the output: {error}.") from error


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _parse_and_run(arguments)
        finally:
            _flush()
    except BrokenPipeError:  # As after `| head`.
        return 1
    except (qrepack.QRepackError, OSError) as error:
        _say(error)
        return 1
    except KeyboardInterrupt:
        return 130
