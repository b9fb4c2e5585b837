"""Runs each page's Python examples, in order, beside the checkpoints that they name."""

import re
import shutil

import pytest
import transformers

import qrepack

from .support import architectures
from .support.adapters import tuned
from .support.checkpoints import write_weights
from .support.libraries import from_hub, tiny_flux, tiny_llama
from .support.models import checkpoint_of
from .support.pipelines import tiny_flux_pipeline, tiny_tokenizer
from .support.processes import ROOT
from .support.single_files import wan

PAGES = {path: path.read_text() for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]}
EXAMPLES = {path: re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE) for path, text in PAGES.items()}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for name, build in (("llm-qint4", tiny_llama), ("flux-qint4", tiny_flux)):
        checkpoint_of(model := build(), exclude="lm_head")
        qrepack.save(model, folder / name)
    tiny_llama().save_pretrained(folder / "llm-float")
    tiny_tokenizer().save_pretrained(folder / "llm-float")
    tuned(tiny_llama()).save_pretrained(folder / "my-lora")
    architectures.build("mixtral").save_pretrained(folder / "mixture-float")
    tiny_flux_pipeline().save_pretrained(folder / "flux-pipeline")
    model, original = wan()
    model.save_config(folder / "wan-config")
    write_weights(folder / "wan.safetensors", original)
    return folder


@pytest.mark.parametrize("page", [path for path in PAGES if EXAMPLES[path]], ids=lambda path: path.name)
@pytest.mark.filterwarnings("ignore:A merge turns the qint4")
def test_the_examples_run(page, checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(checkpoints, tmp_path / "work"))
    for name in re.findall(r'"(google/[\w-]+)"', "".join(EXAMPLES[page])):
        from_hub(transformers.AutoConfig, name)  # This skips the page when there is no connection.
    namespace = {}
    for example in EXAMPLES[page]:
        exec(compile(example, str(page), "exec"), namespace)
    assert namespace["qrepack"] is qrepack


def anchors_of(page):
    """GitHub drops a heading's punctuation, and joins its words with hyphens."""
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists()
        assert not anchor or anchor in anchors_of(path)
