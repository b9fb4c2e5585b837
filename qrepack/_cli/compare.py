"""`qrepack compare`."""

import math
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .._bench.report import new_figure
from .._errors import QRepackError
from .._files.file_names import PIPELINE_INDEX
from .._files.json_files import write_json
from .._files.sources import HubOptions, Source
from .._formats.checkpoint import Checkpoint
from .._libraries.configs import Json
from .._load.adapters import base_and_adapter
from .._load.pipelines import SavedPipeline
from .._quality.compare import Comparison
from .._quality.compare import compare as compare_models
from .._runtime.devices import resolve_device
from .._sizes import format_size
from .running import load_to_run, samples_for

_PLOTTED_LAYERS = 12
_GREY, _BLUE = "#9aa0a6", "#1a73e8"


def compare(options: Namespace) -> int:
    device = resolve_device(options.device)
    figure = options.plot and new_figure(options.plot)
    sources = [Source(options.reference, options.subfolder, HubOptions(options.revision)), Source(options.source)]
    reference = load_to_run(sources[0], variant=options.variant, dtype=options.dtype, device=device)
    samples = samples_for(reference, sources, options)
    model = load_to_run(sources[1], variant=None, dtype=options.dtype, device=device)
    if type(model).__name__ != type(reference).__name__:
        raise QRepackError(
            f"{sources[0]} is a {type(reference).__name__}, and {sources[1]} a {type(model).__name__}. Name two forms "
            "of one model."
        )
    try:
        comparison = compare_models(reference, model, samples, rank_layers=options.rank_layers)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:  # Any model's code may run here.
        raise QRepackError(f"The models cannot run these samples ({type(error).__name__}: {error}).") from error
    if options.dtype is not None:  # That is only how the models ran, and says nothing of what quantizing saved.
        reference_bytes = _stored_bytes(sources[0], options.variant)
        comparison = replace(comparison, reference_bytes=reference_bytes, bytes=_stored_bytes(sources[1]))
    print(f"{sources[0]} -> {sources[1]}", comparison, sep="\n")
    if options.json:
        write_json(options.json, {"reference": str(sources[0]), "model": str(sources[1]), **_as_json(comparison)})
    if options.plot:
        _plot(comparison, str(sources[1]), figure, options.plot)
    return 0


def _stored_bytes(source: Source, variant: str | None = None) -> int:
    if PIPELINE_INDEX in source.names():
        pipeline = SavedPipeline(source, variant)
        return sum(checkpoint.nbytes for checkpoint in filter(None, map(pipeline.checkpoint, pipeline.classes)))
    base, _ = base_and_adapter(source)
    return Checkpoint(base.locate(variant)).nbytes


def _as_json(comparison: Comparison) -> Json:
    figures = {"measure": comparison.measure, **asdict(comparison)}
    figures["layers"] = [layer._asdict() for layer in comparison.layers]
    # JSON has no infinity.
    return {name: str(value) if value in (math.inf, -math.inf) else value for name, value in figures.items()}


def _plot(comparison: Comparison, title: str, figure: Any, path: Path) -> None:
    layers = comparison.layers[:_PLOTTED_LAYERS]
    figure.set_size_inches(7.5, 1.8 + 0.3 * len(layers))
    figure.suptitle(f"{title}\n{comparison.measure} {comparison.divergence:.4g}", size=10)
    heights = [2, len(layers)] if layers else [2]
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    sizes = {"reference": comparison.reference_bytes, "quantized": comparison.bytes}
    _draw_bars(panels[0], "size", sizes, list(map(format_size, sizes.values())), [_GREY, _BLUE])
    if layers:
        shares = {layer.name: layer.share for layer in layers}
        labels = [f"{share:.1%}" for share in shares.values()]
        _draw_bars(panels[1], f"the costliest layers, by {comparison.layers_ranked_by}", shares, labels, [_BLUE])
    figure.savefig(path, dpi=110)


def _draw_bars(axes: Any, title: str, lengths: dict[str, Any], labels: list[str], colours: list[str]) -> None:
    bars = axes.barh(list(lengths), list(lengths.values()), color=colours)
    axes.bar_label(bars, labels, padding=4)
    axes.set(xticks=[], xmargin=0.15, ylim=(len(lengths) - 0.5, -0.5))
    axes.set_title(title, loc="left", size=10, weight="bold")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
