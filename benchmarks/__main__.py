import argparse
import sys
from pathlib import Path

import torch

from qrepack._bench.report import hardware
from qrepack._bench.rows import Row
from qrepack._bench.timing import in_new_process

from . import Options, print_rows

_SCENARIOS = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef run(" in path.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="qrepack beside quanto and plain copies")
    parser.add_argument("--scale", type=float, default=0.1, help="share of FLUX's blocks; 1 is 6.3 GB (default 0.1)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each slow step (default 3)")
    parser.add_argument("--only", action="append", choices=_SCENARIOS, help="run one scenario; may be repeated")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.scale <= 0 or arguments.repeats < 1:
        parser.error("--scale and --repeats must be positive")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")

    device = torch.device("cuda:0" if arguments.device == "cuda" else "cpu")
    options, status = Options(device, arguments.scale, arguments.repeats), 0
    print(f"torch {torch.__version__}, {hardware(device)}\n")
    print(Row("what", "qrepack", "beside", "ratio"), Row(*["---"] * 4), sep="\n", flush=True)
    for scenario in arguments.only or _SCENARIOS:
        try:  # Scenarios tune the allocator and patch libraries, so each gets a process of its own.
            if not in_new_process(print_rows, scenario, options) and arguments.only:
                parser.error(f"{scenario} does not run on {arguments.device}")
        except ChildProcessError as error:
            print(f"{scenario} failed: {error.strerror}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
