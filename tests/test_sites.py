"""`adapt` and `link`, on a site whose tracks are known to be generated people."""

import csv
import re
import shutil
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
import torchreid
from safetensors.numpy import load_file
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score, average_precision_score
from support import cli, interrupted, read_json
from test_thresholds import dressed

import reid_nas
from reid_nas.data.training_set import TrainingSet
from reid_nas.footage.adaptation import likely_tracks, sample_site
from reid_nas.retrieval.association import COHESION, Tracks, associate, associate_crops, sharing_a_frame
from reid_nas.retrieval.distances import unit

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
    assert cli("link", finished, "--data", site, "--out", site, "--overwrite").refused("manifest itself")
    assert site.read_bytes() == before


@pytest.mark.parametrize("name", ["people.csv", "people.html"])
def test_link_replaces_only_its_own_untouched_files(finished, site, tmp_path, name):
    command = ("link", finished, "--data", site, "--out", tmp_path / "people.csv")
    assert cli(*command).status == cli(*command, "--threshold=0").status == 0
    (tmp_path / name).write_text((tmp_path / name).read_text() + "a correction")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    assert cli(*command).refused(name, "--overwrite")
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before
    assert cli(*command, "--overwrite").status == 0 and "a correction" not in (tmp_path / name).read_text()


def test_the_page_of_links_holds_no_pictures_unless_asked(finished, site, tmp_path):
    out, page = tmp_path / "people.csv", tmp_path / "people.html"
    reid_nas.link(finished, site, out, threshold=0)
    people = [row["person"] for row in csv.DictReader(out.read_text().splitlines())]
    shown = re.findall(r'src="([^"]*)"', page.read_text())
    assert len(shown) == sum(people.count(person) > 1 for person in people) > 0
    assert all((tmp_path / name).is_file() for name in shown)
    reid_nas.link(finished, site, out, threshold=0, embed_images=True)
    assert page.read_text().count("data:image/jpeg") == len(shown) and set(tmp_path.iterdir()) == {out, page}


