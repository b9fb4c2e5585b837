"""Whatever is in a map, an index or a header, a load succeeds with the right tensors or raises CheckpointError."""

import json
import shutil
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qrepack
from qrepack._files.sources import Source
from qrepack._formats.checkpoint import Checkpoint
from qrepack._inspect.file_reports import inspect_files, verify_files
from tests.support.checkpoints import assert_holds, write_shards
from tests.support.models import checkpoint_of, mlp, on_meta

JSON_FILES = ["quanto_qmap.json", "model.safetensors.index.json"]
WORDS = st.sampled_from(
    ["", ".", "0", "module.0", "weights", "activations", "qint4", "qint8", "none", "weight_map", *JSON_FILES]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3))


@pytest.fixture(scope="module")
def try_with(tmp_path_factory):
    root, checkpoint = tmp_path_factory.mktemp("fuzz"), checkpoint_of(mlp())
    write_shards(root / "sound", checkpoint)

    def attempt(name, damage):
        folder = shutil.copytree(root / "sound", root / "damaged", dirs_exist_ok=True)
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
        model = on_meta(mlp)
        for use in (
            lambda: inspect_files(Checkpoint(Source(folder).locate())),
            lambda: verify_files(Checkpoint(Source(folder).locate())),
            lambda: qrepack.load(model, folder),
        ):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", qrepack.QRepackWarning)
                    use()
            except qrepack.CheckpointError:
                assert model[0].weight.is_meta
        if name in JSON_FILES and not model[0].weight.is_meta:
            assert_holds(model, checkpoint)

    return attempt


@given(
    name=st.sampled_from(JSON_FILES), path=st.lists(st.integers(0, 30), max_size=3), key=st.none() | WORDS, value=VALUES
)
def test_a_value_is_replaced(try_with, name, path, key, value):
    def damage(content):
        parent, child = (root := {"": json.loads(content)}), ""
        for step in path:
            if isinstance(parent[child], dict) and parent[child]:
                parent, child = parent[child], list(parent[child])[step % len(parent[child])]
        parent[child if key is None else key] = value
        return json.dumps(root[""]).encode()

    try_with(name, damage)


@given(
    name=st.sampled_from([*JSON_FILES, "model-00001-of-00003.safetensors"]),
    start=st.integers(0, 500),
    length=st.integers(0, 4),
    insert=st.binary(max_size=4) | st.text('0123456789"{}[],:', max_size=3).map(str.encode),
)
def test_bytes_are_replaced(try_with, name, start, length, insert):
    try_with(name, lambda content: content[: start % len(content)] + insert + content[start % len(content) + length :])
