"""Score a model on a dataset."""

from collections.abc import Sequence

import numpy as np
import torch

from reid_nas.data.dataset import Crop, Dataset, Labels
from reid_nas.results import Queries, Result
from reid_nas.retrieval.distances import CPU, Metric, distance_rows
from reid_nas.retrieval.embedder import Embedder, embed_crops, known_cameras
from reid_nas.retrieval.features import Features
from reid_nas.retrieval.metrics import Ranking
from reid_nas.retrieval.thresholds import distributions_of, pair_cosines, thresholds_of
from reid_nas.system.distributed import SINGLE_PROCESS, DistEnv

_EXAMPLES, _MATCHES, _CMC_RANKS = 4, 8, 20


def features_of(embedder: Embedder, dataset: Dataset, dist_env: DistEnv = SINGLE_PROCESS) -> Features:
    """Embed the test split. Each rank embeds its share of the images, and every rank gets them all."""

    def embedded(crops: Sequence[Crop]) -> np.ndarray:
        own = crops[dist_env.share(len(crops))]
        shares = dist_env.gather(embed_crops(embedder, [c.path for c in own], [c.camid for c in own]))
        return shares[0] if dist_env.size == 1 else np.concatenate(shares)

    return Features(embedded(dataset.query), embedded(dataset.gallery), dataset.labels())


def scores_of(
    features: Features, metric: Metric, rerank: str | None, device: torch.device = CPU
) -> tuple[Result, Ranking]:
    """Return the scores, and the ranking without re-ranking."""
    ranking = features.ranking(metric, device)
    scores: Result = ranking.scores() | {
        "metric": metric,
        "thresholds": thresholds_of(pair_cosines(features)),
    }
    if (footage := features.labels.footage) and footage.min_gap:
        scores["min_gap_seconds"] = footage.min_gap
    if rerank:
        scores |= {"rerank": rerank, "reranked": features.ranking(metric, device, rerank).scores()}
    return scores, ranking


def query_details(dataset: Dataset, features: Features, ranking: Ranking, metric: Metric) -> Queries:
    """Gather what the report shows beyond the scores."""
    cameras = np.array([dataset.query[query].camid or "unknown" for query in ranking.queries])
    by_camera: Result = {}
    for camera in sorted(set(cameras), key=lambda name: (len(name), name)):
        own = cameras == camera
        by_camera[str(camera)] = {
            "queries": int(own.sum()),
            "rank1": float((ranking.first_hit[own] == 1).mean()),
            "mAP": float(ranking.average_precision[own].mean()),
        }

    def examples(order: np.ndarray) -> list[Result]:
        """Describe the first few queries in this order, with at most one of each person."""
        first_of_person = {dataset.query[ranking.queries[row]].pid: row for row in order[::-1]}
        rows = order[np.isin(order, list(first_of_person.values()))][:_EXAMPLES]
        queries, precisions = ranking.queries[rows], ranking.average_precision[rows]
        distances = next(distance_rows(features.query[queries], features.gallery, metric))
        return [
            _example(dataset, features.labels, query, to_gallery) | {"AP": float(precision)}
            for query, to_gallery, precision in zip(queries, distances, precisions, strict=True)
        ]

    order = np.argsort(ranking.average_precision, kind="stable")
    cmc = [ranking.cmc(rank) for rank in range(1, _CMC_RANKS + 1)]
    return {
        "dataset": dataset.name,
        "cmc": cmc,
        "cameras": by_camera,
        "cosines": distributions_of(pair_cosines(features)),
        "best": examples(order[::-1]),
        "worst": examples(order),
    }


def _example(dataset: Dataset, labels: Labels, query: int, distances: np.ndarray) -> Result:
    """Return a query's nearest gallery images, and the rank of its first true match."""
    correct = labels.gallery_pids == labels.query_pids[query]
    person = np.flatnonzero(correct)
    counted = labels.negatives(query)
    counted[labels.matches(query, person)] = True
    order = np.lexsort((correct, distances))
    order = order[counted[order]]
    first = int(correct[order].argmax())
    return {
        "path": dataset.query[query].path,
        "matches": [{"path": dataset.gallery[i].path, "correct": bool(correct[i])} for i in order[:_MATCHES]],
        "true_match": {"path": dataset.gallery[order[first]].path, "rank": first + 1},
    }


def cameras_used(embedder: Embedder, dataset: Dataset) -> Result:
    """Return the test's cameras whose names an adapted model knows, and whose statistics it thus used."""
    tested = {crop.camid for crop in (*dataset.query, *dataset.gallery)}
    used = [name for name in known_cameras(embedder) if name in tested]
    return {"camera_statistics": used} if used else {}
