"""The gap in time, thresholds and `query`, against plain loops."""

import itertools

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score, roc_curve
from support import STORED, cli

from reid_nas.data.dataset import Crop, labels_of
from reid_nas.retrieval import thresholds
from reid_nas.retrieval.distances import unit
from reid_nas.retrieval.features import Features
from reid_nas.retrieval.scoring import scores_of

MODEL = STORED / "v1" / "finished"


def footage(queries, gallery, same_camera=True, gap=2, within_camera=False):
    """Features, and for each pair its cosine, whether it is one person, and whether it counts."""
    rng = np.random.default_rng(0)
    drawn = rng.integers((12, 2, 8), size=(queries + gallery, 3)).tolist()
    crops = [
        Crop(f"{n}.jpg", f"{camera}/{pid}" if within_camera else str(pid), str(camera), time, time + 0.033)
        for n, (pid, camera, time) in enumerate(drawn)
    ]
    points = rng.normal(size=(12, 16))[[pid for pid, *_ in drawn]] + rng.normal(size=(len(crops), 16))
    labels = labels_of(crops[:queries], crops[queries:], same_camera, gap, within_camera)
    same, counts = np.zeros((2, queries, gallery), bool)
    for (row, a), (column, b) in itertools.product(enumerate(crops[:queries]), enumerate(crops[queries:])):
        same[row, column] = a.pid == b.pid
        if a.camid != b.camid:
            counts[row, column] = not within_camera
        else:
            counts[row, column] = a.pid != b.pid or (same_camera and abs(a.frame - b.frame) >= gap)
    cosines = 1 - cdist(points[:queries], points[queries:], "cosine")
    return Features(points[:queries], points[queries:], labels), cosines, same, counts


@pytest.mark.parametrize("rules", [(True, 2, False), (True, 0, False), (False, 2, False), (True, 3, True)])
def test_scores_and_thresholds_count_the_right_pairs(rules):
    features, cosines, same, counts = footage(50, 300, *rules)
    scores, _ = scores_of(features, "cosine", None)
    precisions = [
        average_precision_score(hits[kept], row[kept])
        for row, hits, kept in zip(cosines, same, counts, strict=True)
        if hits[kept].any()
    ]
    assert (
        scores["mAP"] == pytest.approx(np.mean(precisions)) and scores.get("min_gap_seconds", 0) == rules[1]
    )
    false, true, _ = roc_curve(same[counts], cosines[counts], drop_intermediate=False)
    negatives = cosines[counts & ~same]
    for rate, at in scores["thresholds"].items():
        assert at["true_accept"] == pytest.approx(true[false <= float(rate)].max())
        assert (negatives >= at["cosine"] + 1e-6).sum() == int(float(rate) * len(negatives))
    assert scores_of(features, "euclidean", None)[0]["thresholds"] == scores["thresholds"]


def test_a_sample_of_many_pairs_gives_the_same_threshold(monkeypatch):
    features, cosines, same, _ = footage(300, 600)
    monkeypatch.setattr(thresholds, "_MOST_PAIRS", 40_000)
    pairs = thresholds.pair_cosines(features)
    cosine = thresholds.threshold_at(pairs.negatives, 0.01)
    assert len(pairs.negatives) <= 40_000 and (cosines[~same] >= cosine).mean() == pytest.approx(
        0.01, rel=0.2
    )


def test_too_few_negatives_give_no_threshold_and_equal_ones_do_not_pass():
    found = scores_of(footage(20, 60)[0], "cosine", None)[0]["thresholds"]
    assert found["0.01"] and found["0.001"] is None
    assert thresholds.threshold_at(np.ones(1000, np.float32), 0.01) > 1


