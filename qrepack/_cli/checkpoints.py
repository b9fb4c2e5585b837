"""`qrepack quantize`, `qrepack convert`, `qrepack inspect` and `qrepack verify`."""

import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from .._convert.convert import convert as convert_checkpoint
from .._errors import CheckpointError
from .._files.file_names import PIPELINE_INDEX
from .._files.sources import HubOptions, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._formats.floats import FloatFormat, UnscaledFloat8Format
from .._formats.quanto import QuantoFormat
from .._inspect.file_reports import inspect_files, verify_files
from .._inspect.pipeline_reports import inspect_pipeline, verify_pipeline
from .._libraries.configs import Json
from .._load.pipelines import SavedPipeline
from .._load.report import LoadReport
from .._model.recipe import names_recipe
from .._passes.bundles import main_model
from .._sizes import format_size
from .calibrating import quantize_calibrated
from .early_checks import unreadable_report
from .spellings import with_strength

_DEVICES = {"cpu": "this CPU", "cuda": "an NVIDIA GPU (sm_80 or newer, Linux)", "other": "any other device"}
# These options are no arguments of `qrepack.convert`.
_OWN_OPTIONS = ("command", "calibrate", "max_size", "save_recipe", "tokens", "context", "steps", "device")
_FAULTS_SHOWN = 20
_REASONS_SHOWN = 5
_NOTABLE_SHARE = 0.01  # A float tensor is listed if it takes this much of what was written.


def source_of(options: Namespace) -> Source:
    return Source(options.source, options.subfolder, HubOptions(options.revision))


def _report(
    options: Namespace, of_model: Callable[[Checkpoint], Json], of_pipeline: Callable[[SavedPipeline], Json]
) -> Json:
    if PIPELINE_INDEX not in (source := source_of(options)).names():
        return of_model(Checkpoint(source.locate(options.variant), given_map=options.quantization_map))
    if options.quantization_map:
        raise CheckpointError("A quantization map belongs to one model. Name that component with --subfolder.")
    return of_pipeline(SavedPipeline(source, options.variant))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def inspect(options: Namespace) -> int:
    report = _report(options, inspect_files, inspect_pipeline)
    if options.json:
        print(json.dumps(report, indent=2))
    elif "components" in report:
        _print_pipeline(report)
    else:
        _print_files(report)
    return 0


def _print_pipeline(report: Json) -> None:
    print(f"{report['source']}: {format_size(report['bytes'])} in {_count(len(report['components']), 'component')}")
    for name, component in report["components"].items():
        kinds = ", ".join(component.get("qtypes", ())) or component.get("dtype")
        weights = f"{format_size(component['bytes']):>10}  {kinds or ''}" if "bytes" in component else ""
        print(f"  {name:<20}{component['class']:<36}{weights}".rstrip())
    for component in report["components"].values():
        if "layers" in component:
            print()
            _print_files(component)


def _print_files(report: Json) -> None:
    print(f"{report['source']}: {format_size(report['bytes'])} in {_count(len(report['files']), 'file')}")
    if "models" not in report:
        _print_model(report)
    for prefix, model in report.get("models", {}).items():
        print(f"\n== {prefix + '*' if prefix else 'the other keys'}: {format_size(model['bytes'])}")
        _print_model(model)


def _print_model(report: Json) -> None:
    if report["format"] == QuantoFormat.name:
        print(f"Quantization map: {report['quantization_map'] or 'none, so a load derives it'}\n")
    else:
        print(f"Format: {report['format'] or 'one that qrepack does not read'}", *report["notes"], "", sep="\n")
    for qtype, totals in report["qtypes"].items():
        counts = f"{_count(totals['layers'], 'layer')}, {_count(totals['weights'], 'weight')}"
        print(f"{qtype:<18}{format_size(totals['bytes']):>10}  {counts}")
    if report["layers"]:
        print(f"{'unquantized':<18}{format_size(report['unquantized_bytes']):>10}")
    for dtype, totals in report["dtypes"].items():
        label = f"  {dtype}" if report["layers"] else dtype
        counts = f"{_count(totals['tensors'], 'tensor')}, {_count(totals['values'], 'value')}"
        print(f"{label:<18}{format_size(totals['bytes']):>10}  {counts}")
    for device, title in _DEVICES.items() if report["layers"] else ():
        print(f"\nOn {title}:")
        _print_layouts(report["layers"], device)


