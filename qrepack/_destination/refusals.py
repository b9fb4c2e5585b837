"""The two ways in which a save is refused."""

from .._errors import CheckpointError


def needs_overwrite(reason: str, remedy: str = "Save into another folder") -> CheckpointError:
    return CheckpointError(f"{reason}. {remedy}, or pass overwrite=True (--overwrite on the command line).")


def never_allowed(reason: str) -> CheckpointError:
    return CheckpointError(f"{reason}. Move it away, or save into another folder.")
