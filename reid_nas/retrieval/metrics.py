"""Compute CMC, mAP and mINP under the Market-1501 protocol."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from reid_nas.data.dataset import Labels
from reid_nas.system.errors import InputError

RANKS = (1, 5, 10, 20)
_RESAMPLES = 2000
Scores = dict[str, float]


@dataclass(frozen=True)
class Ranking:
    """Holds the results of a test. Each array has one value for each query that has a match."""

    queries: np.ndarray
    """Their positions among all the queries."""
    first_hit: np.ndarray
    """The rank of the first true match, from 1."""
    average_precision: np.ndarray
    trapezoid_precision: np.ndarray
    inverse_negative_penalty: np.ndarray
    total_queries: int

    def cmc(self, rank: int) -> float:
        return float((self.first_hit <= rank).mean())

    def map_interval(self, query_pids: np.ndarray) -> list[float]:
        """Return mAP's 95% interval, which is wide where few people were tested.

        The bootstrap alone would give 100% to 100% for two people who are both found. So the interval also
        allows for the share of the population that a sample of this size can miss entirely.
        """
        low, high = bootstrap_interval(self.average_precision, query_pids[self.queries])
        people, mean = len(np.unique(query_pids[self.queries])), self.average_precision.mean()
        represented = 0.025 ** (1 / people)  # the Clopper-Pearson lower bound
        return [min(low, float(represented * mean)), max(high, float(represented * mean + 1 - represented))]

    def scores(self) -> Scores:
        return {f"rank{rank}": self.cmc(rank) for rank in RANKS} | {
            "mAP": float(self.average_precision.mean()),
            "mAP_trapezoid": float(self.trapezoid_precision.mean()),
            "mINP": float(self.inverse_negative_penalty.mean()),
            "queries": self.total_queries,
            "queries_without_match": self.total_queries - len(self.queries),
        }


def bootstrap_interval(scores: np.ndarray, pids: np.ndarray) -> list[float]:
    """Return a 95% interval of the queries' mean score. It resamples people, whose queries score alike."""
    people = np.unique(pids, return_inverse=True)[1]
    sums, counts = np.bincount(people, scores), np.bincount(people)
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    means = [sums[drawn].sum() / counts[drawn].sum() for drawn in draws]
    return list(map(float, np.quantile(means, [0.025, 0.975])))


def rank(distances: Iterable[np.ndarray], labels: Labels) -> Ranking:
    """Score blocks of rows of the distance matrix.

    Only the ranks of the true matches matter, so only the items up to the last of them are sorted.
    A wrong item at the same distance as a true match ranks ahead of it.
    """
    if reason := labels.why_no_match():
        raise InputError(f"Cannot score: {reason}")
    people = list(labels.people())
    # Allocated once: small arrays that outlive each block would pin the freed blocks' memory.
    wrong_ahead, filled = np.empty(sum(map(len, people)), np.int64), 0
    counts = np.zeros(len(people), np.int64)
    for query, row in enumerate(itertools.chain.from_iterable(distances)):
        matches = row[labels.matches(query, people[query])]
        if len(matches):
            matches.sort()
            near = row <= matches[-1]
            if labels.footage:
                near &= labels.negatives(query)
            else:  # the same, without a pass over the gallery's labels
                near[people[query]] = False
            wrong = row.compress(near)
            wrong.sort()
            wrong_ahead[filled : filled + len(matches)] = wrong.searchsorted(matches, "right")
            counts[query], filled = len(matches), filled + len(matches)

    queries = np.flatnonzero(counts)
    counts = counts[queries]
    firsts = np.cumsum(counts) - counts
    hits = np.arange(counts.sum()) - np.repeat(firsts, counts) + 1
    ranks = wrong_ahead[:filled] + hits
    precision = hits / ranks
    precision_before = np.where(ranks > 1, (hits - 1) / np.maximum(ranks - 1, 1), 1)
    return Ranking(
        queries,
        ranks[firsts],
        np.add.reduceat(precision, firsts) / counts,
        np.add.reduceat((precision + precision_before) / 2, firsts) / counts,
        precision[firsts + counts - 1],
        len(labels.query_pids),
    )
