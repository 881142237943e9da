"""Find the cosine thresholds that separate matches from negatives, which are pairs of different people."""

import math
from typing import NamedTuple

import numpy as np

from reid_nas.results import Distributions, Threshold
from reid_nas.retrieval.distances import prepare, unit
from reid_nas.retrieval.features import Features

_FALSE_MATCH_RATES = (0.01, 0.001)
_FEWEST_FALSE_MATCHES = 5
"""With fewer negatives above it, a threshold would be mostly noise."""
_MOST_PAIRS, _QUERIES_PER_BLOCK = 2**23, 32
_BINS = 50
NEIGHBOURS = 240
"""How many nearest distances a `Tail` is fitted to. The first eighth may be matches, and are ignored."""
FALSE_ALARMS = 0.05
"""The largest share of people who are not in the gallery for whom `query` may claim a match."""
_FEWEST_IN_GALLERY = 20


class Pairs(NamedTuple):
    matches: np.ndarray
    negatives: np.ndarray


def pair_cosines(features: Features) -> Pairs:
    """Return the cosines of all valid matches and of the negatives. Very many negatives are sampled."""
    labels, count = features.labels, len(features.query)
    points = prepare(features.query, features.gallery, "cosine").numpy()
    query, gallery = points[:count], points[count:]
    matches = [gallery[labels.matches(n, person)] @ query[n] for n, person in enumerate(labels.people())]
    rng, width = np.random.default_rng(0), max(1, _MOST_PAIRS // count)
    negatives = []
    for start in range(0, count, _QUERIES_PER_BLOCK):
        rows = slice(start, start + _QUERIES_PER_BLOCK)
        columns = slice(None) if width >= len(gallery) else rng.choice(len(gallery), width, replace=False)
        negatives.append((query[rows] @ gallery[columns].T)[labels.negatives(rows, columns)])
    return Pairs(np.concatenate(matches), np.concatenate(negatives))


def threshold_at(negatives: np.ndarray, rate: float) -> float | None:
    """Return the lowest cosine that at most `rate` of the negatives reach, or None if they are too few."""
    accepted = int(rate * len(negatives))
    if accepted < _FEWEST_FALSE_MATCHES:
        return None
    highest_refused = np.partition(negatives, -accepted - 1)[-accepted - 1]
    return float(np.nextafter(highest_refused, np.inf))


def thresholds_of(pairs: Pairs) -> dict[str, Threshold | None]:
    """Return the threshold and its true match rate for each false match rate."""

    def at(rate: float) -> Threshold | None:
        cosine = threshold_at(pairs.negatives, rate)
        if cosine is None:
            return None
        return {"cosine": cosine, "true_accept": float((pairs.matches >= cosine).mean())}

    return {str(rate): at(rate) for rate in _FALSE_MATCH_RATES}


def distributions_of(pairs: Pairs) -> Distributions:
    """Return histograms of the matches' and the negatives' cosines, on the same bins."""
    span = [float(end(cosines)) for cosines in pairs if len(cosines) for end in (np.min, np.max)]
    edges = np.linspace(min(span) - 1e-3, max(span) + 1e-3, _BINS + 1)
    matches, negatives = ((np.histogram(of, edges)[0] / max(len(of), 1)).tolist() for of in pairs)
    return {"edges": edges.tolist(), "matches": matches, "strangers": negatives}


class Tail(NamedTuple):
    """Estimates, without labels, how near each row's nearest negatives lie.

    Nearly all of an image's neighbours are negatives, and the number within a cosine distance grows as a
    power of that distance (Houle, 2017). The distances at two ranks give the power, which is then
    extrapolated to smaller distances.
    """

    rank: np.ndarray
    distance: np.ndarray
    """The cosine distance at that rank."""
    exponent: np.ndarray

    @classmethod
    def fit(cls, distances: np.ndarray) -> "Tail":
        """Fit each row of sorted cosine distances, which may end in NaN. Fewer than four values give NaN."""
        rows, counts = np.arange(len(distances)), np.isfinite(distances).sum(1)
        near, far = np.maximum(np.minimum(counts, NEIGHBOURS // 2) // 4, counts // 8), 3 * counts // 4
        inner, outer = (np.where(near > 0, distances[rows, at].clip(1e-6), np.nan) for at in (near, far))
        return cls(near + 0.5, inner, np.log(outer / inner) / np.log((far + 0.5) / (near + 0.5)))

    def cosine(self, negatives: float) -> np.ndarray:
        """Return, for each row, the cosine that this many of its negatives are expected to reach."""
        return 1 - self.distance * (negatives / self.rank) ** self.exponent


def query_threshold(cosines: np.ndarray, gallery: np.ndarray) -> float | None:
    """Return a threshold that at most `FALSE_ALARMS` of absent people reach, or None for a tiny gallery.

    `gallery` has the features of each appearance, and `cosines` their cosines to the query.
    """
    if len(cosines) < _FEWEST_IN_GALLERY:
        return None
    # A large gallery of bare crops has many of each person, so the fit begins further out.
    nearest = np.sort(1 - cosines)[: max(NEIGHBOURS, 8 * math.isqrt(len(cosines)))]
    # A quarter of the rate leaves room for the error of the fit.
    fitted = Tail.fit(nearest[None]).cosine(FALSE_ALARMS / 4)[0]
    # If one person fills most of the gallery, the fit describes only them, and anyone else would pass it.
    sample = unit(gallery[:: math.ceil(len(gallery) / 256)])
    return float(max(fitted, np.quantile(sample @ sample.T, 0.75)))
