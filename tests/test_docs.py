"""The manual's examples run, its links and keys exist, and it stays short.

The examples run in one folder of generated data, each page's in order and after the README's.
A block that begins with a file's name in a comment is saved there. Lines for other programs are left out.
"""

import re
import shlex
import shutil
import sys
from functools import partial

import pytest
import timm
import torch
from support import ROOT, cli, library_model

from reid_nas import describe_config
from reid_nas.arch import load_architecture
from reid_nas.config_files import load_config
from reid_nas.export.timing_graph import timing_graph
from reid_nas.footage.generated import generate_footage

README, CHANGELOG, KEYS = ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "docs/configuration.md"
PAGES = {
    path: path.read_text("utf-8")
    for path in (README, CHANGELOG, ROOT / "datasets/README.md", *sorted(ROOT.glob("docs/*.md")))
}
MANUAL = [page for page in PAGES if page not in (CHANGELOG, KEYS)]

OURS = ("reid-nas ", "python main.py ")
TRAINING = "train.steps=2 train.batch_size=16 threads=1 device=cpu precision=fp32"
SEARCH = "search.steps=2 data.height=64 data.width=32 starts.people=4"
APPENDED = {
    **dict.fromkeys(("run", "search", "compress"), f"{SEARCH} {TRAINING}"),
    **dict.fromkeys(("train", "adapt"), TRAINING),
    "sweep": f"--seeds 1 {SEARCH} {TRAINING}",
    "compare": "--random 1 --seeds 1 --without pruned --without hand_cut train.steps=2",
    "--config-file": "train.max_epoch 1 data.height 32 data.width 16",
}
"""By a command's first word, what makes it brief. The last value of a key or flag wins."""


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    return re.findall(r"```(sh|python|yaml)\n(.*?)```", PAGES[page], re.DOTALL)


def follow(page, folder):
    for language, code in blocks(page):
        if named := re.match(r"# (\S+\.(py|yaml))\n", code):
            (folder / named[1]).write_text(code)
        if language == "sh":
            for line in code.splitlines():
                run_line(line)
        elif language == "yaml" and named:
            assert load_architecture(named[1], "spaces").count_paths() > 1
        elif language == "yaml":
            (folder / "example.yaml").write_text(code)
            assert load_config("example.yaml") != load_config("cpu")
        elif not named:
            exec(code, {"__name__": "example"})


def run_line(line):
    if program := next(filter(line.startswith, OURS), None):
        words = shlex.split(line.removeprefix(program), comments=True)
        outcome = cli(*words, *APPENDED.get(words[0], "").split())
        assert outcome.status == 0, f"{line}\n{outcome.err}"


def add_footage(folder):
    """Leave three videos with the tracks that `yolo`, `boxmot` or any other tracker would have written."""
    door, hall, yard = generate_footage(folder / "filmed", people=6, visits=1, cameras=3)
    for name, recording in {"door": door, "hall": hall, "yard": yard}.items():
        recording.video.rename(folder / f"{name}.mp4")
    door.tracks.rename(folder / "door.txt")
    (folder / "tracks/yard").mkdir(parents=True)
    yard.tracks.rename(folder / "tracks/yard/tracks.txt")
    (labels := folder / "runs/detect/track/labels").mkdir(parents=True)
    for row in hall.tracks.read_text().splitlines():
        frame, track, left, top, width, height = map(int, row.split(",")[:6])
        box = (left + width / 2) / 480, (top + height / 2) / 176, width / 480, height / 176
        with (labels / f"hall_{frame}.txt").open("a") as file:
            print(0, *box, track, file=file)


def add_inputs(folder, people):
    for place in ("Market-1501-v15.09.15", "reid-data/market1501/Market-1501-v15.09.15"):
        shutil.copytree(people, folder / place)
    images = sorted(people.glob("bounding_box_test/*.jpg"))
    rows = [f"{path},{path.name[:4]},{path.name[5:7]}" for path in images]
    (folder / "people.csv").write_text("\n".join(["path,pid,camid", *rows]))
    (folder / "crops").mkdir()
    for number, path in enumerate(sorted(people.glob("bounding_box_train/*.jpg"))):
        shutil.copy(path, folder / f"crops/crop{number}.jpg")
    shutil.copy(images[0], folder / "person.jpg")
    (folder / "nas.yaml").write_text("model: {name: osnet_nas}\nnas: {mc_iter: 1}\n")
    torch.save(library_model("osnet_x0_25").state_dict(), folder / "osnet_x0_25_msmt17.pth")
    add_footage(folder)


def write_quickly(network, size, path):
    """Stand in for a run's checked export, which takes seconds. The page on deploying makes a real one."""
    path.write_bytes(timing_graph(network, size))


@pytest.fixture(scope="module")
def folder(people, tmp_path_factory):
    add_inputs(folder := tmp_path_factory.mktemp("manual"), people)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(timm, "create_model", partial(without_download, timm.create_model))
        patch.setattr("reid_nas.jobs.pipeline.write_onnx", write_quickly)
        patch.setattr("reid_nas.jobs.pipeline.refresh_page", lambda _: None)  # test_report.py covers the page
        patch.setattr("reid_nas.jobs.routes._AREAS", (0.7, 0.2))  # each further network takes seconds to time
        patch.setattr("reid_nas.nas.candidates._LATENCY_TARGETS", 1)
        patch.setattr(sys, "path", sys.path.copy())
        follow(README, folder)
        yield folder
    sys.modules.pop("my_operations", None)


def without_download(create_model, name, **options):
    return create_model(name, **options | {"pretrained": False})


@pytest.mark.filterwarnings("ignore")
@each([page for page in MANUAL if page != README and blocks(page)])
def test_the_examples_run(page, folder, monkeypatch):
    follow(page, folder)


@each(PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@each([page for page in MANUAL if page.stem != "torchreid"])
def test_the_keys_in_the_text_exist(page):
    keys = describe_config()["keys"]
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    text = re.sub(r"```python.*?```", "", PAGES[page], flags=re.DOTALL)
    named = re.findall(rf"[` ]((?:{sections})\.(?!json|html|onnx|pt2|safetensors)\w+)", text)
    assert not set(named) - keys.keys()


def test_the_manual_is_short_and_the_readme_leads_to_all_of_it():
    assert sum(len(PAGES[page].split()) for page in MANUAL) <= 13_000
    assert not [line for page in MANUAL for line in PAGES[page].splitlines() if line[120:] and line[0] != "|"]
    assert all(f"(docs/{page.name})" in PAGES[README] for page in ROOT.glob("docs/*.md"))
