import re

from ._errors import QRepackError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?\s*", re.IGNORECASE)


def parse_size(size: int | str, name: str, may_be_zero: bool = False) -> int:
    """Bytes, from a number or from text such as "6GB" or "1.5 GiB"."""
    count = -1
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, is_binary = match.groups()
        count = int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index((prefix or " ").upper()))
    elif isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < 2**63:
        count = int(size)
    if count < (0 if may_be_zero else 1):
        raise QRepackError(f"{name} is {size!r}. Pass a positive number of bytes, or a size such as '5GB' or '512MiB'.")
    return count


def format_size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.1f} {name}"
