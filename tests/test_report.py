import csv
import json
import os
import re
import shutil
from html.parser import HTMLParser

import pytest
from PIL import Image
from scipy.spatial import distance
from support import STORED, TINY, cli, read_json

from reid_nas import Embedder
from reid_nas.report.published import published_scores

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
        "a gap of",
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
    assert page.embedded() == 0 and page.photographs() == 84
    beside = {finished / link for link in page.links if not link.startswith(("data:image/svg", "#"))}
    assert beside == set((finished / "report_pictures").iterdir())
    assert {Image.open(file).size for file in beside} == {(64, 128)}


def test_pictures_are_embedded_only_while_that_is_asked(own_run):
    assert cli("report", own_run, "--embed-images").status == 0
    assert (Page(own_run).embedded(), Page(own_run).photographs()) == (84, 0)
    assert not (own_run / "report_pictures").exists()
    assert cli("report", own_run).status == 0
    assert (Page(own_run).embedded(), Page(own_run).photographs()) == (0, 84)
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

    monkeypatch.chdir(tmp_path)
    pair = list(map(shutil.copy, sorted(people.glob("query/*")), ["a.png", "b.png"]))
    names = {}
    exec(re.search(r"from reid_nas import.*?\*\* 0.5", Page(run).text, re.DOTALL)[0], names)
    assert names["cosine"] == pytest.approx(1 - distance.cosine(*Embedder.load(run)(pair)), abs=1e-5)
