"""The cosines of matches and of strangers, and the thresholds that part them."""

import math
from typing import NamedTuple

import numpy as np

from reid_nas.results import Distributions, Threshold
from reid_nas.retrieval.distances import prepare, unit
from reid_nas.retrieval.features import Features

FALSE_ACCEPT_RATES = (0.01, 0.001)
_FEWEST_FALSE_ACCEPTS = 5
"""A threshold that rests on fewer pairs above it is chance."""
_MOST_PAIRS, _QUERIES_PER_BLOCK = 2**23, 32
_BINS = 50
NEIGHBOURS = 240
"""The nearest cosines that a tail is fitted to. The first eighth, which may be matches, do not move it."""
FALSE_ALARMS = 0.05
"""The most that `query` accepts of people who are not in the gallery."""
FEWEST_IN_GALLERY = 20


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


class Tail(NamedTuple):
    """How alike each row's most alike strangers are, found with no labels.

    Nearly all of anyone's neighbours are strangers, and the count of those within a cosine distance grows
    as a power of it (Houle, 2017). Two ranks give that power, and it is carried on to nearer distances.
    """

    rank: np.ndarray
    distance: np.ndarray
    """The cosine distance at that rank."""
    exponent: np.ndarray

    @classmethod
    def fit(cls, distances: np.ndarray) -> "Tail":
        """Fit each row of cosine distances, which rises and may end in NaN. Under four values give NaN."""
        rows, counts = np.arange(len(distances)), np.isfinite(distances).sum(1)
        near, far = np.maximum(np.minimum(counts, NEIGHBOURS // 2) // 4, counts // 8), 3 * counts // 4
        inner, outer = (np.where(near > 0, distances[rows, at].clip(1e-6), np.nan) for at in (near, far))
        return cls(near + 0.5, inner, np.log(outer / inner) / np.log((far + 0.5) / (near + 0.5)))

    def cosine(self, strangers: float) -> np.ndarray:
        """Return, for each row, the cosine that this many of its strangers are expected to reach."""
        return 1 - self.distance * (strangers / self.rank) ** self.exponent


def query_threshold(cosines: np.ndarray, gallery: np.ndarray) -> float | None:
    """Return the cosine that nothing reaches if the query's person is absent, save at `FALSE_ALARMS`.

    `gallery` has the features of each appearance, and `cosines` their cosines to the query.
    """
    if len(cosines) < FEWEST_IN_GALLERY:
        return None
    # A large gallery of bare crops has many of each person, so the fit begins further out.
    nearest = np.sort(1 - cosines)[: max(NEIGHBOURS, 8 * math.isqrt(len(cosines)))]
    # A quarter of the rate leaves room for the error of the fit.
    fitted = Tail.fit(nearest[None]).cosine(FALSE_ALARMS / 4)[0]
    # Where one person fills the gallery, anyone else in it stands out from them, and would pass.
    sample = unit(gallery[:: math.ceil(len(gallery) / 256)])
    return float(max(fitted, np.quantile(sample @ sample.T, 0.75)))
