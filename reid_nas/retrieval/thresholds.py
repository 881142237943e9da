"""The cosines of matches and of strangers, and the thresholds that part them."""

from typing import NamedTuple

import numpy as np

from reid_nas.results import Distributions, Threshold
from reid_nas.retrieval.distances import prepare
from reid_nas.retrieval.features import Features

FALSE_ACCEPT_RATES = (0.01, 0.001)
_FEWEST_FALSE_ACCEPTS = 5
"""A threshold that rests on fewer pairs above it is chance."""
_MOST_PAIRS, _QUERIES_PER_BLOCK = 2**23, 32
_BINS = 50


class Pairs(NamedTuple):
    matches: np.ndarray
    strangers: np.ndarray


def pair_cosines(features: Features) -> Pairs:
    """Every match that counts; and every stranger, or beyond `_MOST_PAIRS` a fixed sample for each query."""
    labels, count = features.labels, len(features.query)
    points = prepare(features.query, features.gallery, "cosine").numpy()
    query, gallery = points[:count], points[count:]
    matches = [gallery[labels.matches(n, person)] @ query[n] for n, person in enumerate(labels.people())]
    rng, width = np.random.default_rng(0), max(1, _MOST_PAIRS // count)
    strangers = []
    for start in range(0, count, _QUERIES_PER_BLOCK):
        rows = slice(start, start + _QUERIES_PER_BLOCK)
        columns = slice(None) if width >= len(gallery) else rng.choice(len(gallery), width, replace=False)
        strangers.append((query[rows] @ gallery[columns].T)[labels.strangers(rows, columns)])
    return Pairs(np.concatenate(matches), np.concatenate(strangers))


def threshold_at(strangers: np.ndarray, rate: float) -> float | None:
    """The least cosine that at most `rate` of the strangers reach. None if they are too few to tell."""
    accepted = int(rate * len(strangers))
    if accepted < _FEWEST_FALSE_ACCEPTS:
        return None
    highest_refused = np.partition(strangers, -accepted - 1)[-accepted - 1]
    return float(np.nextafter(highest_refused, np.inf))


def thresholds_of(pairs: Pairs) -> dict[str, Threshold | None]:
    def at(rate: float) -> Threshold | None:
        cosine = threshold_at(pairs.strangers, rate)
        if cosine is None:
            return None
        return {"cosine": cosine, "true_accept": float((pairs.matches >= cosine).mean())}

    return {str(rate): at(rate) for rate in FALSE_ACCEPT_RATES}


def distributions_of(pairs: Pairs) -> Distributions:
    span = [float(end(cosines)) for cosines in pairs if len(cosines) for end in (np.min, np.max)]
    edges = np.linspace(min(span) - 1e-3, max(span) + 1e-3, _BINS + 1)
    matches, strangers = ((np.histogram(of, edges)[0] / max(len(of), 1)).tolist() for of in pairs)
    return {"edges": edges.tolist(), "matches": matches, "strangers": strangers}
