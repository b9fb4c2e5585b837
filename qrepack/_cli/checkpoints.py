"""`qrepack quantize`, `qrepack convert`, `qrepack inspect` and `qrepack verify`."""

import json
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._convert.convert import convert as convert_checkpoint
from .._errors import CheckpointError
from .._files.file_names import ADAPTER_CONFIG, PIPELINE_INDEX
from .._files.sources import HubOptions, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._formats.floats import FloatFormat, UnscaledFloat8Format
from .._formats.quanto import QuantoFormat
from .._inspect import survey
from .._inspect import verify as verification
from .._inspect.pipeline_reports import inspect_pipeline, verify_pipeline
from .._libraries.configs import Json
from .._load.pipelines import SavedPipeline
from .._passes.bundles import main_model

_DEVICES = {"cpu": "this CPU", "cuda": "an NVIDIA GPU (sm_80 or newer, Linux)", "other": "any other device"}
_FAULTS_SHOWN = 20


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


def _size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.1f} {name}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def inspect(options: Namespace) -> int:
    report = _report(options, survey.inspect, inspect_pipeline)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        (_print_pipeline if "components" in report else _print_model)(report)
    return 0


def _print_pipeline(report: Json) -> None:
    print(f"{report['source']}: {_size(report['bytes'])} in {_count(len(report['components']), 'component')}")
    for name, component in report["components"].items():
        kinds = ", ".join(component.get("qtypes", ())) or component.get("dtype")
        weights = f"{_size(component['bytes']):>10}  {kinds or ''}" if "bytes" in component else ""
        print(f"  {name:<20}{component['class']:<36}{weights}".rstrip())
    for component in report["components"].values():
        if "layers" in component:
            print()
            _print_model(component)


def _print_model(report: Json) -> None:
    print(f"{report['source']}: {_size(report['bytes'])} in {_count(len(report['files']), 'file')}")
    if report["format"] == QuantoFormat.name:
        print(f"Quantization map: {report['quantization_map'] or 'none, so a load derives it'}\n")
    else:
        print(f"Format: {report['format']}", *report["notes"], "", sep="\n")
    for qtype, totals in report["qtypes"].items():
        counts = f"{_count(totals['layers'], 'layer')}, {_count(totals['weights'], 'weight')}"
        print(f"{qtype:<18}{_size(totals['bytes']):>10}  {counts}")
    print(f"{'unquantized':<18}{_size(report['unquantized_bytes']):>10}")
    for device, title in _DEVICES.items() if report["layers"] else ():
        print(f"\nOn {title}:")
        groups: dict[tuple[str, Any], list[str]] = defaultdict(list)
        for layer in report["layers"]:
            groups[layer["layouts"][device]["layout"], layer["layouts"][device]["reason"]].append(layer["name"])
        for (layout, reason), names in sorted(groups.items(), key=lambda group: -len(group[1])):
            example = f"{names[0]}{', ...' if len(names) > 1 else ''}"
            print(f"  {layout:<15}{_count(len(names), 'layer'):>12}" + (f"  {reason} ({example})" if reason else ""))


def verify(options: Namespace) -> int:
    try:
        report = _report(options, verification.verify, verify_pipeline)
    except CheckpointError as error:
        if not options.json:
            raise
        report = {"source": options.source, "ok": False, "layers": 0, "faults": [str(error)], "notes": []}
    faults = report["faults"]
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print(f"{report['source']}: {_count(len(faults), 'fault')} in {_count(report['layers'], 'quantized layer')}")
        more = [f"--json lists {len(faults) - _FAULTS_SHOWN} more."] if len(faults) > _FAULTS_SHOWN else []
        for line in (*faults[:_FAULTS_SHOWN], *more, *report["notes"]):
            print(f"- {line}")
    return 1 if faults else 0


def quantize(options: Namespace) -> int:
    """Convert, but refuse to round a model twice, which loses more than quantizing its floats."""
    source = source_of(options)
    if PIPELINE_INDEX not in source.names() and ADAPTER_CONFIG not in source.names():
        checkpoint = main_model(Checkpoint(source.locate(options.variant)))
        if not isinstance(format_of(checkpoint), FloatFormat | UnscaledFloat8Format):
            raise CheckpointError(
                f"{checkpoint.location.path} is quantized already. Name the float checkpoint, or run `qrepack convert`."
            )
    return convert(options)


def _with_strength(word: str) -> tuple[str, float]:
    """A path may have colons of its own."""
    path, _, strength = word.rpartition(":")
    with suppress(ValueError):
        if path and not os.path.exists(word):
            return path, float(strength)
    return word, 1.0


def convert(options: Namespace) -> int:
    arguments = {name: value for name, value in vars(options).items() if name != "command"}
    arguments["merge"] = dict(map(_with_strength, options.merge or ()))
    report = convert_checkpoint(**arguments)
    if options.command == "quantize":
        layers = _count(len(report.layouts), "layer")
        print(f"Quantized {layers} to {options.weights} into {options.destination}, in {report.seconds:.1f} s.")
    else:
        layers = _count(len(report.layouts), "quantized layer")
        print(f"Wrote {options.destination} as {options.to}, with {layers}, in {report.seconds:.1f} s.")
    if report.layouts:
        print(f"That is {report.quantized_share:.1%} of the parameters' bytes.", *report.largest_floats, sep="\n")
    for note in report.notes:
        print(note)
    return 0
