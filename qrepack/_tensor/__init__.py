"""The bridge to quanto: the only code that touches its private fields."""

# These fill the tables through which the tensor classes handle torch's functions and operators.
from . import callers, copies, linear, views, writes  # noqa: F401
