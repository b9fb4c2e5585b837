"""The native module, memory, devices and torch's private API. Nothing here knows what a weight is."""
