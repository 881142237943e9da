"""Which tracks show the same person. Two that share a frame never do."""

from dataclasses import dataclass

import numpy as np
import torch

from reid_nas.data.dataset import encode
from reid_nas.retrieval.centres import mean_features, unit
from reid_nas.retrieval.rerank import nearest_neighbours

_NEIGHBOURS = 16
_MOST_PAIRS = 2_000_000
_CAMERA_PRIOR = 10
"""A camera's mean feature counts for half once it has this many tracks."""
_FALSE_LINKS_PER_TRACK, _MOST_FALSE_ACCEPTS = 8.0, 0.05
"""On held-out training identities, F1 stops rising at these. Average linkage turns most such links down."""
_LEAST_COSINE = 0.3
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

    def threshold(
        self, false_links: float = _FALSE_LINKS_PER_TRACK, most_false_accepts: float = _MOST_FALSE_ACCEPTS
    ) -> float | None:
        """The cosine that a track's strangers pass `false_links` times. None if no two share a frame."""
        cosines = cosines_of(self.features, sharing_a_frame(self.cameras, self.spans))
        rate = min(most_false_accepts, false_links / len(self.cameras))
        return max(_LEAST_COSINE, float(np.quantile(cosines, 1 - rate))) if len(cosines) else None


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


def associate(tracks: Tracks, threshold: float) -> np.ndarray:
    """A person for each track, numbered from 0 by first appearance.

    Average linkage along the edges of a nearest-neighbour graph, the strongest first. scikit-learn's
    agglomerative clustering cannot forbid pairs.
    """
    count = len(tracks.cameras)
    distances, nearest = nearest_neighbours(torch.from_numpy(tracks.features), _NEIGHBOURS, "cosine")
    ones, ranks = np.nonzero(1 - distances.numpy() >= threshold)
    order = np.argsort(distances.numpy()[ones, ranks], kind="stable")
    person, members, sums = np.arange(count), [[track] for track in range(count)], tracks.features.copy()
    for one, other in zip(ones[order].tolist(), nearest.numpy()[ones, ranks][order].tolist(), strict=True):
        kept, joined = person[one], person[other]
        if kept == joined or sums[kept] @ sums[joined] < threshold * len(members[kept]) * len(
            members[joined]
        ):
            continue
        if not _share_a_frame(tracks, members[kept], members[joined]):
            person[members[joined]] = kept
            members[kept] += members[joined]
            sums[kept] += sums[joined]
    return encode(person.tolist())


def _share_a_frame(tracks: Tracks, some: list[int], others: list[int]) -> bool:
    (first, last), (other_first, other_last) = tracks.spans[some].T[:, :, None], tracks.spans[others].T
    same_camera = tracks.cameras[some][:, None] == tracks.cameras[others]
    return bool((same_camera & (first <= other_last) & (other_first <= last)).any())
