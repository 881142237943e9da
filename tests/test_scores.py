import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import binomtest
from support import cli

from reid_nas.data.dataset import Labels
from reid_nas.retrieval import distances, rerank
from reid_nas.retrieval.features import Features
from reid_nas.retrieval.metrics import Ranking, bootstrap_interval, rank
from reid_nas.system import torchreid_parts as torchreid


def naive(matrix, labels):
    rows = []
    for row, pid, camid in zip(matrix, labels.query_pids, labels.query_camids, strict=True):
        items = zip(row, labels.gallery_pids, labels.gallery_camids, strict=True)
        ranked = sorted((distance, p == pid) for distance, p, c in items if (p, c) != (pid, camid))
        places = [place for place, (_, hit) in enumerate(ranked, 1) if hit]
        if places:
            at = [n / place for n, place in enumerate(places, 1)]
            before = [(n - 1) / (place - 1) if place > 1 else 1 for n, place in enumerate(places, 1)]
            rows.append(
                [places[0] <= k for k in (1, 5, 10, 20)] + [np.mean(at), np.mean(at + before), at[-1]]
            )
    keys = ("rank1", "rank5", "rank10", "rank20", "mAP", "mAP_trapezoid", "mINP")
    return dict(zip(keys, np.mean(rows, 0), strict=True)) | {
        "queries": len(matrix),
        "queries_without_match": len(matrix) - len(rows),
    }


def clustered(seed, queries=40, gallery=300, people=25, noise=1.0):
    rng = np.random.default_rng(seed)
    pids, camids = rng.integers(people, size=queries + gallery), rng.integers(3, size=queries + gallery)
    points = (rng.normal(size=(people, 16))[pids] + noise * rng.normal(size=(len(pids), 16))).astype(
        np.float32
    )
    return Features(
        points[:queries],
        points[queries:],
        Labels(pids[:queries], camids[:queries], pids[queries:], camids[queries:]),
    )


def saved(features, path, **changes):
    arrays = {
        "query_features": features.query,
        "gallery_features": features.gallery,
        **features.labels._asdict(),
    }
    np.savez(path, **arrays | changes)
    return path


def test_hit_miss_hit():
    scores = rank(
        [np.array([[1.0, 2, 3]])], Labels(*map(np.array, ([7], [0], [7, 8, 7], [1, 1, 1])))
    ).scores()
    assert [scores[key] for key in ("mAP", "mAP_trapezoid", "mINP")] == pytest.approx(
        [0.8333, 0.7917, 0.6667], abs=1e-4
    )


@given(st.integers(0, 9999), st.integers(1, 6), st.integers(1, 30), st.sampled_from([1, 3, 1000]))
def test_ranking_matches_a_naive_evaluator_ties_included(seed, queries, gallery, levels):
    labels = clustered(seed, queries, gallery, people=3).labels
    assume(labels.matched().any())
    matrix = np.random.default_rng(seed).integers(levels, size=(queries, gallery)).astype(np.float32)
    assert rank(np.array_split(matrix, 2), labels).scores() == pytest.approx(naive(matrix, labels))


@given(st.integers(0, 9999), st.sampled_from(["cosine", "euclidean"]))
def test_scores_match_torchreids(seed, metric):
    features = clustered(seed, 10, 90, 8)
    query_pids, query_camids, gallery_pids, gallery_camids = features.labels[:4]
    matrix = cdist(features.query, features.gallery, metric)
    cmc, mean_ap = torchreid.metrics.evaluate_rank(
        matrix, query_pids, gallery_pids, query_camids, gallery_camids
    )
    scores = features.ranking(metric).scores()
    assert [scores["rank1"], scores["rank10"], scores["mAP"]] == pytest.approx(
        [cmc[0], cmc[9], mean_ap], abs=1e-3
    )


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_chunks_and_extreme_scales_change_nothing(monkeypatch, metric):
    features = clustered(0)
    wanted = naive(cdist(features.query, features.gallery, metric), features.labels)
    monkeypatch.setattr(distances, "block_rows", lambda columns: 7)
    for scale in (1, 1e30, 1e-30):
        scaled = Features(features.query * scale, features.gallery * scale, features.labels)
        assert scaled.ranking(metric).scores() == pytest.approx(wanted)


