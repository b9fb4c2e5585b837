"""Plays random sequences of saves, and of what users do in between, into the same few folders.

After each save, either it was refused and nothing changed, or the folder gives that model with its own tokenizer, and
every float checkpoint and every file of the user's is intact. To add a way of saving, write a rule that hands it to
`attempt`. To add something that users do, write a rule that does it inside `by_the_user`.

QREPACK_SEQUENCES=500 plays that many sequences, which differ from run to run, in place of the few seeded ones.
"""

import json
import os
import shutil
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import diffusers
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from transformers import AutoModelForCausalLM, AutoTokenizer

import qrepack
from tests.support.folders import RenamedPipeline, by_command, contents, latent_pipeline, rename_shards, with_lora
from tests.support.libraries import logits_of, relative_error, saved_to, seeded_llama
from tests.support.pipelines import tiny_tokenizer

LONG_RUN = int(os.environ.get("QREPACK_SEQUENCES", 0))
ROUNDING = 0.05  # Quantizing to 8 bits, a few times over, moves the outputs by less. An adapter moves them by more.
NOTES = ("notes.txt", "optimizer.pt", "runs/config.json")
# Each save of an adapter writes these anew: the first from a set, and the others from the model that it has now.
UNSTABLE_FIELDS = ("target_modules", "base_model_name_or_path", "auto_mapping")


class Original(NamedTuple):
    seed: int
    config: dict
    words: tuple | None
    template: str | None = None
    has_adapter: bool = False


ORIGINALS = {
    "chat": Original(0, {}, ("a", "cat"), template="{{ messages }}"),
    "same shape": Original(1, {}, ("cat", "a")),
    "no tokenizer": Original(2, {"intermediate_size": 32}, None),
    "adapted": Original(3, {}, ("a", "cat"), has_adapter=True),
}
VARIANTS = (None, "small")

folders = st.sampled_from(["one", "two", "link to one"])
originals = st.sampled_from(list(ORIGINALS))
sources = originals | folders | st.just("links to the files of two")
rarely = st.sampled_from([False, False, False, True])
variants = st.sampled_from([None, None, *VARIANTS])
shard_sizes = st.sampled_from(["5GB", "30KB"])


def float_model(name):
    original = ORIGINALS[name]
    model = seeded_llama(original.seed, **original.config)
    model.generation_config.max_new_tokens = 10 + original.seed
    return model


def tokenizer_of(name):
    tokenizer = tiny_tokenizer(ORIGINALS[name].words or ("own", "words"))
    tokenizer.chat_template = ORIGINALS[name].template
    return tokenizer


class Seen(NamedTuple):
    """What the loaders make of a folder."""

    logits: torch.Tensor
    embedding: torch.Tensor  # It is never quantized here, so it tells which original a model comes from.
    max_new_tokens: int | None
    tokenizer: tuple | None


def seen_in(model, tokenizer):
    embedding = model.get_input_embeddings().weight.detach().clone()
    return Seen(logits_of(model), embedding, model.generation_config.max_new_tokens, tokenizer)


def model_in(folder, variant=None):
    """Load quantized weights with qrepack, and floats with the unpatched library. Return None if neither can."""
    if not (folder / "config.json").is_file():
        return None
    with suppress(qrepack.QRepackError):
        return qrepack.from_pretrained(AutoModelForCausalLM, folder, variant=variant)
    if not is_quantized(folder):
        with suppress(OSError, RuntimeError):
            return AutoModelForCausalLM.from_pretrained(folder, variant=variant)
    return None


def is_quantized(folder):
    return "quantization_config" in (folder / "config.json").read_text()


def tokenizer_in(folder):
    if not (folder / "tokenizer.json").is_file():
        return None
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.get_vocab(), tokenizer.chat_template


def assert_same_model(found, expected):
    assert found is not None, "The folder does not load."
    assert relative_error(found.logits, expected.logits) < ROUNDING
    assert found.max_new_tokens == expected.max_new_tokens


def tensors_in(content):
    return {(key, tensor.numpy().tobytes()) for key, tensor in safetensors.torch.load(content).items()}


