"""`qrepack bench`."""

import tempfile
from argparse import Namespace
from pathlib import Path

from .._bench import demo, presets
from .._bench.measure import Settings, measure
from .._bench.report import Report, new_figure
from .._bench.steps import STEPS
from .._bench.stock import compile_unpacking
from .._bench.subject import Subject, from_checkpoint
from .._checkpoint.json_files import write_json
from .._checkpoint.location import locate
from .._core.devices import resolve_device
from .._errors import QRepackError

_DEFAULT_SCALE, _FALLBACK_SCALE = 0.1, 0.01


def bench(options: Namespace) -> int:
    device = resolve_device(options.device)
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise QRepackError(f"Cannot write {path}. Name a file in a folder that exists.")
    figure = options.plot and new_figure(options.plot)
    location = options.source and locate(options.source, options.subfolder, options.variant, options.revision)
    subject = location and from_checkpoint(location, options.quantization_map)
    print("Warming up quanto (its first run compiles for a minute or more) ...", flush=True)
    compile_unpacking(device)
    try:
        with tempfile.TemporaryDirectory(prefix="qrepack-bench-", dir=options.work_dir) as folder:
            settings = Settings(device, options.repeats, options.time_limit, options.cache == "warm", Path(folder))
            report = Report(subject or _made_up(options, Path(folder)), settings)
            print(*report.heading(), sep="\n", flush=True)
            for step in (step for step in STEPS if step in (options.only or STEPS)):
                print(*report.add(measure(report.subject, step, STEPS[step], settings)), sep="\n", flush=True)
        print("", *report.footnotes(), sep="\n")
        if options.json:
            write_json(options.json, report.as_json())
        if options.plot:
            report.plot(figure, options.plot)
    except OSError as error:
        raise QRepackError(
            f"{error}. The benchmark writes a copy of the checkpoint: name a --work-dir with room."
        ) from error
    return 0


def _made_up(options: Namespace, folder: Path) -> Subject:
    qtype = options.qtype or "qint4"
    if options.preset is None and (subject := demo.prepare(demo.HUB_MODEL, qtype, folder)):
        return subject
    print("Generating a checkpoint ...", flush=True)
    scale = options.scale or (_DEFAULT_SCALE if options.preset else _FALLBACK_SCALE)
    return presets.generate(options.preset or "flux", scale, qtype, folder)
