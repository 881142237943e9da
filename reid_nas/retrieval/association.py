"""Which tracks show the same person. Two that share a frame never do."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from reid_nas.data.dataset import encode
from reid_nas.retrieval.distances import mean_features, unit
from reid_nas.retrieval.rerank import nearest_neighbours
from reid_nas.retrieval.thresholds import NEIGHBOURS, Tail

MAX_TRACKS = 1_000_000
_CANDIDATES = 16
_STRANGERS = (0.03, 5.0)
"""How many of a track's strangers may reach its threshold: if nobody recurs, and if people clearly do.
Average linkage turns most of them down."""
COHESION = 0.88
"""Of two groups of one person's tracks, the mean cosine across them is at least this share of that within."""
_KNOWN_STRANGERS = 0.005
_CLEAR_RECURRENCE = 0.6
_FEWEST_KNOWN_PAIRS = 10
_MOST_PAIRS = 2_000_000
_THINNINGS, _FEWEST_THINNED = (1, 4, 8, 16, 32, 64), 30
_CAMERA_PRIOR = 10
"""A camera's mean feature counts for half once it has this many tracks."""
LEAST_COSINE = 0.3
"""Training on a site drives the cosines of its known strangers to 0, but not those of its other strangers."""


@dataclass(frozen=True)
class Tracks:
    features: np.ndarray
    """[tracks, D], of unit length."""
    cameras: np.ndarray
    spans: np.ndarray
    """[tracks, 2]: the first and last frame."""

    @classmethod
    def of_crops(
        cls, features: np.ndarray, tracks: np.ndarray, cameras: np.ndarray, spans: np.ndarray
    ) -> "Tracks":
        """From one row for each crop. What a camera adds to everyone's features is taken out."""
        first = np.unique(tracks, return_index=True)[1]
        means, cameras = mean_features(features, tracks), cameras[first]
        for camera in np.unique(cameras):
            own = cameras == camera
            means[own] -= means[own].sum(0) / (own.sum() + _CAMERA_PRIOR)
        return cls(unit(means), cameras, spans[first])

    def subset(self, rows: np.ndarray) -> "Tracks":
        return Tracks(self.features[rows], self.cameras[rows], self.spans[rows])

    def known_strangers(self) -> np.ndarray:
        """Return the cosines of the pairs that share a frame."""
        return cosines_of(self.features, sharing_a_frame(self.cameras, self.spans))

    def overlap(self, some: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Say whether tracks share a frame. The two arrays of numbers are broadcast together."""
        first, last = self.spans.T
        same_camera = self.cameras[some] == self.cameras[others]
        return same_camera & (first[some] <= last[others]) & (first[others] <= last[some])


def sharing_a_frame(cameras: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """[2, pairs] of tracks; an even sample of them, where there are very many."""
    pairs, rng = [], np.random.default_rng(0)
    most = max(1, _MOST_PAIRS // len(cameras))
    for camera in np.unique(cameras):
        own = np.flatnonzero(cameras == camera)
        own = own[np.argsort(spans[own, 0], kind="stable")]
        ends = np.searchsorted(spans[own, 0], spans[own, 1], "right")
        for place, end in enumerate(ends):
            others = own[place + 1 : end]
            others = others if len(others) <= most else rng.choice(others, most, replace=False)
            pairs.append(np.stack([np.full(len(others), own[place]), others]))
    return np.concatenate(pairs, axis=1)


def cosines_of(features: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    blocks = np.array_split(pairs, 1 + pairs.shape[1] // 20_000, axis=1)
    return np.concatenate([np.einsum("nd,nd->n", features[one], features[other]) for one, other in blocks])


def associate(
    tracks: Tracks,
    threshold: float | None = None,
    strangers: tuple[float, float] = _STRANGERS,
    cohesion: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a person for each track, numbered from 0 by first appearance, and each track's threshold.

    This is average linkage along the edges of a nearest-neighbour graph, the strongest first. scikit-learn's
    agglomerative clustering cannot forbid pairs. A threshold is NaN where the candidates are too few.
    """
    person = np.arange(len(tracks.cameras))
    distances, nearest = _candidates(tracks)
    cosines = 1 - distances[:, :_CANDIDATES]

    def margins(thresholds: np.ndarray) -> np.ndarray:
        return cosines - (thresholds[:, None] + thresholds[nearest]) / 2

    if threshold is None:
        tail = Tail.fit(distances)
        if (known := np.isfinite(tail.exponent)).any():  # one row's is noisy
            tail = tail._replace(exponent=np.median(tail.exponent[known]))
        has_partner = np.count_nonzero(margins(tail.cosine(1)) >= 0, axis=1) > 0
        thresholds = tail.cosine(_strangers_allowed(has_partner, *strangers))
        thresholds = np.fmin(thresholds, _beyond_known_strangers(tracks)).clip(LEAST_COSINE)
    else:
        thresholds = np.full(len(person), threshold)
    margin = margins(thresholds)
    ones, ranks = np.nonzero(margin >= 0)
    order = np.argsort(-margin[ones, ranks], kind="stable")
    members, sums, needed = [[track] for track in person.tolist()], tracks.features.copy(), thresholds.copy()
    for one, other in zip(ones[order].tolist(), nearest[ones, ranks][order].tolist(), strict=True):
        kept, joined = person[one], person[other]
        some, others = members[kept], members[joined]
        least = (needed[kept] * len(others) + needed[joined] * len(some)) / 2
        if kept == joined or sums[kept] @ sums[joined] < least:
            continue
        if cohesion and _are_look_alikes(tracks, some, others, sums[[kept, joined]], cohesion):
            continue
        if not tracks.overlap(np.array(some)[:, None], np.array(others)).any():
            person[others] = kept
            some += others
            sums[kept] += sums[joined]
            needed[kept] += needed[joined]
    return encode(person.tolist()), thresholds


def _are_look_alikes(
    tracks: Tracks, some: list[int], others: list[int], sums: np.ndarray, cohesion: float
) -> bool:
    """Two people in like clothes pass any threshold, but each is still more like themselves.

    So is one person in two cameras' light, and therefore only groups that share a camera are judged.
    """
    sizes = np.array([len(some), len(others)])
    if sizes.min() < 2 or not np.isin(tracks.cameras[some], tracks.cameras[others]).any():
        return False
    within = (np.square(sums).sum(1) - sizes) / (sizes * (sizes - 1))
    return bool(sums[0] @ sums[1] / sizes.prod() < cohesion * within.mean())


def associate_crops(
    features: np.ndarray, cameras: np.ndarray, spans: np.ndarray, strangers: tuple[float, float] = _STRANGERS
) -> np.ndarray:
    """Return a person for each bare crop. Without frames, any two may be joined.

    Thresholds take most of a crop's neighbours for strangers, so a person with many crops stays unjoined.
    Ever thinner samples of those left are therefore joined, and the others follow their nearest.
    """
    people = np.arange(len(features))
    crops = Tracks.of_crops(
        features, people, cameras, np.where(np.isfinite(spans), spans, -1 - people[:, None])
    )
    for stride in _THINNINGS:
        lone = np.flatnonzero(np.bincount(people)[people] == 1)
        sample, others = lone[::stride], np.setdiff1d(lone, lone[::stride])
        if stride > 1 and len(sample) < _FEWEST_THINNED:
            break
        found, thresholds = associate(crops.subset(sample), strangers=strangers)
        people[sample] = sample[np.unique(found, return_index=True)[1]][found]
        cosines = crops.features[others] @ crops.features[sample].T
        nearest = cosines.argmax(1)
        follows = (np.bincount(found)[found] > 1)[nearest] & (cosines.max(1) >= thresholds[nearest])
        people[others[follows]] = people[sample[nearest[follows]]]
    return encode(people.tolist())


def _candidates(tracks: Tracks) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances to each track's nearest that share no frame with it, and the first few of them."""
    found = nearest_neighbours(torch.from_numpy(tracks.features), NEIGHBOURS + 1, "cosine")
    distances, nearest = (part.numpy() for part in found)
    for column in range(nearest.shape[1]):
        distances[tracks.overlap(nearest[:, 0], nearest[:, column]), column] = np.nan
    order = np.argsort(distances, kind="stable")[:, :_CANDIDATES]
    return np.sort(distances), np.take_along_axis(nearest, order, 1)


def _strangers_allowed(has_partner: np.ndarray, fewest: float, most: float) -> float:
    """Be as lenient as the site shows that people recur.

    `has_partner` says whether each track has one at the cosine that one of its strangers should reach.
    If nobody recurs, 1/e of them have none. Storey (2002) estimates a share of true effects in this way.
    """
    alone, chance, count = 1 - has_partner.mean(), math.exp(-1), len(has_partner)
    error = math.sqrt(2 * chance * (1 - chance) / count)
    recurrence = np.clip((1 - (alone + error) / chance) / _CLEAR_RECURRENCE, 0, 1)
    most = min(most, math.sqrt(count) / 6)
    return float(fewest * (most / fewest) ** recurrence)


def _beyond_known_strangers(tracks: Tracks) -> float:
    """Return a cosine far above those of tracks that share a frame.

    It serves a site of a few people, where most of a track's neighbours are not strangers.
    """
    distances = np.sort(1 - tracks.known_strangers())
    if len(distances) < _FEWEST_KNOWN_PAIRS:
        return math.nan
    share = _KNOWN_STRANGERS / len(tracks.cameras)
    return float(Tail.fit(distances[None, :NEIGHBOURS]).cosine(share * len(distances))[0])
