import argparse
import sys
from collections.abc import Sequence

import qrepack


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qrepack", description=qrepack.__doc__)
    parser.add_argument("--version", action="version", version=f"qrepack {qrepack.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    summary = "quantize a small model, reload it with quanto and with qrepack, and compare outputs and times"
    commands.add_parser("bench", help=summary, description=summary)
    if parser.parse_args(arguments).command is None:
        parser.print_help()
        return 0

    from .bench import bench  # Imports torch, which takes seconds.

    try:
        bench()
    except qrepack.QRepackError as error:
        print(f"qrepack: {error}", file=sys.stderr)
        return 1
    return 0
