"""Fitting a model to a site's cameras, with no labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.cluster import HDBSCAN
from torch import Tensor

from reid_nas.config import Config
from reid_nas.data.dataset import encode
from reid_nas.data.images import normalise
from reid_nas.data.training_set import TrainingSet
from reid_nas.footage.calibration import calibrated, latest_tracks
from reid_nas.footage.labelling import people_of
from reid_nas.models.network import Network, reestimate_batch_norm
from reid_nas.models.parts import batch_norms, frozen_statistics
from reid_nas.models.site import Site, read_statistics, write_statistics
from reid_nas.results import Length
from reid_nas.retrieval.centres import evenly_chosen, mean_features, unit
from reid_nas.run_folder import RunFolder
from reid_nas.system.progress import log
from reid_nas.training.loop import TrainingLoop
from reid_nas.training.trainer import Runtime, Trainer

_BATCH, _MOST_FOR_STATISTICS = 128, 2048
_SITE_PRIOR = 16
"""A camera's own statistics count for half once it has this many crops."""
_CROPS_PER_TRACK = 8
_FEWEST_TO_TRAIN = 500


def _shuffled_batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng(0).permutation(rows), max(1, len(rows) // _BATCH))


def _images(network: Network, data: TrainingSet, rows: np.ndarray) -> Tensor:
    return normalise(data.images[data.rows[rows]]).to(next(network.parameters()).device)


def fit_statistics(network: Network, data: TrainingSet) -> dict[str, Tensor]:
    """A set for each camera, and in the network itself one for the whole site."""

    def estimated(rows: np.ndarray) -> Tensor:
        batches = _shuffled_batches(rows)[: _MOST_FOR_STATISTICS // _BATCH]
        reestimate_batch_norm(network, (_images(network, data, batch) for batch in batches))
        return read_statistics(network)

    site, cameras = estimated(np.arange(len(data.rows))), {}
    for camera, name in enumerate(data.camera_names):
        rows = np.flatnonzero(data.camids == camera)
        own = estimated(rows) if 1 < len(rows) < len(data.rows) else site
        cameras[name] = site.lerp(own, len(rows) / (len(rows) + _SITE_PRIOR))
    write_statistics(network, site)
    return cameras


@torch.no_grad()
def features_by_camera(network: Network, data: TrainingSet, rows: np.ndarray) -> np.ndarray:
    """In one pass: each batch is of one camera, and is normalised by its own statistics."""
    features, was_training = np.empty((len(rows), network.head.dim), np.float32), network.training
    network.eval()
    with frozen_statistics(network):
        for camera in np.unique(data.camids[rows]):
            for batch in _shuffled_batches(np.flatnonzero(data.camids[rows] == camera)):
                for norm in batch_norms(network):
                    norm.train(len(batch) >= _SITE_PRIOR)
                features[batch] = network(_images(network, data, rows[batch])).cpu()
    network.train(was_training)
    return features


def likely_tracks(features: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """For bare crops: the clusters within each camera. A crop that is in none stands alone."""
    tracks = -1 - np.arange(len(features))
    for camera in np.unique(cameras):
        rows = np.flatnonzero(cameras == camera)
        if len(rows) > 2:
            points = unit(features[rows])
            clusters = HDBSCAN(2, 2, metric="precomputed", copy=False).fit_predict(
                (1 - points @ points.T).clip(0).astype(float)
            )
            tracks[rows[clusters >= 0]] = camera * len(features) + clusters[clusters >= 0]
    return encode(tracks.tolist())


def _has_tracks(data: TrainingSet) -> bool:
    return data.num_identities < len(data.pids)


@dataclass(frozen=True)
class SiteLabeller:
    moments: Sequence[float] = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875)
    false_links: float = 3.0

    def __call__(self, network: Network, data: TrainingSet, scale: float) -> tuple[np.ndarray, np.ndarray]:
        assert data.spans is not None
        chosen = evenly_chosen(data.pids, _CROPS_PER_TRACK)
        features, tracks = features_by_camera(network, data, chosen), data.pids
        if not _has_tracks(data):  # so each crop is an identity of its own, and all are chosen
            tracks = likely_tracks(features, data.camids[chosen])[np.argsort(chosen)]
        people = people_of(
            features, tracks[chosen], data.camids[chosen], data.spans[chosen], self.false_links
        )[tracks]
        log.info(
            f"The {'tracks' if _has_tracks(data) else 'crops'} are taken for {people.max() + 1:,} people."
        )
        return people, mean_features(features, people[chosen])


def adapt_to_site(
    network: Network, data: TrainingSet, config: Config, runtime: Runtime, folder: RunFolder
) -> Length:
    calibration = data
    length: Length = {"steps": 0, "epochs": 0.0, "seconds": 0.0}
    if len(data.pids) < _FEWEST_TO_TRAIN:
        log.info(f"With under {_FEWEST_TO_TRAIN} crops, training would do harm: only statistics are fitted.")
    else:
        # Training pushes its own strangers apart, so a threshold set on them would let in too many others.
        seen, unseen = data.set_aside(latest_tracks(data) if _has_tracks(data) else ())
        length = TrainingLoop(Trainer(network, seen, config, runtime, labeller=SiteLabeller()), folder).run()
        calibration = unseen or data

    def fit() -> tuple[Site, Tensor]:
        network.site = Site(fit_statistics(network, data))
        return calibrated(network, calibration), read_statistics(network)

    network.site, statistics = runtime.dist_env.on_rank0(fit)
    write_statistics(network, statistics)
    return length
