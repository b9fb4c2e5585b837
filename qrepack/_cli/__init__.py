"""The command line. Knows only the public API."""
