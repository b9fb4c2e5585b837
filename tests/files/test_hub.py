"""The hub's own client, against a hub on this machine."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import diffusers
import huggingface_hub
import pytest
from transformers import LlamaForCausalLM, PreTrainedModel

import qrepack
from tests.support.checkpoints import assert_holds, write_folder, write_shards
from tests.support.folders import latent_pipeline
from tests.support.libraries import seeded_llama
from tests.support.models import checkpoint_of, mlp, on_meta


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).split("/")[1:]
        hub.requests.append(parts)
        if hub.is_silent:
            hub.closing.wait()
            return
        files = {
            path.relative_to(hub.folder).as_posix(): path.read_bytes()
            for path in sorted(hub.folder.rglob("*"))
            if path.is_file()
        }
        commit, digests = digest(b"".join(files.values())), {name: digest(data) for name, data in files.items()}
        headers = {}
        if parts[:2] == ["api", "models"] and commit in parts and not hub.describes_commits:
            return self.send_error(404)
        if parts[:2] == ["api", "models"] and parts[4:5] == ["tree"]:
            listing = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
            body = json.dumps(listing).encode()
        elif parts[:2] == ["api", "models"]:
            hub.revisions.update(parts[5:])
            body = json.dumps({"id": "x", "sha": commit, "siblings": [{"rfilename": n} for n in files]}).encode()
        elif parts[2:3] == ["resolve"]:
            body, headers = files[name := "/".join(parts[4:])], {"X-Repo-Commit": commit, "ETag": digests[name]}
        else:
            return self.send_error(404)
        self.send_response(200)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.revisions = tmp_path / "remote", [], set()
        server.is_silent, server.closing = False, threading.Event()
        server.describes_commits = True
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        # Version 0 copies the template into this module when it is imported.
        template = "HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(huggingface_hub.file_download, template, settings[template], raising=False)
        strays, connect = [], socket.socket.connect

        def connect_only_here(connection, place):
            if place != server.server_address:
                strays.append(place)
                raise ConnectionRefusedError(place)
            connect(connection, place)

        monkeypatch.setattr(socket.socket, "connect", connect_only_here)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()
        assert strays == []


def fetched(**options):
    qrepack.load(model := on_meta(mlp), "someone/flux", **options)
    return model


def test_a_mirror_that_lists_no_commits_completes_the_cache(hub, checkpoint):
    write_folder(hub.folder, checkpoint)
    (hub.folder / "tokenizer.json").write_text("{}")
    huggingface_hub.hf_hub_download("someone/flux", "tokenizer.json")  # As loading the tokenizer would.
    hub.describes_commits = False
    assert_holds(fetched(), checkpoint)


def test_a_hub_id_fetches_only_its_own_files(tmp_path, hub, checkpoint):
    write_shards(hub.folder / "transformer", checkpoint, "model.q4")
    wanted = {path.name for path in (hub.folder / "transformer").iterdir()}
    write_folder(hub.folder / "transformer", checkpoint)
    write_folder(hub.folder / "vae", checkpoint)
    assert_holds(fetched(subfolder="transformer", variant="q4", revision="v2"), checkpoint)
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    assert ({path.name for path in snapshot.glob("*/*")}, hub.revisions - {snapshot.name}) == (wanted, {"v2"})


@pytest.mark.parametrize("state", ["up", "refusing", "silent", "not asked"])
def test_a_cached_checkpoint_costs_one_request_at_most(monkeypatch, hub, checkpoint, state):
    write_shards(hub.folder, checkpoint)
    fetched()
    hub.requests.clear()
    if state == "silent":
        hub.is_silent = True
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    elif state == "refusing":
        hub.shutdown()
        hub.socket.close()
        monkeypatch.setattr("time.sleep", lambda _: pytest.fail("It waits to try again."))
    assert_holds(fetched(local_files_only=state == "not asked"), checkpoint)
    assert len(hub.requests) == (state in ("up", "silent"))


def test_a_new_commit_is_fetched_and_then_found_offline(hub, checkpoint):
    write_folder(hub.folder, old := checkpoint_of(mlp(), "qint8"))
    fetched()
    shutil.rmtree(hub.folder)
    write_shards(hub.folder, checkpoint)
    assert_holds(fetched(local_files_only=True), old)
    assert_holds(fetched(), checkpoint)
    assert_holds(fetched(local_files_only=True), checkpoint)


def test_what_is_not_cached_is_refused_without_a_hub(monkeypatch, hub):
    with pytest.raises(qrepack.CheckpointError, match=r"not in the Hugging Face cache.*without local_files_only"):
        fetched(local_files_only=True)
    assert hub.requests == []
    hub.is_silent = True
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with pytest.raises(qrepack.CheckpointError, match=r"could not be fetched.*timed out"):
        fetched()


@pytest.mark.parametrize("name", ["alice/sft", "alice/model.pt"])
def test_a_hub_id_that_ends_like_a_file(hub, checkpoint, skeleton, name):
    write_folder(hub.folder, checkpoint)
    qrepack.load(skeleton, name)
    assert_holds(skeleton, checkpoint)


def test_the_patched_loader_decides_without_a_shard(hub, monkeypatch):
    seeded_llama().save_pretrained(hub.folder, max_shard_size="30KB")
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(lambda *args, **options: "the library's"))
    with qrepack.patch():
        assert LlamaForCausalLM.from_pretrained("someone/llama") == "the library's"
    assert {parts[-1] for parts in hub.requests if "resolve" in parts} == {"model.safetensors.index.json"}


def test_a_pipeline_whose_index_has_a_bom(hub):
    qrepack.quantize((pipeline := latent_pipeline(1)).unet, "qint8")
    qrepack.save(pipeline, hub.folder)
    index = hub.folder / "model_index.json"
    index.write_text(index.read_text(), encoding="utf-8-sig")
    loaded = qrepack.from_pretrained(diffusers.DiffusionPipeline, "someone/model")
    assert loaded.scheduler.config.num_train_timesteps == pipeline.scheduler.config.num_train_timesteps
    assert loaded.vqvae.quant_conv.weight.equal(pipeline.vqvae.quant_conv.weight)
