"""`adapt` and `link`, on a site whose tracks are known to be generated people."""

import csv
import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score
from support import cli
from test_resume import interrupted

import reid_nas
from reid_nas.footage.adaptation import SiteLabeller
from reid_nas.footage.association import Tracks, associate, sharing_a_frame
from reid_nas.footage.labelling import people_of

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


def planted_tracks(people, cameras, noise):
    rng, truth = np.random.default_rng(0), np.tile(np.arange(people), cameras)
    camids = np.repeat(np.arange(cameras), people)
    features = rng.normal(size=(people, 64))[truth] + noise * rng.normal(size=(len(truth), 64))
    features += 2 * rng.normal(size=(cameras, 64))[camids]
    spans = np.stack([truth, truth + 20], axis=1).astype(float)
    return Tracks.of_crops(features, np.arange(len(truth)), camids, spans), truth


def test_the_default_threshold_finds_planted_people_whatever_each_camera_adds():
    tracks, truth = planted_tracks(200, 4, noise=0.7)
    assert adjusted_rand_score(truth, associate(tracks, tracks.threshold())) > 0.95


def test_look_alikes_stay_apart_when_training_has_parted_the_known_strangers():
    """Four groups of six pass in turn. Each person has nothing in common with the five beside them."""
    features = 0.5 * np.tile(np.eye(6), (4, 1))
    features = np.hstack([features, np.sqrt(0.75) * np.eye(24)])
    frames = np.repeat(np.arange(4.0), 6)
    tracks = Tracks(features, np.zeros(24, int), np.stack([frames, frames], axis=1))
    assert len(set(associate(tracks, tracks.threshold()))) == 24


def test_few_false_links_are_taught_on_a_small_site():
    """Of 40 strangers, the first 20 are in view together and the rest pass one by one."""
    rng, merged = np.random.default_rng(0), []
    frames = np.maximum(np.arange(40.0), 19)
    for _ in range(20):
        features, spans = rng.normal(size=(40, 8)), np.stack([frames, frames], axis=1)
        people = people_of(features, np.arange(40), np.zeros(40, int), spans, SiteLabeller().false_links)
        merged.append(sum(a == b for a, b in combinations(people, 2)) / (40 * 39 / 2))
    assert np.mean(merged) < 0.01


def test_with_no_shared_frames_linking_is_average_linkage():
    tracks, _ = planted_tracks(30, 3, noise=0.6)
    apart = replace(tracks, cameras=np.arange(90))
    reference = fcluster(linkage(apart.features, "average", "cosine"), 1 - 0.5, "distance")
    assert adjusted_rand_score(reference, associate(apart, 0.5)) == 1


def test_pairs_that_share_a_frame_are_all_found():
    rng = np.random.default_rng(0)
    cameras, spans = rng.integers(3, size=60), np.sort(rng.integers(100, size=(60, 2)), axis=1)
    wanted = {
        (a, b)
        for a, b in combinations(range(60), 2)
        if cameras[a] == cameras[b] and max(spans[[a, b], 0]) <= min(spans[[a, b], 1])
    }
    assert {tuple(sorted(pair)) for pair in sharing_a_frame(cameras, spans).T.tolist()} == wanted


@pytest.mark.parametrize("columns", [4, 2], ids=["tracks", "bare crops"])
def test_adapting_guesses_people_and_resumes_exactly(finished, site, tmp_path, monkeypatch, columns):
    monkeypatch.setattr("reid_nas.footage.adaptation._FEWEST_TO_TRAIN", 0)
    data = tmp_path / "site.csv"
    data.write_text("".join(",".join(line.split(",")[:columns]) + "\n" for line in site.read_text().split()))
    command = ("adapt", finished, "--data", data, "train.steps=8", "train.batch_size=32", *QUIET, "--out")
    guesses = re.findall(r"taken for (\d+) people", cli(*command, tmp_path / "whole").err)
    assert len(guesses) > 1 and all(20 <= int(count) < 120 for count in guesses)
    assert interrupted((*command, tmp_path / "parts"), "train", 4).status == 130
    assert cli(*command, tmp_path / "parts").status == 0
    whole, parts = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts"))
    np.testing.assert_equal(parts, whole)


def test_an_epoch_keeps_its_length_when_tracks_are_joined(site, tmp_path):
    """Each track of two crops fills a group of four alone, and joined tracks fill fewer."""
    command = ("train", "--arch", "market_10min", "--data", site, "--out", tmp_path, "--json", *QUIET)
    small = ("model.width=0.25", "data.height=64", "data.width=32", "train.batch_size=16")
    outcome = cli(*command, *small, "train.epochs=2")
    assert "taken for" in outcome.err
    assert outcome.json()["train"]["epochs"] == 2
