"""Compare two models on the same queries."""

import math
from dataclasses import replace
from typing import TypedDict

import numpy as np
from scipy import stats

from reid_nas.retrieval.metrics import Ranking


class Difference(TypedDict):
    """Holds one model's mAP minus another's, as fractions."""

    mAP: float
    mAP_interval: list[float]


def paired_difference(ranking: Ranking, baseline: Ranking, query_pids: np.ndarray) -> Difference:
    """Return how far a model's mAP lies above a baseline's, with a 95% interval from resampling people.

    Both rankings must be of the same queries, whose identities are `query_pids`. People who are hard for
    one model are mostly hard for the other, so this interval is narrower than the models' own suggest.
    """
    if not np.array_equal(ranking.queries, baseline.queries):
        raise ValueError("The two rankings are not of the same queries.")
    gains = replace(ranking, average_precision=ranking.average_precision - baseline.average_precision)
    mean = float(gains.average_precision.mean())
    people = len(np.unique(query_pids[ranking.queries]))
    if people < 2:
        return {"mAP": mean, "mAP_interval": [-1.0, 1.0]}
    # A bootstrap of few people is too narrow, so it is widened to match Student's t.
    widening = stats.t.ppf(0.975, people - 1) / stats.norm.ppf(0.975) * math.sqrt(people / (people - 1))
    ends = mean + widening * (np.array(gains.interval(query_pids)) - mean)
    return {"mAP": mean, "mAP_interval": [*map(float, ends.clip(-1, 1))]}
