import ast
import re
from pathlib import Path

import pytest

import qrepack

PACKAGE = Path(qrepack.__file__).parent
LAYERS = [
    "_errors",
    "_sizes",
    "_libraries",
    "_native",
    "_core",
    "_tensor",
    "_model",
    "_checkpoint",
    "_offload",
    "_integrations",
    "_quanto",
    "_bench",
    "_cli",
]
FILES = sorted(
    path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).stem[:2] != "__"
)


@pytest.mark.parametrize("path", FILES, ids=str)
def test_imports_point_towards_the_core(path):
    layer = Path(path.parts[0]).stem
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    if layer == "_libraries":  # It is the one door to the integrations.
        allowed.append("_integrations")
    for node in ast.walk(ast.parse((PACKAGE / path).read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
            assert (node.module or node.names[0].name).partition(".")[0] in allowed
        elif isinstance(node, ast.ImportFrom) and layer == "_core":
            assert not node.module or not node.module.startswith("optimum")


def test_every_public_name_resolves():
    assert all(getattr(qrepack, name).__doc__ for name in qrepack.__all__)
    with pytest.raises(AttributeError):
        _ = qrepack.no_such_name


@pytest.mark.parametrize("path", [path for path in FILES if path.stem != "torch_private"], ids=str)
def test_torchs_private_modules_are_used_in_one_file(path):
    assert not re.search(r"torch\.(_C|_guards|_subclasses|_dynamo|_ops|utils\._)", (PACKAGE / path).read_text())