@pytest.mark.parametrize("method", [None, "graph", "k-reciprocal"])
@pytest.mark.parametrize("value", [0, 0.3])
def test_equal_features_never_rank_first(value, method):
    features = clustered(0)
    flat = Features(
        np.full_like(features.query, value), np.full_like(features.gallery, value), features.labels
    )
    assert flat.ranking(rerank=method).scores()["rank1"] <= (0.15 if method else 0)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_k_reciprocal_gives_torchreids_distances(metric):
    features = clustered(1)
    query, gallery = features.query, features.gallery
    kind = "sqeuclidean" if metric == "euclidean" else metric  # as torchreid computes it
    wanted = torchreid.utils.re_ranking(
        cdist(query, gallery, kind), cdist(query, query, kind), cdist(gallery, gallery, kind)
    )
    np.testing.assert_allclose(
        np.concatenate(list(rerank.k_reciprocal(query, gallery, metric))), wanted, atol=1e-4
    )


@pytest.mark.parametrize("method", rerank.METHODS)
def test_reranking_helps_and_stands_beside_the_plain_scores(tmp_path, method):
    path = saved(clustered(2, 60, 600, 30, noise=0.9), tmp_path / "f.npz")
    plain, both = (
        cli("evaluate", "--features", path, "--json", *words).json() for words in ([], ["--rerank", method])
    )
    assert plain.items() < both.items() and both["reranked"]["mAP"] > plain["mAP"] + 0.03
    assert clustered(0, 2, 3, people=1).ranking(rerank=method).scores()["rank1"] == 1


def test_reranking_that_cannot_fit_is_refused_early(tmp_path, monkeypatch):
    monkeypatch.setattr(rerank, "memory_bytes", lambda: 1000)
    assert cli(
        "evaluate", "--features", saved(clustered(0), tmp_path / "f.npz"), "--rerank", "k-reciprocal"
    ).refused("GB")


def test_faulty_features_are_refused(tmp_path):
    features = clustered(0)
    faults = {
        "not finite": {"query_features": features.query * np.nan},
        "dimensions": {"query_features": features.query[:, :3]},
        "one row of each": {"gallery_pids": [1, 2]},
        "share no identity": {"query_pids": features.labels.query_pids + 99},
        "only one person": {"gallery_pids": np.zeros(300, int)},
        "Cannot read": {"query_pids": np.array([{}] * 40)},
    }
    for words, change in faults.items():
        assert cli("evaluate", "--features", saved(features, tmp_path / "f.npz", **change)).refused(
            words, "f.npz"
        )


def test_the_interval_resamples_people_and_not_queries():
    pids = np.repeat(np.arange(100), 9)
    precisions = np.random.default_rng(0).uniform(size=100)
    ranking = Ranking(np.arange(900), pids, precisions[pids], pids, pids, 900)
    error = 1.96 * precisions.std() / np.sqrt(100)
    assert bootstrap_interval(ranking.average_precision, pids) == pytest.approx(
        precisions.mean() + np.array([-error, error]), abs=error / 10
    )
    assert ranking.map_interval(pids) == bootstrap_interval(ranking.average_precision, pids)


@pytest.mark.parametrize("people", [2, 8, 100])
def test_a_perfect_score_has_the_exact_binomial_interval_of_its_people(people):
    pids = np.repeat(np.arange(people), 9)
    ranking = Ranking(np.arange(len(pids)), pids, np.ones(len(pids)), pids, pids, len(pids))
    assert ranking.map_interval(pids) == pytest.approx(binomtest(people, people).proportion_ci())


def test_stored_features_labelled_unknown_match_nothing(tmp_path):
    features = clustered(0)
    found = []
    for label in ("-1", "unknown"):
        pids = {
            k: np.where(v < 5, label, v.astype(str))
            for k, v in features.labels._asdict().items()
            if "pids" in k
        }
        found.append(cli("evaluate", "--features", saved(features, tmp_path / "f.npz", **pids), "--json"))
    assert found[0].json() == found[1].json() and found[1].json()["queries_without_match"] > 0
    assert [f"{(features.labels.gallery_pids < 5).sum()} gallery rows" in one.err for one in found] == [
        False,
        True,
    ]


def test_one_camera_is_scored_through_the_option_that_the_error_names(tmp_path):
    path = saved(clustered(0), tmp_path / "f.npz", query_camids=[1] * 40, gallery_camids=[1] * 300)
    assert cli("evaluate", "--features", path).refused("only one camera", "data.same_camera=true")
    assert (
        cli("evaluate", "--features", path, "--json", "data.same_camera=true").json()["queries_without_match"]
        == 0
    )