def is_lost(path, content, files):
    """Tell whether a file that was replaced said anything that its folder no longer says."""
    if path.suffix == ".safetensors":
        successors = (files[other] for other in files if other.parent == path.parent and other.suffix == path.suffix)
        return not tensors_in(content) <= set().union(*map(tensors_in, successors))
    if path.suffix != ".json" or path not in files:
        return True
    old, new = json.loads(content), json.loads(files[path])
    return any(new.get(name) != old[name] for name in old if not name.startswith("_") and name not in UNSTABLE_FIELDS)


class Folders(RuleBasedStateMachine):
    """The checks that hold for every kind of model."""

    def __init__(self, samples, outcomes):
        super().__init__()
        self.root, self.outcomes = Path(tempfile.mkdtemp(dir=samples.parent)), outcomes
        shutil.copytree(samples, self.root, dirs_exist_ok=True)
        for name in ("one", "two"):
            (self.root / name).mkdir()
        (self.root / "link to one").symlink_to("one")
        self.users_files = set()

    def teardown(self):
        shutil.rmtree(self.root)

    def files(self):
        """Read every file, but none through a link, which shows whatever its target has become."""
        paths = (Path(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        return {path: path.read_bytes() for path in paths if not path.is_symlink()}

    @contextmanager
    def by_the_user(self):
        before = self.files()
        yield
        after = self.files()
        self.users_files &= after.keys()
        self.users_files |= {path for path in after if before.get(path) != after[path]}

    def attempt(self, save, folder, overwrite):
        """Save, check what must be intact, and tell whether the save was made."""
        folder, before = folder.resolve(), self.files()
        times = {path: path.stat().st_mtime_ns for path in self.users_files}
        try:
            save(overwrite=overwrite)
        except qrepack.QRepackError:
            assert self.files() == before, "A refused save changed something."
            assert any(folder in path.parents for path in before), "A save into an empty folder was refused."
            self.outcomes["refused"] += 1
            return False
        after = self.files()
        changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
        assert all(folder in path.parents for path in changed)
        assert changed.isdisjoint(folder / name for name in NOTES)
        assert overwrite or not [path for path in changed & self.users_files if is_lost(path, before[path], after)]
        assert not list(folder.rglob(".qrepack*"))
        self.users_files -= changed
        # A file that was written again with the same bytes has now come with the checkpoint too.
        self.users_files = {path for path in self.users_files if path.stat().st_mtime_ns == times[path]}
        self.outcomes["saved"] += 1
        return True

    @rule(folder=folders)
    def user_keeps_notes(self, folder):
        with self.by_the_user():
            for name in NOTES:
                (self.root / folder / name).parent.mkdir(exist_ok=True)
                (self.root / folder / name).write_text("{}")

    @rule(folder=folders)
    def user_clears(self, folder):
        with self.by_the_user():
            shutil.rmtree(path := (self.root / folder).resolve())
            path.mkdir()


class LanguageModels(Folders):
    _looks = {}  # noqa: RUF012  Loading takes most of the time, and many folders have been seen before.

    def look(self, folder, variant=None):
        key = hash((frozenset(contents(folder).items()), variant))
        if key not in self._looks:
            model = model_in(folder, variant)
            self._looks[key] = model and seen_in(model, tokenizer_in(folder))
        return self._looks[key]

    def source(self, name):
        """Return a source's path. One kind is laid out as the hub's cache is."""
        path = self.root / name
        if name == "links to the files of two":
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            for file in (self.root / "two").iterdir():
                (path / file.name).symlink_to(file)
        return path if self.look(path) else self.root / "chat"

    def save_and_check(self, save, expected, folder, overwrite, variant=None):
        before = {name: self.look(folder, name) for name in VARIANTS}
        has_only_variant = all(".small" in file.name for file in folder.glob("model*"))
        earlier_tokenizer = tokenizer_in(folder)
        has_users_tokenizer = folder.resolve() / "tokenizer.json" in self.users_files
        if not self.attempt(save, folder, overwrite):
            return
        found = self.look(folder, variant)
        assert_same_model(found, expected)
        earlier = [seen for seen in before.values() if seen]
        is_same_model = any(torch.equal(seen.embedding, expected.embedding) for seen in earlier)
        if found.tokenizer != expected.tokenizer:
            assert found.tokenizer == earlier_tokenizer
            if expected.tokenizer is None:
                assert is_same_model or (has_users_tokenizer and not earlier)
            else:  # The user saved it for this model, with new tokens or another template.
                assert has_users_tokenizer
                assert found.tokenizer[0].items() >= expected.tokenizer[0].items() or is_same_model
        for name, seen in before.items():
            is_replaced = name == variant or (variant and has_only_variant)  # A load takes a folder's only checkpoint.
            if seen and not is_replaced and not overwrite:
                assert_same_model(self.look(folder, name), seen)

    @initialize(original=originals)
    def start_with_one_save(self, original):
        self.quantize_by_command(original, "one", overwrite=False)

    @rule(source=sources, folder=folders, overwrite=rarely)
    def quantize_by_command(self, source, folder, overwrite):
        source, folder = self.source(source), self.root / folder
        if not is_quantized(source):
            self.save_and_check(partial(by_command, source, folder), self.look(source), folder, overwrite)

    @rule(
        source=sources,
        folder=folders,
        to=st.sampled_from(["quanto", "compressed-tensors", "float"]),
        size=shard_sizes,
        overwrite=rarely,
    )
    def convert(self, source, folder, to, size, overwrite):
        source, folder = self.source(source), self.root / folder
        weights = None if to == "float" else "qint8"
        save = partial(qrepack.convert, source, folder, to=to, weights=weights, max_shard_size=size)
        self.save_and_check(save, self.look(source), folder, overwrite)

    def model_from(self, source, change):
        model = qrepack.from_pretrained(AutoModelForCausalLM, source, weights=None if is_quantized(source) else "qint8")
        if change == "dequantize":
            qrepack.widen(model, "float")
        return with_lora(model, seed=7) if change == "adapt" and not hasattr(model, "peft_config") else model

    @rule(
        source=sources,
        change=st.sampled_from([None, "dequantize", "adapt"]),
        folder=folders,
        size=shard_sizes,
        overwrite=rarely,
    )
    def save(self, source, change, folder, size, overwrite):
        source, folder = self.source(source), self.root / folder
        model = self.model_from(source, change)
        save = partial(qrepack.save, model, folder, max_shard_size=size)
        self.save_and_check(save, seen_in(model, tokenizer_in(source)), folder, overwrite)

    @rule(
        source=sources,
        change=st.sampled_from([None, "dequantize"]),
        folder=folders,
        variant=variants,
        size=shard_sizes,
        overwrite=rarely,
    )
    def save_pretrained(self, source, change, folder, variant, size, overwrite):
        source, folder = self.source(source), self.root / folder
        model = self.model_from(source, change)
        if hasattr(model, "peft_config"):  # transformers then writes the adapter alone.
            earlier = self.look(folder)
            if self.attempt(partial(model.save_pretrained, folder), folder, overwrite) and earlier and not overwrite:
                assert_same_model(self.look(folder), seen_in(model, None))
            return
        save = partial(model.save_pretrained, folder, variant=variant, max_shard_size=size)
        self.save_and_check(save, seen_in(model, tokenizer_in(source)), folder, overwrite, variant)

    @rule(original=originals, folder=folders, form=st.sampled_from(["file", "shards", "odd shards", "variant", "bin"]))
    def user_saves_floats(self, original, folder, form):
        self.user_clears(folder)
        model, folder = float_model(original), self.root / folder
        with self.by_the_user():
            size = "30KB" if "shards" in form else "5GB"
            model.save_pretrained(folder, max_shard_size=size, variant="small" if form == "variant" else None)
            if form == "odd shards":
                rename_shards(folder, "part_{number}.safetensors")
            if form == "bin":
                (folder / "model.safetensors").unlink()
                torch.save(model.state_dict(), folder / "pytorch_model.bin")

    @rule(original=originals, folder=folders)
    def user_saves_a_tokenizer(self, original, folder):
        tokenizer = tokenizer_of(original)
        tokenizer.add_tokens(["dog"])
        with self.by_the_user():
            tokenizer.save_pretrained(self.root / folder)

    @rule(folder=folders)
    def user_saves_an_adapter(self, folder):
        with self.by_the_user(), tempfile.TemporaryDirectory() as written:
            config = {"intermediate_size": 32} if '"intermediate_size": 32' in self.config_text(folder) else {}
            with_lora(seeded_llama(**config), seed=9).save_pretrained(written)
            for file in Path(written).glob("adapter_*"):
                shutil.copy(file, self.root / folder)

    def config_text(self, folder):
        file = self.root / folder / "config.json"
        return file.read_text() if file.exists() else ""


def pipeline_in(folder, quantized=()):
    is_renamed = "transformer" in json.loads((folder / "model_index.json").read_text())
    names = {"denoiser": "transformer" if is_renamed else "unet", "vqvae": "vqvae"}
    weights = {names[part]: "qint8" for part in quantized if not any((folder / names[part]).glob("*map.json"))}
    return qrepack.from_pretrained(RenamedPipeline if is_renamed else diffusers.LDMPipeline, folder, weights=weights)


def first_weights_of(pipeline):
    denoiser = pipeline.transformer if isinstance(pipeline, RenamedPipeline) else pipeline.unet
    layers = denoiser.conv_in, pipeline.vqvae.quant_conv
    return torch.cat([layer.weight.detach().dequantize().flatten() for layer in layers])


class Pipelines(Folders):
    @initialize()
    def start_with_floats(self):
        self.user_saves_floats(2, "one")

    @rule(
        source=st.sampled_from(["plain", "renamed"]) | folders,
        quantized=st.sampled_from([["denoiser"], ["denoiser", "vqvae"], ["vqvae"], []]),
        folder=folders,
        is_method=st.booleans(),
        size=st.sampled_from(["5GB", "10KB"]),
        overwrite=rarely,
    )
    def save(self, source, quantized, folder, is_method, size, overwrite):
        source, folder = self.root / source, self.root / folder
        pipeline = pipeline_in(source if (source / "model_index.json").exists() else self.root / "renamed", quantized)
        save = pipeline.save_pretrained if is_method and quantized else partial(qrepack.save, pipeline)
        if self.attempt(partial(save, folder, max_shard_size=size), folder, overwrite):
            found = pipeline_in(folder)
            assert relative_error(first_weights_of(found), first_weights_of(pipeline)) < ROUNDING
            assert found.scheduler.config.num_train_timesteps == pipeline.scheduler.config.num_train_timesteps

    @rule(seed=st.sampled_from([0, 2]), folder=folders)
    def user_saves_floats(self, seed, folder):
        self.user_clears(folder)
        with self.by_the_user():
            latent_pipeline(seed).save_pretrained(self.root / folder)


def play(machine, samples, sequences):
    outcomes = Counter()
    options = settings(
        max_examples=LONG_RUN or sequences,
        derandomize=not LONG_RUN,
        stateful_step_count=16,
        phases=[Phase.generate],  # Shrinking would take many minutes, and a sequence is short enough to read.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: machine(samples, outcomes), settings=options)
    print(dict(outcomes))
    assert min(outcomes["saved"], outcomes["refused"]) > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sequences_of_language_models(tmp_path):
    for name, original in ORIGINALS.items():
        folder = saved_to(tmp_path / "samples" / name, model := float_model(name))
        if original.words:
            saved_to(folder, tokenizer_of(name))
        if original.has_adapter:
            plain = logits_of(model)
            saved_to(folder, adapted := with_lora(model))
            assert relative_error(logits_of(adapted), plain) > 2 * ROUNDING
    play(LanguageModels, tmp_path / "samples", sequences=12)


def test_sequences_of_pipelines(tmp_path):
    other = latent_pipeline(1)
    saved_to(tmp_path / "samples" / "plain", latent_pipeline(0))
    saved_to(tmp_path / "samples" / "renamed", RenamedPipeline(other.vqvae, other.unet, other.scheduler))
    play(Pipelines, tmp_path / "samples", sequences=5)
