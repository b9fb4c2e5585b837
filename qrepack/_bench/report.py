"""A benchmark's results as a table and as a chart."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import QRepackError

_COLOURS = {"floor": "#9aa0a6", "qrepack": "#1a73e8"}
_PEER_COLOUR = "#e8710a"
_MEANINGS = {
    "load": "The floor reads the files and copies each tensor.",
    "move": "From the CPU to the device and back. The floor copies each tensor twice.",
    "save": "Flushed to the disk. The floor writes the same tensors.",
    "offload": "Each layer is fetched, runs on one token and is dropped. The floor only copies each tensor once.",
}


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _cells(result: dict[str, Any], floor: dict[str, Any]) -> list[str]:
    if failure := result["failure"]:
        return [failure.partition(":")[0], *[""] * 5]
    runs, peaks = len(result["seconds"]), result["peak_bytes"]
    memory = " + ".join(f"{size / 1e9:.2f} GB" + (" GPU" if place == "device" else "") for place, size in peaks.items())
    spread, ratio = f"{result['spread']:.0%}" if runs > 1 else "", result["median"] / floor["median"]
    return [duration(result["median"]), spread, str(runs), f"{result['gb_per_s']:.2f}", f"{ratio:.2f}x", memory]


def lines_of(report: dict[str, Any]) -> Iterator[str]:
    results = report["results"]
    yield f"{report['subject']}: {report['bytes'] / 1e9:.2f} GB, {report['layers']} quantized layers"
    setting = f"device {report['device']}, torch {report['versions']['torch']}, {report['cache']} page cache"
    yield f"{report['hardware']}, {setting}\n"
    floors = {result["step"]: result for result in results if result["contender"] == "floor"}
    rows = [["step", "", "median", "spread", "runs", "GB/s", "vs floor", "peak memory"]]
    for result in results:
        step = result["step"] if result["contender"] == "floor" else ""
        rows.append([step, result["contender"], *_cells(result, floors[result["step"]])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            cell.ljust(widths[n]) if n < 2 else cell.rjust(widths[n]) for n, cell in enumerate(row)
        ).rstrip()
    yield ""
    for result in results:
        if phases := result.get("phases"):
            shares = ", ".join(
                f"{phase} {share:.0%}" for phase, share in sorted(phases.items(), key=lambda item: -item[1])
            )
            yield f"{result['contender']}'s load: {shares}."
        if ":" in (result["failure"] or ""):
            yield f"{result['contender']}'s {result['step']} {result['failure']}"
    yield ""
    yield from (f"{step}: {_MEANINGS[step]}" for step in floors)
    if report["device"] == "cpu" and floors.keys() & {"move", "offload"}:
        yield "On the CPU alone, moves and offloading copy within host memory, and repack as for another device."
    if report["guessed_shapes"]:
        yield f"The checkpoint gives only the size of {report['guessed_shapes']} layers, so their shapes are guessed."
    yield report["agreement"]


def new_figure(path: Path) -> Any:
    """Called before the benchmark, so that a chart that cannot be drawn costs no wait."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise QRepackError("--plot needs matplotlib. Run `pip install matplotlib`.") from error
    figure = Figure(layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise QRepackError(f"Cannot draw a chart into {path}. Name a .png, .svg or .pdf file.")
    return figure


def plot(report: dict[str, Any], figure: Any, path: Path) -> None:
    steps = list(dict.fromkeys(result["step"] for result in report["results"]))
    figure.set_size_inches(7.5, 0.7 + 0.4 * len(report["results"]) + 0.15 * len(steps))
    figure.suptitle(
        f"{report['subject']} ({report['bytes'] / 1e9:.1f} GB)\n{report['hardware']}, shorter is faster", size=10
    )
    for axes, step in zip(figure.subplots(len(steps), squeeze=False)[:, 0], steps, strict=True):
        results = [result for result in report["results"] if result["step"] == step]
        for row, result in enumerate(results):
            failure = (result["failure"] or "").partition(":")[0]
            length = float(failure.split()[1]) if failure.startswith("over") else result.get("median", 0)
            colour = _COLOURS.get(result["contender"], _PEER_COLOUR)
            bars = axes.barh(row, length, color=colour, hatch="//" if failure else "", edgecolor="white")
            axes.bar_label(bars, [failure or duration(length)], padding=4)
        axes.set(yticks=range(len(results)), yticklabels=[result["contender"] for result in results], xticks=[])
        axes.set_title(step, loc="left", size=10, weight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
