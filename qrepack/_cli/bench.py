"""`qrepack bench`."""

import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .._bench import demo, presets
from .._bench.floats import from_float_checkpoint, quantized_copy
from .._bench.measure import Settings, measure
from .._bench.report import Report, new_figure
from .._bench.steps import STEPS
from .._bench.stock import compile_unpacking
from .._bench.subject import Subject, from_checkpoint
from .._errors import QRepackError
from .._files.json_files import write_json
from .._runtime.devices import resolve_device
from .._weight.packings import PLAIN
from .._weight.scheme import QTYPE_NAMES, Weights
from .checkpoints import source_of

_DEFAULT_SCALE, _FALLBACK_SCALE = 0.1, 0.01
_TIME_LIMIT = 30
# On a CPU, quanto takes far longer for the last three, and a first run should not be spent waiting for it.
_TIME_LIMITS_OF_THE_DEMO = {"quantize": 5, "load": 5, "forward": 3, "move": 2, "save": 2, "offload": 2}


def bench(options: Namespace) -> int:
    device = resolve_device(options.device)
    figure = options.plot and new_figure(options.plot)
    time_limit = options.time_limit or _TIME_LIMIT
    try:
        with tempfile.TemporaryDirectory(prefix="qrepack-bench-", dir=options.work_dir) as folder:
            settings = Settings(device, options.repeats, time_limit, options.cache == "warm", Path(folder))
            report = _print_table(options, settings)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise QRepackError(
            f"{error}. The benchmark writes a copy of the checkpoint: name a --work-dir with room."
        ) from error
    print("", *report.footnotes(), sep="\n")
    if options.json:
        write_json(options.json, report.as_json())
    if options.plot:
        report.plot(figure, options.plot)
    return 0


def _given_subject(options: Namespace) -> tuple[Subject, bool]:
    """Describes SOURCE, and says whether it is a float checkpoint."""
    location = source_of(options).locate(options.variant)
    if floats := from_float_checkpoint(location, options.weights or "qint8"):
        return floats, True
    subject = from_checkpoint(location, options.quantization_map)
    if options.weights or "quantize" in options.only:
        raise QRepackError(f"{options.source} is quantized already. --weights and --only quantize need floats.")
    return subject, False


def _prepare(options: Namespace, settings: Settings) -> tuple[Subject, BaseException | None]:
    """Returns the quantized checkpoint to time, and the reason if quanto cannot run."""
    qtype: Weights = options.qtype or "qint4"
    scale = options.scale or (_DEFAULT_SCALE if options.preset else _FALLBACK_SCALE)
    subject: Subject | None = None
    # A preset's floats are up to eight times as large as its codes, so they are generated only on request.
    is_float = "quantize" in options.only or not (options.preset or options.only)
    if options.source:
        subject, is_float = _given_subject(options)
    elif options.preset:
        bits = PLAIN[QTYPE_NAMES[qtype]].bits + 16 * is_float
        presets.require_room(options.preset, scale, bits, settings.folder.parent)
    print("Warming up quanto (its first run compiles for a minute or more) ...", flush=True)
    with ThreadPoolExecutor(1) as pool:  # It compiles while the checkpoint is made, and before anything is timed.
        compiling = pool.submit(compile_unpacking, settings.device, subject.qtypes() if subject else [qtype])
        if not (subject or options.preset):
            subject = demo.prepare(demo.HUB_MODEL, qtype, settings.folder, lambda: not compiling.exception())
        if not subject:
            print("Generating a checkpoint ...", flush=True)
            subject = presets.generate(options.preset or "flux", scale, qtype, settings.folder, is_float=is_float)
        if is_float and not subject.floats:
            print("Quantizing it ...", flush=True)
            subject = quantized_copy(subject, settings.folder / "quantized")
    return subject, compiling.exception()


def _print_table(options: Namespace, settings: Settings) -> Report:
    subject, trouble = _prepare(options, settings)
    if trouble:
        print(trouble)
    report = Report(subject, settings)
    print(*report.heading(), sep="\n", flush=True)
    for step, contenders in STEPS.items():
        if (not options.only or step.split()[0] in options.only) and (
            timed := subject.floats if step == "quantize" else subject
        ):
            contenders = {name: run for name, run in contenders.items() if not (trouble and name == "quanto")}
            if not (options.time_limit or options.source or options.preset):
                settings = settings._replace(time_limit=_TIME_LIMITS_OF_THE_DEMO[step.split()[0]])
            print(*report.add(measure(timed, step, contenders, settings)), sep="\n", flush=True)
    return report
