"""Compare two models on the same queries."""

import math
from typing import TypedDict

import numpy as np
from scipy import stats

from reid_nas.retrieval.metrics import Ranking, bootstrap_interval


class Difference(TypedDict):
    """Holds one model's mAP minus another's, as fractions."""

    mAP: float
    mAP_interval: list[float]


def query_gains(ranking: Ranking, baseline: Ranking) -> np.ndarray:
    """Return each query's average precision minus the baseline's."""
    if not np.array_equal(ranking.queries, baseline.queries):
        raise ValueError("The two rankings are not of the same queries.")
    return np.asarray(ranking.average_precision - baseline.average_precision)


def paired_difference(gains: np.ndarray, pids: np.ndarray) -> Difference:
    """Return the mean of the queries' gains, with a 95% interval from resampling their people.

    People who are hard for one model are mostly hard for the other, so this interval is narrower than the
    models' own suggest.
    """
    mean, people = float(gains.mean()), len(np.unique(pids))
    if people < 2:
        return {"mAP": mean, "mAP_interval": [-1.0, 1.0]}
    # A bootstrap of few people is too narrow, so it is widened to match Student's t.
    widening = stats.t.ppf(0.975, people - 1) / stats.norm.ppf(0.975) * math.sqrt(people / (people - 1))
    ends = mean + widening * (np.array(bootstrap_interval(gains, pids)) - mean)
    return {"mAP": mean, "mAP_interval": [*map(float, ends.clip(-1, 1))]}
