import argparse
import sys
import warnings
from collections.abc import Sequence

import qrepack

_SUMMARIES = {
    "bench": "quantize a small model, reload it with quanto and with qrepack, and compare outputs and times",
    "inspect": "show a checkpoint's qtypes and sizes, and the layout that each device would give its layers",
    "verify": "check a checkpoint's index, map, shapes and scales, and exit with 1 on a fault",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qrepack", description=qrepack.__doc__)
    parser.add_argument("--version", action="version", version=f"qrepack {qrepack.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in _SUMMARIES.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name != "bench":
            command.add_argument("source", metavar="SOURCE", help="a file, a folder, an index or a hub id")
            command.add_argument("--json", action="store_true", help="print JSON, with every layer and fault")
            command.add_argument("--quantization-map", metavar="FILE", help="by default it is found beside the weights")
            command.add_argument("--subfolder", help="a folder inside SOURCE, such as 'transformer'")
            command.add_argument("--variant", help="such as 'fp16', for model.fp16.safetensors")
            command.add_argument("--revision", help="a branch, tag or commit on the hub")
    return parser


def _run(options: argparse.Namespace) -> int:
    # These import torch, which takes seconds.
    if options.command == "bench":
        from .bench import bench

        bench()
        return 0
    from .checkpoints import inspect, verify

    return inspect(options) if options.command == "inspect" else verify(options)


def _say(message: object, *_: object, **__: object) -> None:
    print("qrepack:", *str(message).split(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command is None:
        parser.print_help()
        return 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _say
            return _run(options)
    except qrepack.QRepackError as error:
        _say(error)
        return 1
    except BrokenPipeError:  # As after `| head`.
        sys.stdout = None
        return 1
