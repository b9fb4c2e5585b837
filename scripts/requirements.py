"""Prints what the installed qrepack requires with one of its extras, for an environment that does not build it."""

import sys
from importlib import metadata

from packaging.requirements import Requirement

for requirement in map(Requirement, metadata.requires("qrepack")):
    if requirement.marker is None or requirement.marker.evaluate({"extra": sys.argv[1]}):
        print(f"{requirement.name}{requirement.specifier}")
