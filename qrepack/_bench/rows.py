"""The rows that a scenario yields: one figure, beside what it is compared with."""

from typing import NamedTuple

from .report import duration


class Row(NamedTuple):
    what: str
    value: str
    baseline: str
    ratio: str

    def __str__(self) -> str:
        return f"| {self.what:<64} | {self.value:>9} | {self.baseline:<32} | {self.ratio:>14} |"


def time_beside(what: str, seconds: float, floor: str, floor_seconds: float) -> Row:
    return Row(what, duration(seconds), f"{floor}: {duration(floor_seconds)}", f"{seconds / floor_seconds:.2f}x")


def faster_than(what: str, seconds: float, peer: str, peer_seconds: float) -> Row:
    lead = peer_seconds / seconds
    ratio = f"{lead:,.1f}x faster" if lead >= 1 else f"{1 / lead:,.1f}x SLOWER"
    return time_beside(what, seconds, peer, peer_seconds)._replace(ratio=ratio)


def size_beside(what: str, size: int, floor: str, floor_size: int) -> Row:
    return Row(what, f"{size / 1e6:,.0f} MB", f"{floor}: {floor_size / 1e6:,.0f} MB", f"{size / floor_size:.3f}x")
