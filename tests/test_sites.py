"""`adapt` and `link`, on a site whose tracks are known to be generated people."""

import csv
import re
from itertools import combinations

import numpy as np
import pytest
from support import cli

import reid_nas

QUIET = ("threads=1", "device=cpu", "precision=fp32")


@pytest.fixture(scope="module")
def site(people, tmp_path_factory):
    """A track for each person in each camera. Every four people are in view together."""
    path = tmp_path_factory.mktemp("site") / "site.csv"
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "camid", "track", "frame"])
        for shot, image in enumerate(sorted(people.glob("bounding_box_train/*"))):
            person, camera = map(int, re.match(r"(\d+)_c(\d+)", image.name).groups())
            table.writerow([image, camera, person, 1000 * (person // 4) + 1 + shot % 2])
    return path


def test_tracks_that_share_a_frame_are_never_one_person(finished, site, tmp_path):
    out = tmp_path / "people.csv"
    result = cli("link", finished, "--data", site, "--out", out, "--threshold=-1", "--json").json()
    rows = list(csv.DictReader(out.read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == result["tracks"] == 60
    assert len({row["person"] for row in rows}) == result["people"] < 60
    for a, b in combinations(rows, 2):
        if a["camid"] == b["camid"] and int(a["track"]) // 4 == int(b["track"]) // 4:
            assert a["person"] != b["person"]


def test_link_does_not_write_over_its_manifest(finished, site):
    before = site.read_bytes()
    assert cli("link", finished, "--data", site, "--out", site).refused("manifest itself")
    assert site.read_bytes() == before


def test_an_adapted_model_stores_its_threshold_and_differs_by_camera(finished, people, site, tmp_path):
    out = tmp_path / "adapted"
    result = cli("adapt", finished, "--data", site, "--out", out, "--json", *QUIET).json()
    assert reid_nas.Embedder.load(out).threshold == pytest.approx(result["site"]["threshold"])
    crops = sorted(people.glob("query/*"))[:2]
    first, second = (reid_nas.Embedder.load(out, camera=camera)(crops) for camera in ("1", "2"))
    assert not np.allclose(first, second, atol=1e-4)


def test_adapt_refuses_a_batch_in_pieces(finished, site, tmp_path):
    outcome = cli("adapt", finished, "--data", site, "--out", tmp_path / "run", "train.accumulate=2")
    assert outcome.refused("train.accumulate", "train.batch_size")


def test_a_refused_command_makes_no_folder(finished, people, tmp_path):
    assert cli("link", finished, "--data", people, "--out", tmp_path / "new/people.csv").refused("no tracks")
    assert not (tmp_path / "new").exists()
