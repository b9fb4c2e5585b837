"""`qrepack doctor`. It imports as it goes, since a broken installation is what it is for."""

import itertools
import math
import platform
import warnings
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, NamedTuple

import qrepack

if TYPE_CHECKING:
    import torch

    from .._weight.first_use import DeviceTraits

_OPTIONAL = ("accelerate", "diffusers", "transformers", "peft")
_REBUILD = (
    "Install the CUDA toolkit, and run `QREPACK_CUDA=1 pip install --force-reinstall --no-deps .` in qrepack's source."
)


class Finding(NamedTuple):
    subject: str
    state: str
    remedy: str | None = None


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "not installed"


def _findings() -> Iterator[Finding]:
    yield Finding("qrepack", qrepack.__version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield from (Finding(name, _version(name)) for name in ("torch", "optimum-quanto", "safetensors", *_OPTIONAL))
    try:
        yield from _kernels()
        with qrepack.patch():
            yield Finding("patch()", "works with this optimum-quanto")
    except (ImportError, qrepack.QRepackError) as error:
        yield Finding("installation", "broken", str(error))


def _kernels() -> Iterator[Finding]:
    import torch

    from .._runtime import native
    from .._runtime.devices import CPU

    isas = ", ".join(native.lib.supported_isas())
    yield Finding(
        "CPU kernels", f"{native.current_isa()} (built and supported: {isas}), {torch.get_num_threads()} threads"
    )
    yield from _device(CPU, f"CPU, {torch.backends.cpu.get_cpu_capability()}")
    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    is_lacking = count > 0 and not native.lib.has_cuda
    yield Finding("CUDA kernels", "built" if native.lib.has_cuda else "not built", _REBUILD if is_lacking else None)
    if not count:
        reason = "torch sees no NVIDIA GPU" if torch.version.cuda else "this torch has no CUDA"
        yield Finding("CUDA check", f"not run, because {reason}")
    for index in range(count):
        yield from _device(torch.device("cuda", index), f"cuda:{index}, {torch.cuda.get_device_name(index)}")


def _device(device: "torch.device", name: str) -> Iterator[Finding]:
    from .._weight.capabilities import describe

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", qrepack.QRepackWarning)
        traits = describe(device)
    problems = " ".join(str(each.message) for each in caught if each.category is qrepack.QRepackWarning)
    kernels = "the kernels passed their check" if traits.has_qrepack_kernels else "the CPU repacks for it"
    layout = "plain" if traits.tinygemm is None else traits.tinygemm.key.replace("/qint4", "")
    yield Finding(name, f"{'the check FAILED' if problems else kernels}; qint4/bf16 runs as {layout}", problems or None)
    yield from _matmuls(traits)


def _matmuls(device: "DeviceTraits") -> Iterator[Finding]:
    """Say which matmuls a large Linear of each qtype will use, and why if a tool is missing for a faster one."""
    import torch

    from .._matmul.layout_choice import packing_or_reason
    from .._matmul.preference import is_fastest
    from .._matmul.table import matmuls_for
    from .._weight.scheme import CODE_TYPES, Scheme, WeightTraits

    cases: dict[str, list[str]] = {}
    for (qtype, codes), dtype in itertools.product(CODE_TYPES.items(), ("bfloat16", "float16")):
        weight = WeightTraits(Scheme(qtype, 128 if codes.has_groups else None), (4096, 4096), getattr(torch, dtype))
        choice = packing_or_reason(weight, device)
        steps = []
        for rows, matmul in matmuls_for(getattr(choice, "layout", "plain"), weight, device, is_fastest()):
            steps.append(matmul.name if rows == math.inf else f"{matmul.name} up to {rows} row{'s' * (rows > 1)}")
            if rows == math.inf:
                break
        text = ", else ".join(steps)
        if isinstance(choice, str) and device.why_no_toolchain is not None and device.why_no_toolchain in choice:
            text += f" ({choice})"
        cases.setdefault(text, []).append(f"{qtype}/{dtype}")
    for text, names in cases.items():
        yield Finding("  matmul", f"{text}: {', '.join(names)}")


def doctor() -> int:
    findings = list(_findings())
    width = max(len(finding.subject) for finding in findings)
    for finding in findings:
        print(f"{finding.subject:<{width}}  {finding.state}")
    remedies = [f"{finding.subject}: {finding.remedy}" for finding in findings if finding.remedy]
    print("", *remedies or ["Nothing needs fixing."], sep="\n")
    return 1 if remedies else 0
