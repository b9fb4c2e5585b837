import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import qrepack

PACKAGE = Path(qrepack.__file__).parent
FLOORS = [
    "_errors",
    "_sizes",
    "_native",
    "_old_paths",
    "_runtime",
    "_weight",
    "_matmul",
    "_tensor",
    "_libraries",
    "_files",
    "_entries",
    "_formats",
    "_model",
    "_adapters",
    "_passes",
    "_load",
    "_quality",
    "_destination",
    "_save",
    "_convert",
    "_inspect",
    "_offload",
    "_patches",
    "pickles",
    "__init__",
    "_bench",
    "_cli",
    "__main__",
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports_of(module):
    """Everything that a module imports, also inside a function or for a type checker."""
    package = module if MODULES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{base}.{alias.name}" for alias in node.names):
                yield name if name in (*MODULES, "qrepack._native") else base
        elif isinstance(node, ast.Constant) and re.fullmatch(r"(qrepack)?\._[a-z]+(\.\w+)+", str(node.value)):
            yield from {resolve_name(node.value, package)} & MODULES.keys()  # As an argument of import_module.


def floor_of(module):
    return FLOORS.index([*module.split("."), "__init__"][1])


@pytest.mark.parametrize("module", MODULES)
def test_a_module_imports_only_the_floors_below_it(module):
    own = [name for name in imports_of(module) if name.partition(".")[0] == "qrepack"]
    assert [name for name in own if floor_of(name) > floor_of(module)] == []


def test_no_imports_run_in_a_circle():
    graph = {module: set(imports_of(module)) & MODULES.keys() - {module} for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_lowest_floors_do_not_import_quanto():
    lowest = [module for module in MODULES if floor_of(module) <= FLOORS.index("_weight")]
    assert [module for module in lowest if any(name.startswith("optimum") for name in imports_of(module))] == []


def test_the_tests_mirror_the_tree():
    folders = {path.parent.name.lstrip("_") for path in PACKAGE.glob("*/__init__.py")}
    assert folders <= {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}


def test_every_public_name_resolves():
    assert all(getattr(qrepack, name).__doc__ for name in qrepack.__all__)
    with pytest.raises(AttributeError):
        _ = qrepack.no_such_name
