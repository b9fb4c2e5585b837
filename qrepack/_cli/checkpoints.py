"""`qrepack inspect` and `qrepack verify`."""

import json
from argparse import Namespace
from collections import defaultdict
from typing import Any

from .._checkpoint import survey
from .._checkpoint import verify as verification
from .._checkpoint.file_names import PIPELINE_INDEX
from .._checkpoint.listing import Listing
from .._checkpoint.location import Location, locate
from .._checkpoint.pipeline_reports import inspect_pipeline, verify_pipeline
from .._checkpoint.pipelines import SavedPipeline
from .._errors import CheckpointError

_DEVICES = {"cpu": "this CPU", "cuda": "an NVIDIA GPU (sm_80 or newer, Linux)", "other": "any other device"}
_FAULTS_SHOWN = 20


def _locate(options: Namespace) -> Location:
    return locate(options.source, options.subfolder, options.variant, options.revision)


def _pipeline(options: Namespace) -> SavedPipeline | None:
    listing, subfolder = Listing(options.source, options.revision), options.subfolder or ""
    if PIPELINE_INDEX not in listing.names(subfolder):
        return None
    if options.quantization_map:
        raise CheckpointError("A quantization map belongs to one model. Name that component with --subfolder.")
    return SavedPipeline(listing, subfolder)


def _size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.1f} {name}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def inspect(options: Namespace) -> int:
    if pipeline := _pipeline(options):
        report = inspect_pipeline(pipeline, options.variant)
    else:
        report = survey.inspect(_locate(options), options.quantization_map)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        (_print_pipeline if pipeline else _print_model)(report)
    return 0


def _print_pipeline(report: dict[str, Any]) -> None:
    print(f"{report['source']}: {_size(report['bytes'])} in {_count(len(report['components']), 'component')}")
    for name, component in report["components"].items():
        kinds = ", ".join(component.get("qtypes", ())) or component.get("dtype")
        weights = f"{_size(component['bytes']):>10}  {kinds or ''}" if "bytes" in component else ""
        print(f"  {name:<20}{component['class']:<36}{weights}".rstrip())
    for component in report["components"].values():
        if "layers" in component:
            print()
            _print_model(component)


def _print_model(report: dict[str, Any]) -> None:
    print(f"{report['source']}: {_size(report['bytes'])} in {_count(len(report['files']), 'file')}")
    print(f"Quantization map: {report['quantization_map'] or 'none, so a load derives it'}\n")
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
        if pipeline := _pipeline(options):
            report = verify_pipeline(pipeline, options.variant)
        else:
            report = verification.verify(_locate(options), options.quantization_map)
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
