"""The tensor that holds a `Weight`, as a subclass of quanto's: its attributes, views, writes and `linear`."""

from . import compiled