def test_too_many_tracks_are_refused_before_any_crop_is_read(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("reid_nas.jobs.sites.MAX_TRACKS", 2)
    (tmp_path / "m.csv").write_text("path,track,camid\na.jpg,1,1\nb.jpg,2,1\nc.jpg,3,1\n")
    outcome = cli("link", finished, "--data", tmp_path / "m.csv", "--out", tmp_path / "people.csv")
    assert outcome.refused("3 tracks", "limit")


def test_query_says_where_and_when_once_for_each_track(finished, people, tmp_path):
    site, rows = tmp_path / "site", []
    for number, image in enumerate(sorted(people.glob("bounding_box_train/*"))[:36]):
        camera = ("door", "hall")[number % 2]
        (site / camera).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, site / camera)
        rows.append(
            {"path": f"{camera}/{image.name}", "camid": camera, "track": str(number // 6), "seconds": number}
        )
    table = ["path,camid,track,seconds", *(",".join(map(str, row.values())) for row in rows)]
    (site / "manifest.csv").write_text("\n".join(table))
    reid_nas.embed(finished, site, tmp_path / "g.npz")
    features = unit(reid_nas.Embedder.load(finished)([site / row["path"] for row in rows]))
    wanted = {}
    for row, cosine in zip(rows, features @ features[5], strict=True):
        wanted.setdefault((row["camid"], row["track"]), []).append((cosine, row["seconds"]))
    for gallery in (site, site / "manifest.csv", tmp_path / "g.npz"):
        found = reid_nas.query(finished, site / rows[5]["path"], gallery, top=1000)["matches"]
        assert sorted((m["camera"], m["track"]) for m in found) == sorted(wanted)
        for match in found:
            cosines, seconds = zip(*wanted[match["camera"], match["track"]], strict=True)
            assert match["cosine"] == pytest.approx(max(cosines), abs=1e-4)
            assert (match["first_seconds"], match["last_seconds"]) == (min(seconds), max(seconds))
        assert found[0]["path"] == str(site / rows[5]["path"])
    printed = cli("query", finished, site / rows[5]["path"], "--gallery", site / "hall").out
    assert re.search(r"hall +0 +1.0 s +5.0 s", printed.splitlines()[1]) and "door" not in printed


def test_an_adapted_model_stores_its_threshold_and_differs_by_camera(finished, people, site, tmp_path):
    out = tmp_path / "adapted"
    result = cli("adapt", finished, "--data", site, "--out", out, "--json", *QUIET).json()
    assert reid_nas.Embedder.load(out).threshold == pytest.approx(result["site"]["threshold"])
    crops = sorted(people.glob("query/*"))[:2]
    first, second = (reid_nas.Embedder.load(out, camera=camera)(crops) for camera in ("1", "2"))
    assert not np.allclose(first, second, atol=1e-4)
    (tmp_path / "other.csv").write_text(re.sub(r"jpg,3,", "jpg,roof,", site.read_text()))
    linked = cli("link", out, "--data", tmp_path / "other.csv", "--out", tmp_path / "people.csv", "--json")
    assert linked.json()["unknown_cameras"] == ["roof"] and "does not know these cameras: roof" in linked.err


def test_adapt_scores_tracks_that_it_did_not_train_on(finished, people, site, tmp_path, monkeypatch):
    """The training here wrecks the network, so only the statistics are to be kept."""
    monkeypatch.setattr("reid_nas.footage.adaptation._FEWEST_TO_TRAIN", 0)
    monkeypatch.setattr("reid_nas.footage.adaptation._SHARE_HELD_OUT", 0.4)
    trained_on = []

    def wrecking_loop(trainer, _):
        data = trainer.data.train_loader.data
        trained_on.extend(data.crops[row] for row in data.rows)
        for weight in trainer.network.parameters():
            weight.data.normal_(0, 10)
        return {"steps": 1, "epochs": 1.0, "seconds": 1.0}

    monkeypatch.setattr("reid_nas.footage.adaptation.Trainer.fit", wrecking_loop)
    outcome = cli("adapt", finished, "--data", site, "--out", tmp_path / "run", *QUIET)
    scores = read_json(tmp_path / "run/metrics.json")["site"]["held_out"]
    rows = [
        row
        for row in csv.DictReader(site.read_text().splitlines())
        if row["path"] not in {c.path for c in trained_on}
    ]
    assert scores["tracks"] == len(rows) / 2 == 24 and min(int(row["track"]) for row in rows) > 11

    def mean_precision(model, named):
        precisions = []
        for camera in "123":
            own = [row for row in rows if row["camid"] == camera]
            features = unit(
                reid_nas.Embedder.load(model, camera=camera if named else None)([row["path"] for row in own])
            )
            for n, query in enumerate(own):
                hits = np.delete([row["track"] == query["track"] for row in own], n)
                precisions.append(average_precision_score(hits, np.delete(features @ features[n], n)))
        return np.mean(precisions)

    assert scores["before"] == pytest.approx(mean_precision(finished, False))
    assert scores["after"] == scores["statistics"] == pytest.approx(mean_precision(tmp_path / "run", True))
    assert scores["gain_interval"][0] <= scores["after"] - scores["before"] <= scores["gain_interval"][1]
    assert "only the statistics are kept" in outcome.err and f"{scores['before']:.1%} before" in outcome.out


def test_of_a_large_site_only_stretches_of_every_camera_are_used(monkeypatch):
    monkeypatch.setattr("reid_nas.footage.adaptation._MOST_LABELLED", 640)
    tracks = np.arange(16_000) // 4
    frames = np.stack([tracks % 3200] * 2, axis=1).astype(float)
    names = tuple(map(str, range(4000)))
    data = TrainingSet(None, np.arange(16_000), tracks, tracks // 3200, ("busy", "quiet"), names, frames)
    sample = sample_site(data)
    assert np.bincount(sample.camids) == pytest.approx([320, 320], rel=0.15)
    assert (np.bincount(sample.pids) == 4).all()
    begun = np.unique(sample.spans[sample.camids == 0, 0])
    assert (np.diff(begun) > 1).sum() == 7 and begun[-1] > 2800


def test_a_torchreid_checkpoint_adapts(site, tmp_path, untimed):
    torch.save(
        torchreid.models.build_model("osnet_x0_25", 7, pretrained=False).state_dict(), tmp_path / "m.pt"
    )
    small = {"data.height": 64, "data.width": 32, "threads": 1}
    result = reid_nas.adapt(tmp_path / "m.pt", site, out=tmp_path / "run", overrides=small)
    assert result["site"]["cameras"] == ["1", "2", "3"] and result["site"]["held_out"]["tracks"] == 60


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
    assert adjusted_rand_score(truth, associate(tracks)[0]) > 0.95


@pytest.mark.parametrize(
    ("count", "cameras", "together"), [(30, 1, 3), (150, 1, 1), (150, 3, 5), (1200, 4, 1200)]
)
def test_strangers_stay_apart_where_nobody_recurs(count, cameras, together):
    apart = []
    for seed in range(3):
        rng, frames = np.random.default_rng(seed), np.arange(float(count)) // together
        features, spans = dressed(count, rng), np.stack([frames, frames], axis=1)
        people, _ = associate(Tracks.of_crops(features, np.arange(count), np.arange(count) % cameras, spans))
        apart.append(np.mean(np.bincount(people)[people] == 1))
    assert np.mean(apart) >= 0.9


def test_a_few_people_who_keep_coming_back_are_found():
    """Most of a track's neighbours are then no strangers, and only shared frames show what those are."""
    rng, truth, frames = np.random.default_rng(0), np.tile(np.arange(3), 20), np.arange(60.0) // 3
    features = rng.normal(size=(3, 64))[truth] + 0.3 * rng.normal(size=(60, 64))
    tracks = Tracks.of_crops(features, np.arange(60), np.zeros(60, int), np.stack([frames, frames], axis=1))
    assert adjusted_rand_score(truth, associate(tracks)[0]) == 1


@pytest.mark.parametrize("halves", ["people in like clothes", "one person in two cameras"])
def test_two_tight_groups_are_one_person_only_if_cameras_explain_the_gap(halves):
    rng, tracks = np.random.default_rng(0), np.arange(1200)
    clothes, half, is_one = tracks // 6, tracks // 3, halves.startswith("one")
    features = rng.normal(size=(200, 128))[clothes] + 0.6 * rng.normal(size=(400, 128))[half]
    features += 0.3 * rng.normal(size=features.shape)
    site = Tracks.of_crops(features, tracks, half % 2 * is_one, np.stack([tracks, tracks], 1).astype(float))
    people = associate(site, cohesion=COHESION)[0]
    assert adjusted_rand_score(clothes if is_one else half, people) > 0.95


def test_look_alikes_stay_apart_when_training_has_parted_the_known_negatives():
    """Four groups of six pass in turn. Each person has nothing in common with the five beside them."""
    rng, frames = np.random.default_rng(0), np.repeat(np.arange(4.0), 6)
    features = np.hstack([0.5 * np.tile(np.eye(6), (4, 1)), np.sqrt(0.75) * np.eye(24)])
    tracks = Tracks(
        unit(features + rng.normal(0, 0.01, (24, 30))), np.zeros(24, int), np.stack([frames] * 2, 1)
    )
    assert len(set(associate(tracks)[0])) == 24


def test_bare_crops_are_joined_only_where_people_have_several():
    rng, never = np.random.default_rng(0), np.tile([-np.inf, np.inf], (300, 1))
    cameras, people = np.arange(300) // 150, dressed(300, rng)
    tracks = likely_tracks(people, cameras, never)
    assert np.mean(np.bincount(tracks)[tracks] == 1) >= 0.9
    truth = np.arange(300) // 3
    tracks = likely_tracks(people[truth] + rng.normal(size=people.shape), cameras, never)
    assert adjusted_rand_score(truth, tracks) > 0.9


def test_with_no_shared_frames_linking_is_average_linkage():
    tracks, _ = planted_tracks(30, 3, noise=0.6)
    apart = replace(tracks, cameras=np.arange(90))
    reference = fcluster(linkage(apart.features, "average", "cosine"), 1 - 0.5, "distance")
    assert adjusted_rand_score(reference, associate(apart, 0.5)[0]) == 1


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
    # This model is too weak to show that people recur, so the default would link nobody.
    monkeypatch.setattr("reid_nas.footage.adaptation._ACROSS_CAMERAS", (2.0, 2.0))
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


@pytest.mark.parametrize("counts", [[4] * 200, [40] * 30, [200] * 8, [6] * 100 + [100] * 6, [1] * 500])
def test_bare_crops_are_joined_however_many_each_person_has(counts):
    rng, truth = np.random.default_rng(0), np.repeat(np.arange(len(counts)), counts)
    truth = rng.permutation(truth)
    features = unit(rng.normal(size=(len(counts), 64))[truth] + 0.5 * rng.normal(size=(len(truth), 64)))
    spans = np.tile([-np.inf, np.inf], (len(truth), 1))
    people = associate_crops(features.astype(np.float32), np.zeros(len(truth), int), spans)
    if max(counts) == 1:
        assert len(set(people)) > 0.9 * len(counts)
    else:
        assert adjusted_rand_score(truth, people) > 0.9
