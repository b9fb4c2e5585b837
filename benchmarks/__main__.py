import argparse

import torch

from qrepack._bench.measure import hardware

from . import checkpoints, forward, gpu, kernels, load, move, offload, packers, process, training
from .measuring import print_table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="qrepack beside quanto and plain copies")
    parser.add_argument("--scale", type=float, default=0.1, help="share of FLUX's blocks; 1 is 6.3 GB (default 0.1)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each slow step (default 3)")
    parser.add_argument(
        "--only",
        choices=[
            "load",
            "checkpoints",
            "move",
            "forward",
            "training",
            "process",
            "packers",
            "offload",
            "kernels",
            "models",
        ],
        help="run one group",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.scale <= 0 or options.repeats < 1:
        parser.error("--scale and --repeats must be positive")

    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("there is no CUDA device")
        device = torch.device("cuda", torch.cuda.current_device())
        groups = {"models": lambda: gpu.run(device, options.scale, options.repeats)}
    else:
        device = torch.device("cpu")
        groups = {
            "load": lambda: load.run(options.scale, options.repeats),
            "checkpoints": lambda: checkpoints.run(options.scale, options.repeats),
            "training": training.run,
            "process": lambda: process.run(options.repeats),
            "packers": packers.run,
            "forward": forward.run,
            "move": lambda: move.run(options.scale, options.repeats),
        }
    tokens = (16, 1024) if device.type == "cuda" else (16,)
    groups["offload"] = lambda: offload.run(device, options.scale, options.repeats, tokens)
    groups["kernels"] = lambda: kernels.run(device)
    if options.only not in (None, *groups):
        parser.error(f"the groups for {options.device} are {list(groups)}")
    print(f"torch {torch.__version__}, {hardware(device)}\n")
    print_table([row for name, run in groups.items() if options.only in (None, name) for row in run()])


if __name__ == "__main__":
    main()
