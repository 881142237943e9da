"""Make pseudo-labels by linking tracks into people, on the features of the network in training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from reid_nas.data.batches import scaled_size
from reid_nas.data.dataset import encode
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.network import Network
from reid_nas.retrieval.association import LEAST_COSINE, Tracks, associate
from reid_nas.retrieval.distances import evenly_chosen, mean_features
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.system.progress import log

_CROPS_PER_IDENTITY = 3
_FALSE_LINKS_PER_TRACK, _MAX_FALSE_MATCH_RATE = 25, 0.01


def people_of(
    features: np.ndarray,
    identities: np.ndarray,
    cameras: np.ndarray,
    spans: np.ndarray,
    link: Callable[[Tracks], np.ndarray],
) -> np.ndarray:
    """Return a person for each identity, given one row for each crop. Labelled people are never linked."""
    people, rows = np.arange(identities.max() + 1), ~np.isnan(spans[:, 0])
    numbers, own = np.unique(identities[rows], return_inverse=True)
    if len(numbers) > 1:
        people[numbers] = len(people) + link(Tracks.of_crops(features[rows], own, cameras[rows], spans[rows]))
    return encode(people.tolist())


def _linked_leniently(tracks: Tracks) -> np.ndarray:
    """Link tracks at a fixed false match rate. Early in training, features are too weak for `link`'s rule."""
    if not len(cosines := tracks.known_negatives()):
        return np.arange(len(tracks.cameras))
    rate = min(_MAX_FALSE_MATCH_RATE, _FALSE_LINKS_PER_TRACK / len(tracks.cameras))
    return associate(tracks, max(LEAST_COSINE, float(np.quantile(cosines, 1 - rate))))[0]


@dataclass(frozen=True)
class TrackLabeller:
    """Links tracks across cameras and visits, once the network has learnt from each camera's own tracks."""

    relabel_at: Sequence[float] = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)

    def __call__(self, network: Network, data: TrainingSet, scale: float) -> tuple[np.ndarray, np.ndarray]:
        assert data.spans is not None
        chosen, size = evenly_chosen(data.pids, _CROPS_PER_IDENTITY), scaled_size(data.size, scale)
        embedder = embedder_of(network, size, next(network.parameters()).device)
        features = embedder([data.images[row] for row in data.rows[chosen]])
        people = people_of(
            features, data.pids[chosen], data.camids[chosen], data.spans[chosen], _linked_leniently
        )
        log.info(f"{len(people):,} tracks are taken for {people.max() + 1:,} people.")
        return people[data.pids], mean_features(features, people[data.pids[chosen]])