def test_query_marks_what_passes_and_says_when_nothing_does(people):
    asked = ("query", MODEL, next(people.glob("bounding_box_train/*")), "--gallery", people / "query")
    matches = cli(*asked, "--json").json()["matches"]
    assert [m["cosine"] for m in matches] == pytest.approx([1 - m["distance"] for m in matches], abs=1e-6)
    third = cli(*asked, "--json", "--top", 4, "--threshold", matches[2]["cosine"]).json()
    assert [m["passes"] for m in third["matches"]] == [True, True, True, False] and third["passing"] == 3
    printed = cli(*asked, "--threshold", 1).out
    assert "Cosine" in printed and "Nothing passes" in printed
    assert cli(*asked, "--threshold", 70).refused("cosine")


def dressed(count, rng):
    """People in a few outfits, some of them common, so that negatives are far more alike than by chance."""
    outfits = np.random.default_rng(1).normal(size=(2, 8, 64))
    top, bottom = rng.geometric(0.3, size=(2, count)) % 8
    return outfits[0, top] + outfits[1, bottom] + 2 * rng.normal(size=(count, 64))


@pytest.mark.parametrize(("count", "crops"), [(20, 1), (1, 30), (25, 10), (300, 1), (300, 10), (5000, 1)])
def test_few_absent_people_pass_whatever_the_gallery(count, crops):
    rng, passed = np.random.default_rng(0), []
    for _ in range(4):
        known = dressed(count, rng)
        seen = np.vstack([known.repeat(crops, 0), dressed(3, rng)])
        gallery = unit(seen + 0.5 * rng.normal(size=seen.shape))
        asked = np.vstack([dressed(60, rng), known[rng.integers(count, size=10)]])
        cosines = unit(asked + 0.5 * rng.normal(size=asked.shape)) @ gallery.T
        passed.append([row.max() >= thresholds.query_threshold(row, gallery) for row in cosines])
    absent, present = np.split(np.array(passed), [60], axis=1)
    assert absent.mean() <= 0.05 and (count == 1 or present.mean() > 0.8)


def test_query_says_what_its_threshold_means_and_claims_nothing_in_a_tiny_gallery(people, tmp_path):
    image = min(people.glob("bounding_box_train/*"))
    asked = ("query", MODEL, image, "--gallery")
    found = cli(*asked, image.parent, "--json").json()
    assert found["matches"][0]["passes"] and found["false_alarms"] == 0.05
    assert "5 of 100 people who are not there" in cli(*asked, image.parent).out
    alone = cli(*asked, image, "--json").json()
    assert alone["threshold"] is None and not alone["passing"] and not alone["matches"][0]["passes"]
    assert "No match is claimed" in cli(*asked, image).out


@pytest.mark.parametrize("size", [(640, 360), (160, 120), (360, 640), (480, 640)])
def test_a_whole_frame_is_refused_and_a_box_in_it_is_a_crop(people, tmp_path, size):
    crop, frame = min(people.glob("query/*")), Image.new("RGB", (640, 640))
    frame.paste(Image.open(crop), (16, 0))
    frame.crop((0, 0, *size)).save(tmp_path / "part.png")
    frame.crop((0, 0, 640, 360)).save(tmp_path / "frame.png")
    assert cli("query", MODEL, tmp_path / "part.png", "--gallery", crop).refused("whole frame", "#xywh=")
    found = cli("query", MODEL, f"{tmp_path / 'frame.png'}#xywh=16,0,64,128", "--gallery", crop, "--json")
    assert found.json()["matches"][0]["cosine"] > 0.999


def test_a_sheet_replaces_only_an_untouched_sheet(people, tmp_path):
    sheet = tmp_path / "sheet.png"
    command = ("query", MODEL, min(people.glob("query/*")), "--gallery", people / "query", "--sheet", sheet)
    assert cli(*command).status == cli(*command, "--top", 3).status == 0
    Image.open(sheet).rotate(180).save(sheet)
    before = sheet.read_bytes()
    assert cli(*command).refused("--overwrite") and sheet.read_bytes() == before
    assert cli(*command, "--overwrite").status == 0 and sheet.read_bytes() != before
