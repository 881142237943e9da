"""What a site's held-out tracks show of a model: its scores there, and its threshold."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from reid_nas.data.training_set import TrainingSet
from reid_nas.footage.association import cosines_of, sharing_a_frame
from reid_nas.models.network import Network
from reid_nas.results import Result
from reid_nas.retrieval.centres import evenly_chosen, unit
from reid_nas.retrieval.embedder import embed_crops, embedder_of
from reid_nas.retrieval.features import Features
from reid_nas.retrieval.thresholds import threshold_at

_FALSE_ACCEPTS = 0.01
_CROPS_PER_TRACK, _MOST_CROPS = 12, 6000
_FEWEST_SCORED = 5


class HeldOut:
    """A few crops of each of some tracks."""

    def __init__(self, tracks: TrainingSet):
        chosen = evenly_chosen(
            tracks.pids, max(2, min(_CROPS_PER_TRACK, _MOST_CROPS // tracks.num_identities))
        )
        self._data = tracks.subset(np.isin(np.arange(len(tracks.pids)), chosen))

    def features(self, network: Network, by_camera: bool = True) -> np.ndarray:
        data = self._data
        embedder = embedder_of(network, data.size, next(network.parameters()).device)
        cameras = [data.camera_names[camera] if by_camera else "" for camera in data.camids]
        return embed_crops(embedder, list(data.images[data.rows]), cameras)

    def threshold(self, features: np.ndarray) -> float | None:
        """Return the cosine that lets in 1% of the pairs that share a frame, and so are different people."""
        data = self._data
        if data.spans is None:
            return None
        pairs = sharing_a_frame(data.camids, data.spans)
        pairs = pairs[:, data.pids[pairs[0]] != data.pids[pairs[1]]]
        cosine = threshold_at(cosines_of(unit(features), pairs), _FALSE_ACCEPTS)
        return cosine and min(1.0, cosine)

    def scores(self, features: Mapping[str, np.ndarray]) -> Result | None:
        """Return the mAP of each set of features, and a 95% interval of the gain from first to last."""
        labels, pids = self._data.labels_against_itself(), self._data.pids
        if (scored := len(set(pids[labels.matched()]))) < _FEWEST_SCORED:
            return None
        rankings = {name: Features(own, own, labels).ranking() for name, own in features.items()}
        first, *_, last = rankings.values()
        gain = replace(last, average_precision=last.average_precision - first.average_precision)
        return {name: float(ranking.average_precision.mean()) for name, ranking in rankings.items()} | {
            "gain_interval": gain.interval(pids),
            "tracks": scored,
        }
