import base64
import csv
import html
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import cv2
import numpy as np
import onnx
import pytest
import torch
import yaml
from PIL import Image
from scipy.spatial import distance
from support import ROOT, STORED, TINY, cli, read_json

from reid_nas import Embedder
from reid_nas.arch import Architecture
from reid_nas.data.images import normalise
from reid_nas.models import operations
from reid_nas.models.file import load_model, save_model
from reid_nas.models.network import Network, derive
from reid_nas.report.figure import draw_architecture
from reid_nas.report.inspection import attention_maps, expert_weights
from reid_nas.report.page import published_scores
from reid_nas.report.pictures import draw_sheet

MARKUP = "<script>$x^$ & \"é'"


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((run / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def photographs(self):
        return sum(link.endswith(".jpg") for link in self.links)

    def embedded(self):
        return sum(link.startswith("data:image/jpeg") for link in self.links)


def test_the_report_is_complete(finished):
    page, search = Page(finished), read_json(finished / "search.json")
    for words in (
        "Architecture",
        "CMC",
        "camera",
        "cannot be compared with a test score",
        "Expert load",
        "latency",
        "torch ",
        "generated",
        *search["picks"],
    ):
        assert words in page.text
    assert (finished / "report.html").read_text(encoding="utf-8").count('class="badge"') == len(
        search["near_ties"]
    )


def test_sending_the_page_sends_nobody(finished):
    page = Page(finished)
    assert page.embedded() == 0 and page.photographs() > 84
    beside = {finished / link for link in page.links if not link.startswith(("data:image/svg", "#"))}
    assert beside == set((finished / "report_pictures").iterdir())
    assert {Image.open(file).size for file in beside} == {(64, 128)}


def test_pictures_are_embedded_only_while_that_is_asked(own_run):
    count = Page(own_run).photographs()
    assert cli("report", own_run, "--embed-images").status == 0
    assert (Page(own_run).embedded(), Page(own_run).photographs()) == (count, 0)
    assert not (own_run / "report_pictures").exists()
    assert cli("report", own_run).status == 0
    assert (Page(own_run).embedded(), Page(own_run).photographs()) == (0, count)
    assert cli("report", own_run, "--embed-images", "--no-images").refused("--no-images")


def test_only_our_own_untouched_pictures_are_removed(own_run):
    folder = own_run / "report_pictures"
    edited, copied, *_ = folder.iterdir()
    edited.write_bytes(edited.read_bytes() + b"edited")
    kept = {edited, shutil.copy(copied, folder / "favourite.jpg")}
    assert cli("report", own_run, "--no-images").status == 0 and set(folder.iterdir()) == kept


def test_the_pictures_of_people_can_be_left_out(own_run):
    assert cli("report", own_run, "--no-images").status == 0 and not (own_run / "report_pictures").exists()
    assert Page(own_run).photographs() == 0 and ".jpg" not in Page(own_run).text
    assert cli("report", own_run.parent).refused("not a run folder")


@pytest.mark.parametrize("by_key", [False, True])
def test_pictures_that_were_left_out_stay_out(own_run, people, by_key):
    again = ("run", "--data", people, "--out", own_run, *TINY)
    first = (*again, "report.images=false") if by_key else ("report", own_run, "--no-images")
    for words in (first, again, ("report", own_run)):
        assert cli(*words).status == 0 and Page(own_run).photographs() == 0
    assert cli("report", own_run, "--images").status == 0 and Page(own_run).photographs() > 0


def test_names_stay_text_and_the_data_may_move_away(people, tmp_path):
    (tmp_path / "crops").mkdir()
    with open(tmp_path / f"{MARKUP}.csv", "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["path", "pid", "camid"])
        for path in people.glob("bounding_box_train/*"):
            table.writerow(
                [
                    shutil.copy(path, tmp_path / "crops" / f"{MARKUP}{path.name}"),
                    path.name[:4],
                    MARKUP + path.name[6],
                ]
            )
    run = tmp_path / MARKUP
    assert (
        cli(
            "run",
            "--data",
            tmp_path / f"{MARKUP}.csv",
            "--out",
            run,
            *TINY,
            "search.steps=8",
            "train.steps=2",
        ).status
        == 0
    )
    assert "script" not in Page(run).tags and f"{MARKUP}2" in Page(run).text
    shutil.rmtree(tmp_path / "crops")
    assert cli("report", run).status == 0 and Page(run).photographs() == 0


def test_the_report_gives_the_threshold(finished):
    cosine = read_json(finished / "metrics.json")["thresholds"]["0.01"]["cosine"]
    assert f"cosine >= {cosine:.3f}" in Page(finished).text and "too few pairs" in Page(finished).text
    shares = read_json(finished / "queries.json")["cosines"]
    assert [sum(shares["matches"]), sum(shares["strangers"])] == pytest.approx([1, 1])


def test_each_worst_query_has_its_true_match(finished):
    for query in read_json(finished / "queries.json")["worst"]:
        asked, found = (os.path.basename(path) for path in (query["path"], query["true_match"]["path"]))
        assert asked[:4] == found[:4] and asked[6] != found[6]
        ahead = query["matches"][: query["true_match"]["rank"] - 1]
        assert not any(match["correct"] for match in ahead)
        assert f"true match at rank {query['true_match']['rank']}" in Page(finished).text


def test_a_first_version_run_gets_published_scores_and_a_snippet_that_runs(people, tmp_path, monkeypatch):
    run = shutil.copytree(STORED / "v1" / "finished", tmp_path / MARKUP)
    record = read_json(run / "run.json")
    dataset = record["datasets"][0]
    dataset["layout"] = "Market-1501"
    assert not published_scores(dataset)  # only a part of it
    dataset["query"]["images"], dataset["gallery"]["images"] = 3_368, 15_913
    (run / "run.json").write_text(json.dumps(record))
    assert cli("report", run).status == 0 and "LightMBN" in Page(run).text
    assert "a gap of" in Page(run).text

    monkeypatch.chdir(tmp_path)
    pair = list(map(shutil.copy, sorted(people.glob("query/*")), ["a.png", "b.png"]))
    names = {}
    exec(re.search(r"from reid_nas import.*?\*\* 0.5", Page(run).text, re.DOTALL)[0], names)
    assert names["cosine"] == pytest.approx(1 - distance.cosine(*Embedder.load(run)(pair)), abs=1e-5)


def text_of(run, after="", before="\0"):
    """Gives the page's text between two headings, with single spaces."""
    text = Page(run).text.rpartition(after)[2] if after else Page(run).text
    return " ".join(text.partition(before)[0].split())


def opening(run):
    return text_of(run, f"\n{run.name}\n", "Contents")


def changed(file, **values):
    file.write_text(json.dumps(read_json(file) | values))


def test_the_search_comes_straight_after_the_verdict(finished):
    page, search = (finished / "report.html").read_text("utf-8"), read_json(finished / "search.json")
    listed = re.findall(r'href="#(.*?)">(.*?)<', page)
    assert listed == re.findall(r'<h2 id="(.*?)">(.*?)<', page)
    assert [title for _, title in listed[:4]] == [
        "What each cell chose",
        "The networks that were scored",
        "Which crops go to each expert",
        "Where the attention looks",
    ]
    score = 100 * read_json(finished / "metrics.json")["mAP"]
    assert opening(finished).startswith(f"The model scores {score:.1f} mAP on the test split")
    assert "alidation" not in opening(finished)
    pick = search["picks"]["stage2.cell1.operation"]
    sureness = search["probabilities"]["stage2.cell1.operation"][pick]
    assert f"Chosen: {pick}, with a probability of {sureness:.0%}" in text_of(finished)


def test_shortfalls_come_first_and_then_the_verdict_and_the_starts(own_run):
    starts = [
        {"name": "kept", "score": None, "latency_ms": 2.0, "chosen": False},
        {"name": "shrunk", "score": 0.614, "latency_ms": 0.5, "chosen": True},
    ]
    missed = ["The limit was missed."]
    stated = {"verdict": "It is worse.", "shortfalls": missed, "warnings": ["Few people.", *missed]}
    changed(own_run / "metrics.json", starts=starts, **stated)
    assert cli("report", own_run, "--no-images").status == 0
    text = opening(own_run)
    assert text.startswith("The limit was missed. It is worse.") and text.count(missed[0]) == 1
    assert "Few people." in text and "keptnot scored 2.00 ms shrunk61.4 0.500 mschosen" in text


def test_an_older_compress_run_opens_with_the_users_model(tmp_path):
    run = shutil.copytree(STORED / "v3_more/compress_finished", tmp_path / "run")
    changed(run / "metrics.json", asked={"speedup": 3, "max_latency_ms": None})
    assert cli("report", run).status == 0
    assert opening(run).startswith(
        "The result scores 16.7 mAP lower than your model on people: 54.2 against 70.8. "
        "It is 1.1 times as fast as your model. It misses the speed-up of 3"
    )


def test_a_comparisons_latencies_say_what_they_are(tmp_path):
    run = shutil.copytree(STORED / "v3_more/compress_finished", tmp_path / "run")
    changed(run / "compare.json", rows=[{"timings": ["8 images on a board"]}])
    assert cli("report", run, "--no-images").status == 0
    text = text_of(run, "Against random and hand-designed networks")
    assert "is for 8 images on a board" in text and "do not compare them" in text


def test_a_result_that_is_only_an_onnx_file_has_a_report(own_run):
    for name in (
        "model.safetensors",
        "arch.json",
        "search.json",
        "supernet.safetensors",
        "curves/search.jsonl",
    ):
        (own_run / name).unlink()
    (own_run / "ultralytics.onnx").replace(own_run / "model.onnx")  # it does not take what boxmot gives
    assert cli("report", own_run).status == 0 and Page(own_run).photographs() == 76
    assert "attention looks" not in text_of(own_run)
    assert f"Embedder.load({str(own_run / 'model.onnx')!r})" in text_of(own_run)
    assert "--input normalised --out boxmot.onnx BotSort(reid_weights='boxmot.onnx'" in text_of(own_run)

    theirs = onnx.load(own_run / "model.onnx")  # another program's file, which `export` never converts
    recorded = {entry.key: entry.value for entry in theirs.metadata_props if entry.key != "architecture"}
    onnx.helper.set_model_props(theirs, recorded)
    onnx.save(theirs, own_run / "model.onnx")
    assert cli("report", own_run, "--no-images").status == 0 and "--input" not in text_of(own_run)
    assert f'model: "{own_run / "model.onnx"}"' in text_of(own_run) and "BotSort(" not in text_of(own_run)


def test_each_latency_says_what_it_is_and_derive_asks_for_a_good_network(own_run):
    first, *_ = read_json(own_run / "search.json")["paths"]
    scored = {"worst": (0.2, 0.1), "good": (0.577, 0.48), "best": (0.614, 0.51), "beaten": (0.3, 0.5)}
    paths = [first | {"name": name, "val_mAP": of[0], "latency_ms": of[1]} for name, of in scored.items()]
    changed(own_run / "search.json", paths=paths, winner="best", hand_cut="good")
    assert cli("report", own_run, "--no-images").status == 0
    text = text_of(own_run)
    assert "61.4 validation mAP at 0.510 ms" in text and "57.7 at 0.480 ms" in text
    assert (
        "search.max_latency_ms=0.48 " in text
        and "do not compare" not in text
        and "int8" not in opening(own_run)
    )

    timing = {"batch": 16, "threads": 4, "precision": "int8", "runtime": "OpenVINO", "device": "a board"}
    changed(own_run / "metrics.json", timing=timing)
    assert cli("report", own_run).status == 0
    assert "16 images in int8 on 4 threads, OpenVINO, a board" in opening(own_run)
    assert "int8.onnx" in opening(own_run)
    searched = text_of(own_run, "The networks that were scored", "Which crops go")
    assert "1 image in fp32 on 1 thread" in searched and "do not compare them" in searched


@pytest.mark.parametrize("offset", [-0.01, 0.01])
def test_the_trackers_accept_the_pairs_that_reach_the_threshold(finished, offset):
    cosine = read_json(finished / "metrics.json")["thresholds"]["0.01"]["cosine"] + offset
    settings = yaml.safe_load(re.search("with_reid.*\n.*\n.*", Page(finished).text)[0])
    assert (settings["with_reid"], settings["model"]) == (True, str(finished / "ultralytics.onnx"))
    boxmot = eval(re.search(r"BotSort\(.*", Page(finished).text)[0], {"BotSort": dict})
    assert boxmot["reid_weights"] == str(finished / "model.onnx")
    # These are the conditions on which each one's BoT-SORT rejects a pair.
    assert ((1 - cosine) / 2 > 1 - settings["appearance_thresh"]) == (offset < 0)
    assert (1 - cosine > boxmot["appearance_thresh"]) == (offset < 0)


@pytest.fixture
def supernet():
    cells = [
        {"operation": "skip", "norm": ["none", "switch"]},
        {"operation": ["skip", "switch"], "experts": ["pointwise", "residual"]},
        {"operation": "skip", "attention": ["none", "self_attention"]},
    ]
    head = {"pool": ["max", "attention"], "stripes": 2}
    space = {"input": [32, 16], "stem": {"channels": 8}, "stages": [{"channels": 8, "cells": cells}]}
    return Network(Architecture.model_validate(space | {"head": head, "version": 4})).eval()


def everything_in(supernet):
    return derive(supernet, {choice: names[-1] for choice, names in supernet.arch.choices().items()}).eval()


@torch.no_grad()
def test_the_weights_that_are_shown_are_those_that_the_network_uses(supernet):
    network, crops = everything_in(supernet), np.random.default_rng(0).integers(256, size=(20, 32, 16, 3))
    crops = (crops * np.linspace(0.1, 1, 20).reshape(-1, 1, 1, 1)).astype(np.uint8)
    styled, _, attending = network.trunk.cells().values()
    pool, seen = network.head.branches[0].attention, {}
    attend = attending.attention["self_attention"].attention.attend
    for module in (styled.norm, attend, pool):
        module.register_forward_hook(lambda one, given, made: seen.update({one: (given[0], made.clone())}))
    _, routes = network.trunk(normalise(crops), {})
    network(normalise(crops))
    (before, after), (tokens, _), (maps, _) = seen.values()

    (_, is_soft, names, soft), (cell, _, _, top_1) = expert_weights(network, list(crops))
    assert is_soft and torch.equal(top_1.argmax(1), routes[cell].index)
    # The norm moves an image's mean towards the usual one, which is still 0, unless it is left alone.
    left_alone = soft[:, list(names).index("none"), None]
    assert torch.allclose(after.mean((2, 3)), left_alone * before.mean((2, 3)), atol=1e-5)

    (_, _, received), (_, _, weights) = attention_maps(network, list(crops))
    queries, keys, _ = attend.qkv(tokens).chunk(3, dim=2)  # it has one head
    by_torch = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, torch.eye(32).expand(20, -1, -1)
    )
    assert torch.allclose(received.flatten(1), by_torch.mean(1), atol=1e-6)
    assert torch.allclose(weights.flatten(1), pool.weights(maps).mean((1, 2)), atol=1e-6)
    assert weights.shape == received.shape == (20, 8, 4)


@pytest.mark.parametrize("chosen", [True, False])
def test_what_was_not_chosen_is_shown_from_the_supernet(own_run, supernet, chosen):
    network = everything_in(supernet) if chosen else derive(supernet, supernet.arch.first_path())
    save_model(supernet, own_run / "supernet.safetensors")
    save_model(network, own_run / "model.safetensors")
    assert cli("report", own_run).status == 0
    text = text_of(own_run)
    for name in ("A switch", "Attention pooling", "Self-attention"):
        assert (f"{name} was not chosen" in text) != chosen
    assert "Stage 1, cell 1: a soft gate" in text and "Stage 1, cell 2: a top-1 gate" in text
    page = (own_run / "report.html").read_text("utf-8")
    assert page.count('alt="Attention pooling"') == page.count('alt="Self-attention"') == 6


def test_16_bit_crops_are_shown_by_the_models_levels(own_run, tmp_path):
    deep, queries = str(tmp_path / "deep.png"), read_json(own_run / "queries.json")
    cv2.imwrite(deep, np.full((64, 32), 30_000 + 768, np.uint16))
    queries["best"][0]["path"] = deep
    changed(own_run / "queries.json", **queries)
    network = load_model(own_run)[0]
    network.levels = levels = (30_000, 31_023)
    save_model(network, own_run / "model.safetensors")
    assert cli("report", own_run).status == 0
    shown = re.search('src="([^"]*)" alt="deep.png"', (own_run / "report.html").read_text("utf-8"))[1]
    assert np.asarray(Image.open(own_run / shown)).mean() == pytest.approx(192, abs=1)
    match = {"path": "deep.png", "rank": 1, "cosine": 1.0, "passes": False}
    sheet = cv2.imdecode(np.frombuffer(draw_sheet(deep, [match], tmp_path, ".png", levels), np.uint8), 0)
    assert sheet[100, 150] == 192


def test_the_readmes_picture_is_drawn_from_a_run(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["draw_search.py", str(finished), "--out", str(tmp_path / "a.svg")])
    runpy.run_path(str(ROOT / "benchmarks/draw_search.py"), run_name="__main__")
    labels = list(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert labels.count("temperature (dotted)") == 4 and {"switch", "self-attention"} <= set(labels)


def test_the_verdict_of_a_fine_tuned_model_has_its_score_before(own_run):
    scores = read_json(own_run / "metrics.json")["datasets"]["people"]
    changed(own_run / "metrics.json", before={"people": scores | {"mAP": 0.123}})
    assert cli("report", own_run).status == 0 and "before this training: 12.3" in opening(own_run)
    held_out = {"tracks": 40, "before": 0.5, "statistics": 0.6, "after": 0.7, "gain_interval": [0.1, 0.3]}
    changed(own_run / "metrics.json", site={"cameras": ["door"], "threshold": None, "held_out": held_out})
    assert cli("report", own_run).status == 0
    assert "before adapting: 12.3" in opening(own_run) and "from 50.0 to 70.0" in opening(own_run)


PLUGIN = """
from torch import nn
import reid_nas

reid_nas.register_operation("mine", lambda inputs, outputs, norm: nn.Conv2d(inputs, outputs, 1))
"""


def test_the_suggested_commands_work_elsewhere_after_a_run_with_a_plugin(people, tmp_path, monkeypatch):
    def afresh(*words):
        operations.OPERATIONS.pop("mine", None)
        monkeypatch.delitem(sys.modules, "my_cells", raising=False)
        return cli(*words)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_cells.py").write_text(PLUGIN)
    cells = [{"operation": "mine", "inner": ["batch", "instance"]}]
    (tmp_path / "s.yaml").write_text(yaml.dump({"stem": {"channels": 8}, "stages": [{"cells": cells}]}))
    run, quick = tmp_path / "my run", ("model.space=s.yaml", "search.steps=2", "train.steps=2")
    assert afresh("run", "--plugin", "my_cells.py", "--data", people, "--out", run, *TINY, *quick).status == 0

    monkeypatch.chdir(shutil.copytree(people / "query", tmp_path / "elsewhere/crops").parent)
    shutil.copy(min(people.glob("query/*")), "a.png")
    page = (run / "report.html").read_text(encoding="utf-8")
    commands = [shlex.split(html.unescape(one))[1:] for one in re.findall('class="command">(.*?)<', page)]
    assert {words[0] for words in commands} >= {"export", "derive", "query", "run"}
    left_out = ("--without", "osnet", "--without", "osnet_ain", "--without", "plain")
    for words in commands:
        outcome = afresh(*words, *["--random", 1, "--seeds", 1, *left_out] * (words[0] == "compare"))
        assert outcome.status == 0, outcome.err
    assert afresh("report", run, "--no-images").status == 0 and not (run / "report_pictures").exists()


def rows(svg):
    """Gives each row of a figure as its texts by class."""
    return [
        {
            kind: " ".join(text.text or "" for text in row.findall(f"*[@class='{kind}']"))
            for kind in ("title", "details", "shape", "share")
        }
        for row in ElementTree.fromstring(svg).findall("*[@class='part']")
    ]


def drawn(**arch):
    return rows(draw_architecture(Architecture.model_validate({"input": [64, 32]} | arch)))


def test_the_figure_gives_each_cells_choice_shape_and_share():
    cheap = {"operation": "pointwise", "attention": "channel", "outer": "instance"}
    cells = [{"operation": "skip"}, {"operation": "residual"}]
    stages = [{"channels": 8, "cells": [cheap]}, {"channels": 256, "entry": "conv", "cells": cells}]
    figure = drawn(stem={"channels": 8}, stages=stages, head={"features": 24})
    assert [(row["title"], row["shape"]) for row in figure] == [
        ("4×4 patches", "8 × 16×8"),
        ("pointwise", "8 × 16×8"),
        ("3×3 convolution", "256 × 8×4"),
        ("skip", "256 × 8×4"),
        ("residual", "256 × 8×4"),
        ("mean pool", "24"),
    ]
    assert figure[1]["details"] == "channel attention, outer instance norm"
    shares = [float(row["share"].rstrip("%")) for row in figure]
    # The residual cell has 98% of the multiply-adds.
    assert sum(shares) == pytest.approx(100, abs=0.4) and shares[4] > 50 and min(shares[:3]) > 0


def test_the_figure_shows_what_became_of_each_pretrained_block():
    forms = {64: ["keep", "skip"], 128: ["stride_1", "width_50"]}
    stages = [
        {"channels": width, "cells": [{"block": form, "operation": "skip"} for form in own]}
        for width, own in forms.items()
    ]
    figure = drawn(stem={"kind": "blocks", "backbone": "resnet18", "channels": 64}, stages=stages)
    assert [(row["title"], row["details"], row["shape"]) for row in figure[1:-1]] == [
        ("BasicBlock", "", "64 × 16×8"),
        ("skip", "", "64 × 16×8"),
        ("BasicBlock", "stride 1", "128 × 16×8"),
        ("BasicBlock", "50% of its width", "128 × 16×8"),
    ]


def test_a_whole_osnet_is_drawn_block_by_block(tmp_path):
    assert cli("export", STORED / "v2_more/torchreid.safetensors", "--out", tmp_path / "a.svg").status == 0
    figure = rows((tmp_path / "a.svg").read_bytes())
    widths = [int(row["shape"].split()[0]) for row in figure if row["title"] == "OSBlock"]
    assert widths == [64, 64, 96, 96, 128, 128] and "skip" not in [row["title"] for row in figure]


@pytest.mark.parametrize("name", ["v1/finished", "v2/finished", "v2_more/trials_interrupted"])
def test_a_stored_runs_report_shows_the_figure_that_is_exported(name, tmp_path):
    run, out = shutil.copytree(STORED / name, tmp_path / "run"), tmp_path / "arch.svg"
    assert cli("report", run).status == 0 and cli("export", run, "--out", out).status == 0
    assert f"data:image/svg+xml;base64,{base64.b64encode(out.read_bytes()).decode()}" in Page(run).links
    assert ("Pareto front" in Page(run).text) == (name != "v1/finished")
    assert ("--input rgb01" in Page(run).text) == (run / "metrics.json").exists()
    out.write_text("edited")
    assert cli("export", run, "--out", out).refused("--overwrite") and out.read_text() == "edited"
