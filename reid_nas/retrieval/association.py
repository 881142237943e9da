"""Find which tracks show the same person. Two tracks that share a frame never do.

A track's negatives are the tracks of other people.
"""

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
_NEGATIVES_ALLOWED = (0.03, 5.0)
"""How many of a track's negatives may reach its threshold: the first value if nobody appears twice, and
the second if people clearly do. Average linkage rejects most of those that reach it."""
COHESION = 0.88
"""Two groups join only if the mean cosine between them is at least this share of the mean within them."""
_KNOWN_NEGATIVES_ALLOWED = 0.005
_CLEAR_RECURRENCE = 0.6
_FEWEST_KNOWN_PAIRS = 10
_MOST_PAIRS = 2_000_000
_SAMPLE_STRIDES, _SMALLEST_SAMPLE = (1, 4, 8, 16, 32, 64), 30
_CAMERA_PRIOR = 10
"""With this many tracks, half of a camera's mean feature is subtracted. With more, the share nears 1."""
LEAST_COSINE = 0.3
"""The lowest threshold. Training on a site drives the cosines of its known negatives to 0, but not those of
its other negatives, so a threshold that is fitted to the known ones could be too low."""


@dataclass(frozen=True)
class Tracks:
    """Holds a mean feature, a camera and a span of frames for each track."""

    features: np.ndarray
    """[tracks, D], of unit length."""
    cameras: np.ndarray
    spans: np.ndarray
    """[tracks, 2]: the first and last frame."""

    @classmethod
    def of_crops(
        cls, features: np.ndarray, tracks: np.ndarray, cameras: np.ndarray, spans: np.ndarray
    ) -> "Tracks":
        """Build tracks from one row for each crop. Each camera's mean feature is subtracted."""
        first = np.unique(tracks, return_index=True)[1]
        means, cameras = mean_features(features, tracks), cameras[first]
        for camera in np.unique(cameras):
            own = cameras == camera
            means[own] -= means[own].sum(0) / (own.sum() + _CAMERA_PRIOR)
        return cls(unit(means), cameras, spans[first])

    def subset(self, rows: np.ndarray) -> "Tracks":
        return Tracks(self.features[rows], self.cameras[rows], self.spans[rows])

    def known_negatives(self) -> np.ndarray:
        """Return the cosines of the known negatives, which are the pairs of tracks that share a frame."""
        return cosines_of(self.features, sharing_a_frame(self.cameras, self.spans))

    def overlap(self, some: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Say whether tracks share a frame. The two arrays of indices are broadcast together."""
        first, last = self.spans.T
        same_camera = self.cameras[some] == self.cameras[others]
        return same_camera & (first[some] <= last[others]) & (first[others] <= last[some])


def sharing_a_frame(cameras: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return the pairs of tracks that share a frame, as [2, pairs]. Very many pairs are sampled evenly."""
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
    """Return the cosine of each pair of unit features. `pairs` holds their indices, as [2, pairs]."""
    blocks = np.array_split(pairs, 1 + pairs.shape[1] // 20_000, axis=1)
    return np.concatenate([np.einsum("nd,nd->n", features[one], features[other]) for one, other in blocks])


def associate(
    tracks: Tracks,
    threshold: float | None = None,
    negatives_allowed: tuple[float, float] = _NEGATIVES_ALLOWED,
    cohesion: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a person for each track, numbered from 0 by first appearance, and each track's threshold.

    This is average linkage along the edges of a nearest-neighbour graph, the strongest first. scikit-learn's
    agglomerative clustering cannot forbid pairs. A threshold is NaN where the candidates are too few.

    Without a `threshold`, each track's is fitted so that a number of its negatives between the two values
    of `negatives_allowed` reach it. With a `cohesion`, groups that are only look-alikes stay apart.
    """
    person = np.arange(len(tracks.cameras))
    distances, nearest = _candidates(tracks)
    cosines = 1 - distances[:, :_CANDIDATES]

    def margins(thresholds: np.ndarray) -> np.ndarray:
        return cosines - (thresholds[:, None] + thresholds[nearest]) / 2

    if threshold is None:
        tail = Tail.fit(distances)
        if (known := np.isfinite(tail.exponent)).any():  # a single track's exponent is noisy
            tail = tail._replace(exponent=np.median(tail.exponent[known]))
        has_partner = np.count_nonzero(margins(tail.cosine(1)) >= 0, axis=1) > 0
        thresholds = tail.cosine(_negatives_allowed(has_partner, *negatives_allowed))
        thresholds = np.fmin(thresholds, _above_known_negatives(tracks)).clip(LEAST_COSINE)
    else:
        thresholds = np.full(len(person), threshold)
    margin = margins(thresholds)
    ones, ranks = np.nonzero(margin >= 0)
    order = np.argsort(-margin[ones, ranks], kind="stable")
    # For each group: its tracks, the sum of their features, and the sum of their thresholds.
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
    """Say whether two groups are much less like each other than each is like itself.

    Two people in similar clothes pass any threshold, and only this tells them apart. One person in the light
    of two cameras gives the same pattern, so only groups that share a camera are tested.
    """
    sizes = np.array([len(some), len(others)])
    if sizes.min() < 2 or not np.isin(tracks.cameras[some], tracks.cameras[others]).any():
        return False
    within = (np.square(sums).sum(1) - sizes) / (sizes * (sizes - 1))
    return bool(sums[0] @ sums[1] / sizes.prod() < cohesion * within.mean())


def associate_crops(
    features: np.ndarray,
    cameras: np.ndarray,
    spans: np.ndarray,
    negatives_allowed: tuple[float, float] = _NEGATIVES_ALLOWED,
) -> np.ndarray:
    """Return a person for each crop that has no track. Crops without frames may always be joined.

    The thresholds assume that most of a crop's neighbours are negatives, so a person with many crops stays
    unjoined at first. Ever sparser samples of the unjoined crops are therefore clustered, and each crop
    outside a sample follows its nearest one inside.
    """
    people = np.arange(len(features))
    unshared_frames = -1 - people[:, None]
    crops = Tracks.of_crops(features, people, cameras, np.where(np.isfinite(spans), spans, unshared_frames))
    for stride in _SAMPLE_STRIDES:
        lone = np.flatnonzero(np.bincount(people)[people] == 1)
        sample, others = lone[::stride], np.setdiff1d(lone, lone[::stride])
        if stride > 1 and len(sample) < _SMALLEST_SAMPLE:
            break
        found, thresholds = associate(crops.subset(sample), negatives_allowed=negatives_allowed)
        people[sample] = sample[np.unique(found, return_index=True)[1]][found]
        cosines = crops.features[others] @ crops.features[sample].T
        nearest = cosines.argmax(1)
        follows = (np.bincount(found)[found] > 1)[nearest] & (cosines.max(1) >= thresholds[nearest])
        people[others[follows]] = people[sample[nearest[follows]]]
    return encode(people.tolist())


def _candidates(tracks: Tracks) -> tuple[np.ndarray, np.ndarray]:
    """Return each track's sorted distances to its neighbours, and the indices of the nearest few.

    Neighbours that share a frame with the track come last, with a distance of NaN.
    """
    found = nearest_neighbours(torch.from_numpy(tracks.features), NEIGHBOURS + 1, "cosine")
    distances, nearest = (part.numpy() for part in found)
    for column in range(nearest.shape[1]):
        distances[tracks.overlap(nearest[:, 0], nearest[:, column]), column] = np.nan
    order = np.argsort(distances, kind="stable")[:, :_CANDIDATES]
    return np.sort(distances), np.take_along_axis(nearest, order, 1)


def _negatives_allowed(has_partner: np.ndarray, fewest: float, most: float) -> float:
    """Return how many negatives may reach a threshold. It rises with the evidence that people recur.

    `has_partner` says whether each track has a neighbour at the cosine that one negative is expected to
    reach. If nobody recurs, 1/e of the tracks have none. Storey (2002) estimates the share of true effects in
    this way.
    """
    alone, chance, count = 1 - has_partner.mean(), math.exp(-1), len(has_partner)
    error = math.sqrt(2 * chance * (1 - chance) / count)
    recurrence = np.clip((1 - (alone + error) / chance) / _CLEAR_RECURRENCE, 0, 1)
    most = min(most, math.sqrt(count) / 6)
    return float(fewest * (most / fewest) ** recurrence)


def _above_known_negatives(tracks: Tracks) -> float:
    """Return a cosine far above those of tracks that share a frame.

    It serves a site of a few people, where most of a track's neighbours are not negatives.
    """
    distances = np.sort(1 - tracks.known_negatives())
    if len(distances) < _FEWEST_KNOWN_PAIRS:
        return math.nan
    share = _KNOWN_NEGATIVES_ALLOWED / len(tracks.cameras)
    return float(Tail.fit(distances[None, :NEIGHBOURS]).cosine(share * len(distances))[0])