def _print_layouts(layers: Sequence[Json], device: str) -> None:
    groups: dict[tuple[str, Any], list[str]] = defaultdict(list)
    for layer in layers:
        choice = layer["layouts"][device]
        groups[choice["layout"], choice["reason"]].append(layer["name"])
    ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
    # A UNet has a reason for each shape of its convolutions.
    rare = [group for group in ranked if group[0][0] == "plain"][_REASONS_SHOWN:]
    for (layout, reason), names in (group for group in ranked if group not in rare):
        example = f"{names[0]}{', ...' if len(names) > 1 else ''}"
        print(f"  {layout:<15}{_count(len(names), 'layer'):>12}" + (f"  {reason} ({example})" if reason else ""))
    if rare:
        count = _count(sum(len(names) for _, names in rare), "layer")
        print(f"  {'plain':<15}{count:>12}  for other reasons, which --json gives")


def verify(options: Namespace) -> int:
    try:
        report = _report(options, verify_files, verify_pipeline)
    except CheckpointError as error:
        if not options.json:
            raise
        report = unreadable_report(options.source, error)
    faults = report["faults"]
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        where = f" in {_count(report['layers'], 'quantized layer')}" if report["layers"] else ""
        print(f"{report['source']}: {_count(len(faults), 'fault')}{where}")
        more = [f"--json lists {len(faults) - _FAULTS_SHOWN} more."] if len(faults) > _FAULTS_SHOWN else []
        for line in (*faults[:_FAULTS_SHOWN], *more, *report["notes"]):
            print(f"- {line}")
    return 1 if faults else 0


def quantize(options: Namespace) -> int:
    """Convert, but refuse to round a model twice, which loses more than quantizing its floats."""
    source = source_of(options)
    if PIPELINE_INDEX in source.names():
        pipeline = SavedPipeline(source, options.variant)
        checkpoints = list(map(pipeline.checkpoint, pipeline.classes))
    else:
        checkpoints = [main_model(Checkpoint(source.locate(options.variant)))]
    for checkpoint in checkpoints:
        if checkpoint is not None and not isinstance(format_of(checkpoint), FloatFormat | UnscaledFloat8Format):
            raise CheckpointError(
                f"{checkpoint.location.path} is quantized already. Name the float checkpoint, or run `qrepack convert`."
            )
    if options.calibrate is None:
        return convert(options)
    quantize_calibrated(source, options, _arguments_of(options), partial(_convert, options))
    return 0


def _parsed_weights(words: Sequence[str] | None) -> dict[str, Any] | None:
    """Read each `--weights [[COMPONENT:]PATTERN=]QTYPE`. A qtype alone is for all the layers."""
    if not words:
        return None
    weights: dict[str, Any] = {}
    for word in words:
        layers, _, qtype = word.rpartition("=")
        component, _, pattern = layers.rpartition(":")
        table = weights.setdefault(component, {}) if component else weights
        if not isinstance(table, dict) or (pattern or "*") in table:
            raise CheckpointError(f"--weights {word} is for layers that an earlier --weights has taken. Leave one out.")
        table[pattern or "*"] = qtype
    return weights


def _arguments_of(options: Namespace) -> dict[str, Any]:
    arguments = {name: value for name, value in vars(options).items() if name not in _OWN_OPTIONS}
    arguments["merge"] = dict(map(with_strength, options.merge or ()))
    arguments["weights"] = _parsed_weights(options.weights)
    return arguments


def convert(options: Namespace) -> int:
    _convert(options, _arguments_of(options))
    return 0


def _convert(options: Namespace, arguments: Mapping[str, Any]) -> None:
    report = convert_checkpoint(**arguments)
    if options.command == "quantize":
        layers = _count(len(report.layouts), "layer")
        qtypes = dict.fromkeys(word.rpartition("=")[2] for word in options.weights if not word.endswith("=float"))
        how = "by the recipe" if options.calibrate or any(map(names_recipe, qtypes)) else f"to {' and '.join(qtypes)}"
        print(f"Quantized {layers} {how} into {options.destination}, in {report.seconds:.1f} s.")
    elif options.to == FloatFormat.name:
        print(f"Wrote {options.destination} as floats, in {report.seconds:.1f} s.")
    else:
        layers = _count(len(report.layouts), "quantized layer")
        print(f"Wrote {options.destination} as {options.to}, with {layers}, in {report.seconds:.1f} s.")
    _print_outcome(report)


def _print_outcome(report: LoadReport) -> None:
    sizes = f"{format_size(report.bytes)} -> {format_size(report.written_bytes)}"
    print(f"Size: {sizes} ({report.written_bytes / max(report.bytes, 1):.0%} of the source's).")
    if report.layouts:
        print(f"The quantized layers held {report.quantized_share:.1%} of the parameters' bytes.")
        for tensor in report.largest_floats:
            if tensor.bytes >= _NOTABLE_SHARE * report.written_bytes:
                print(tensor)
    for note in report.notes:
        print(note)
