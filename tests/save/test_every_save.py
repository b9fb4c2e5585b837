"""Every way to save takes one step: whatever stops it, a load finds the old checkpoint or the new one, whole."""

import itertools
import os
import shutil
import threading
import warnings

import diffusers
import pytest
import torch
from transformers import AutoModelForCausalLM

import qrepack
from qrepack._cli.main import main
from qrepack._files.folder import saving_alone
from qrepack._save import shards
from tests.support.children import KILLED, forks, killed_at_rename, status_of
from tests.support.libraries import saved_to, seeded_llama

pytestmark = [forks, pytest.mark.filterwarnings("ignore:The last save")]
Pipeline = diffusers.LDMPipeline


def unet(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    return qrepack.quantize(diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=4, **blocks), "qint8")


def pipeline(seed):
    parts = {"unet": unet(seed), "vqvae": diffusers.VQModel(block_out_channels=[8], norm_num_groups=4)}
    return Pipeline(**parts, scheduler=diffusers.DDIMScheduler(num_train_timesteps=100 + seed))


def llama(seed):
    return qrepack.quantize(seeded_llama(seed, rms_norm_eps=1e-5 * (1 + seed)), "qint8")


def by_command(source, folder):
    assert main(["quantize", str(source), str(folder), "--weights", "qint8", "--max-shard-size", "20kB"]) == 0


def fingerprint(subject):
    """Something of every tensor and every config."""
    if isinstance(subject, Pipeline):
        return fingerprint(subject.unet), fingerprint(subject.vqvae), subject.scheduler.config.num_train_timesteps
    sums = {key: float(value.float().sum()) for key, value in subject.state_dict().items()}
    return sums, getattr(subject.config, "rms_norm_eps", None)


def own_way(subject, folder):
    qrepack.save(subject, folder, max_shard_size="20kB")


def librarys_way(subject, folder):
    subject.save_pretrained(folder, max_shard_size="20KB")


WAYS = {
    "save of a model": (llama, own_way, AutoModelForCausalLM),
    "save of a pipeline": (pipeline, own_way, Pipeline),
    "transformers' save_pretrained": (llama, librarys_way, AutoModelForCausalLM),
    "diffusers' save_pretrained": (unet, librarys_way, diffusers.UNet2DModel),
    "a pipeline's save_pretrained": (pipeline, librarys_way, Pipeline),
    "the command": (None, by_command, AutoModelForCausalLM),
}


@pytest.fixture(params=WAYS)
def way(request, tmp_path):
    """The folder with an old checkpoint, a function that saves the new one, a loader, and what the two give."""
    build, save, cls = WAYS[request.param]
    build = build or (lambda seed: saved_to(tmp_path / f"float{seed}", seeded_llama(seed, rms_norm_eps=seed + 0.5)))
    subjects = [build(0), build(1)]
    for subject, name in zip(subjects, ("old", "new"), strict=True):
        save(subject, tmp_path / name)

    def load(folder):
        return fingerprint(qrepack.from_pretrained(cls, folder))

    return (
        tmp_path / "old",
        lambda folder: save(subjects[1], folder),
        load,
        [load(tmp_path / n) for n in ("old", "new")],
    )


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def test_a_kill_at_every_rename(tmp_path, way):
    old, save, load, expected = way
    outcomes = []
    for number in itertools.count():
        folder = shutil.copytree(old, tmp_path / str(number))
        status = killed_at_rename(number, lambda folder=folder: save(folder))
        outcomes.append(expected.index(load(folder)))
        if status != KILLED:
            break
    assert (status, outcomes[0], outcomes[-2], outcomes) == (0, 0, 1, sorted(outcomes))
    save(half_way := tmp_path / str(number // 2))
    assert files_in(half_way) == files_in(tmp_path / "new")


@pytest.mark.parametrize("room", [50, 4000])
def test_a_full_disk(way, room):
    import resource

    old, save, load, expected = way
    before = files_in(old)
    assert status_of(lambda: (resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)), save(old))) == 1
    assert (load(old), files_in(old)) == (expected[0], before)


def test_a_load_during_a_pipelines_save_is_never_a_mix(tmp_path):
    pipelines, is_done = [pipeline(0), pipeline(1)], threading.Event()
    qrepack.save(pipelines[0], tmp_path)

    def keep_saving():
        for each in itertools.takewhile(lambda _: not is_done.wait(0.01), itertools.cycle(pipelines)):
            qrepack.save(each, tmp_path)

    (saver := threading.Thread(target=keep_saving)).start()
    try:
        found = [fingerprint(qrepack.from_pretrained(Pipeline, tmp_path)) for _ in range(12)]
    finally:
        is_done.set()
        saver.join()
    assert all(each in map(fingerprint, pipelines) for each in found)


def test_a_worker_that_is_forked_during_a_save_does_not_keep_its_lock(tmp_path, monkeypatch):
    (reading, writing), workers, write = os.pipe(), [], shards.save_file

    def fork_and_write(*args):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (pid := os.fork()):
                os.read(reading, 1)
                os._exit(0)
        workers.append(pid)
        write(*args)

    monkeypatch.setattr(shards, "save_file", fork_and_write)
    qrepack.save(llama(0), tmp_path)
    (second := threading.Thread(target=lambda: saving_alone(tmp_path).__enter__())).start()
    second.join(20)
    was_blocked = second.is_alive()
    os.write(writing, b"x")
    os.waitpid(workers[0], 0)
    assert not was_blocked
