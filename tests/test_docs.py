"""The examples in the docs run, and their links lead somewhere."""

import re
import shutil

import pytest
from support import ROOT, SIZE

from reid_nas.arch import load_architecture
from reid_nas.config_files import load_config
from reid_nas.models import operations
from reid_nas.models.shapes import prune_attention
from reid_nas.spec.space import load_space

PAGES = {
    path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def examples(language):
    return [
        pytest.param(code, id=f"{path.stem}-{number}")
        for path, text in PAGES.items()
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))
        if "boxmot" not in code  # AGPL, so it stays out of our environment
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, finished, people, tmp_path, monkeypatch):
    shutil.copytree(finished, tmp_path / "runs/demo")
    for place in ("people", "reid-data/market1501/Market-1501-v15.09.15"):
        shutil.copytree(people, tmp_path / place)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(operations, "OPERATIONS", dict(operations.OPERATIONS))
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("text", examples("yaml"))
def test_yaml_examples_load(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    if "depth" in text:
        space = load_space(str(tmp_path / "example.yaml"))
        assert space.build(space.first()).input in space.input
    elif "stages" in text:
        assert prune_attention(load_architecture(str(tmp_path / "example.yaml"), "spaces"), SIZE).size() > 1
    else:
        assert load_config(tmp_path / "example.yaml") != load_config("cpu")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", PAGES[page]):
        target = (page.parent / file).resolve()
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
