"""Presents the results of `qrepack bench`: as a table, as JSON and as a chart."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from .._errors import QRepackError
from .measure import Result, Settings
from .subject import Subject

_ROW = "{:13}{:14}{:>10}{:>8}{:>6}{:>7}{:>11}{:2} {}"
_COLOURS = {"floor": "#9aa0a6", "quanto": "#e8710a", "qrepack": "#1a73e8"}
_MEANINGS = {
    "quantize": "From the float checkpoint to a quantized model. The floor reads its files and copies each tensor.",
    "load": "The floor reads the files and copies each tensor.",
    "forward 1": "Linear layers run on one row, as in decoding. The floor is torch's dense layer in the same dtype.",
    "forward 512": "Some of the layers run on 512 rows, as for a prompt or an image. The floor is the same.",
    "move": "From the CPU to the device and back. The floor copies each tensor twice.",
    "save": "Flushed to the disk. The floor writes the same tensors.",
    "offload": "Each layer is fetched, runs on one token and is dropped. The floor only copies its tensors.",
}


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def hardware(device: torch.device) -> str:
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        name = info.read_text().partition("model name")[2].partition("\n")[0].strip(" \t:") or name
    cpu = f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return f"{torch.cuda.get_device_name(device)}, {cpu}" if device.type == "cuda" else cpu


@dataclass
class Report:
    subject: Subject
    settings: Settings
    results: list[Result] = field(default_factory=list)
    has_noisy_ratio: bool = False

    def heading(self) -> Iterator[str]:
        device, cache = self.settings.device, "warm" if self.settings.is_warm else "cold"
        size = f"{self.subject.nbytes / 1e9:.2f} GB"
        size += f" from {floats.nbytes / 1e9:.2f} GB of floats" if (floats := self.subject.floats) else ""
        yield f"\n{self.subject.name}: {size}, {len(self.subject.layers)} quantized layers"
        yield f"{hardware(device)}, device {device}, torch {version('torch')}, {cache} page cache\n"
        yield _ROW.format("step", "", "median", "spread", "runs", "GB/s", "vs floor", "", "peak memory")

    def add(self, results: dict[str, Result]) -> Iterator[str]:
        """Records one step's results, and yields their rows of the table."""
        self.results += results.values()
        for name, result in results.items():
            yield self._row(result.step if name == "floor" else "", name, result, results["floor"])
            if seconds := result.seconds_less_matmuls:
                yield self._row("", " less matmuls", result._replace(seconds=seconds, peak_bytes={}), results["floor"])

    def _row(self, step: str, name: str, result: Result, floor: Result) -> str:
        mark = "?" if floor.is_noisy or (not result.failure and result.is_noisy) else ""
        if result.failure:
            at_least = f">{result.stopped_after / floor.median:.0f}x" if result.stopped_after else ""
            cells = [result.failure.partition(":")[0], "", "", "", at_least, at_least and mark, ""]
        else:
            runs, ratio = len(result.seconds), f"{result.median / floor.median:.2f}x"
            peaks = (f"{size / 1e9:.2f} GB{' GPU' * (at == 'device')}" for at, size in result.peak_bytes.items())
            spread, rate = f"{result.spread:.0%}" if runs > 1 else "", result.nbytes / result.median / 1e9
            cells = [
                duration(result.median),
                spread,
                str(runs),
                "" if "forward" in result.step else f"{rate:.2f}",
                ratio,
                mark,
                " + ".join(peaks),
            ]
        self.has_noisy_ratio |= "?" in cells
        return _ROW.format(step, name, *cells).rstrip()

    def footnotes(self) -> Iterator[str]:
        if self.has_noisy_ratio:
            yield "? The runs behind this ratio differ too much to trust it. Close other programs, or raise --repeats."
        for result in self.results:
            if phases := sorted(result.phases.items(), key=lambda item: -item[1]):
                yield f"{result.contender}'s load: {', '.join(f'{phase} {share:.0%}' for phase, share in phases)}."
            if ":" in (result.failure or ""):
                yield f"{result.contender}'s {result.step} {result.failure}"
        steps = [result.step for result in self.results if result.contender == "floor"]
        yield from ("", *(f"{step}: {_MEANINGS[step]}" for step in steps))
        if self.settings.device.type == "cpu" and {"move", "offload"} & {*steps}:
            yield "On the CPU alone, moves and offloading copy within host memory, and repack as for another device."
        if count := self.subject.guessed_shapes:
            yield f"The checkpoint gives only the size of {count} layers, so their shapes are guessed."
        yield self._agreement()

    def _agreement(self) -> str:
        verdict = "Every tensor that qrepack copied or repacked has the checkpoint's bits."
        return " ".join([verdict, *(result.agreement for result in self.results if result.agreement)])

    def as_json(self) -> dict[str, object]:
        def summary(result: Result) -> dict[str, object]:
            if result.failure:
                return {"step": result.step, "contender": result.contender, "failure": result.failure}
            figures = {"median": result.median, "spread": result.spread, "is_noisy": result.is_noisy}
            return result._asdict() | figures | {"gb_per_s": result.nbytes / result.median / 1e9}

        return {
            "subject": self.subject.name,
            "bytes": self.subject.nbytes,
            "layers": len(self.subject.layers),
            "guessed_shapes": self.subject.guessed_shapes,
            "device": str(self.settings.device),
            "hardware": hardware(self.settings.device),
            "cache": "warm" if self.settings.is_warm else "cold",
            "versions": {name: version(name) for name in ("torch", "optimum-quanto", "safetensors")},
            "agreement": self._agreement(),
            "results": [*map(summary, self.results)],
        }

    def plot(self, figure: Any, path: Path) -> None:
        steps = {step: [*results] for step, results in groupby(self.results, attrgetter("step"))}
        figure.set_size_inches(7.5, 0.7 + 0.4 * len(self.results) + 0.15 * len(steps))
        title = f"{self.subject.name} ({self.subject.nbytes / 1e9:.1f} GB)\n{hardware(self.settings.device)}"
        figure.suptitle(f"{title}, shorter is faster", size=10)
        for axes, (step, results) in zip(figure.subplots(len(steps), squeeze=False)[:, 0], steps.items(), strict=True):
            for result in results:
                name, failure = result.contender, (result.failure or "").partition(":")[0]
                length = result.stopped_after if failure else result.median
                bars = axes.barh(name, length, color=_COLOURS[name], hatch="//" if failure else "", edgecolor="white")
                axes.bar_label(bars, [failure or duration(length)], padding=4)
            axes.set(xticks=[], xmargin=0.15, ylim=(len(results) - 0.5, -0.5))
            axes.set_title(step, loc="left", size=10, weight="bold")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, dpi=110)


def new_figure(path: Path) -> Any:
    """Make an empty figure. It is called before the timing, so that a chart that cannot be drawn fails at once."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise QRepackError("--plot needs matplotlib. Run `pip install matplotlib`.") from error
    figure = Figure(layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise QRepackError(f"Cannot draw a chart into {path}. Name a .png, .svg or .pdf file.")
    return figure
