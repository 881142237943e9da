"""The gap in time, thresholds and `query`, against plain loops."""

import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score, roc_curve
from support import STORED, cli

from reid_nas.data.dataset import Crop, labels_of
from reid_nas.retrieval import thresholds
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
    strangers = cosines[counts & ~same]
    for rate, at in scores["thresholds"].items():
        assert at["true_accept"] == pytest.approx(true[false <= float(rate)].max())
        assert (strangers >= at["cosine"] + 1e-6).sum() == int(float(rate) * len(strangers))
    assert scores_of(features, "euclidean", None)[0]["thresholds"] == scores["thresholds"]


def test_a_sample_of_many_pairs_gives_the_same_threshold(monkeypatch):
    features, cosines, same, _ = footage(300, 600)
    monkeypatch.setattr(thresholds, "_MOST_PAIRS", 40_000)
    pairs = thresholds.pair_cosines(features)
    cosine = thresholds.threshold_at(pairs.strangers, 0.01)
    assert len(pairs.strangers) <= 40_000 and (cosines[~same] >= cosine).mean() == pytest.approx(
        0.01, rel=0.2
    )


def test_too_few_strangers_give_no_threshold_and_equal_ones_do_not_pass():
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
