"""Adapt a model to a site's cameras with no labels, and score the result on held-out tracks."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from reid_nas.config import Config
from reid_nas.data.dataset import encode
from reid_nas.data.images import normalise
from reid_nas.data.training_set import TrainingSet
from reid_nas.footage.labelling import people_of
from reid_nas.models.batch_norm import (
    batch_norms,
    frozen_statistics,
    read_statistics,
    reestimate_batch_norm,
    write_statistics,
)
from reid_nas.models.network import Network, Site
from reid_nas.results import MAP_TOLERANCE, Length, Result
from reid_nas.retrieval.association import Tracks, associate, associate_crops, cosines_of, sharing_a_frame
from reid_nas.retrieval.distances import evenly_chosen, mean_features, unit
from reid_nas.retrieval.embedder import embed_crops, embedder_of
from reid_nas.retrieval.features import Features
from reid_nas.retrieval.paired import paired_difference, query_gains
from reid_nas.retrieval.thresholds import threshold_at
from reid_nas.run_folder import RunFolder
from reid_nas.system.progress import log
from reid_nas.training.trainer import Runtime, Trainer

_FALSE_MATCH_RATE = 0.01
_SCORED_PER_TRACK, _MOST_CROPS = 12, 6000
_FEWEST_SCORED = 5
_BATCH, _FEWEST_IN_BATCH, _MOST_FOR_STATISTICS = 128, 16, 2048
_SITE_PRIOR = 64
"""A camera's own statistics count for half once it has this many crops."""
_CROPS_PER_TRACK, _MOST_LABELLED, _STRETCHES = 4, 16_000, 8
_FEWEST_TO_TRAIN, _MOST_PASSES = 500, 12
_SHARE_HELD_OUT = 0.15
_WITHIN_CAMERA, _ACROSS_CAMERAS = (0.03, 0.3), (0.2, 2.0)
"""The fewest and most false matches allowed per track. The most is kept low, as training reinforces them."""


class HeldOut:
    """Scores networks and sets thresholds on a few crops of each held-out track."""

    def __init__(self, tracks: TrainingSet):
        per_track = max(2, min(_SCORED_PER_TRACK, _MOST_CROPS // tracks.num_identities))
        self._data = tracks.subset(np.unique(evenly_chosen(tracks.pids, per_track)))

    def features(self, network: Network, by_camera: bool = True) -> np.ndarray:
        data = self._data
        embedder = embedder_of(network, data.size, next(network.parameters()).device)
        cameras = [data.camera_names[camera] if by_camera else "" for camera in data.camids]
        return embed_crops(embedder, list(data.images[data.rows]), cameras)

    def threshold(self, features: np.ndarray) -> float | None:
        """Return the cosine with a false match rate of 1%. The negatives are tracks that share a frame."""
        data = self._data
        if data.spans is None:
            return None
        pairs = sharing_a_frame(data.camids, data.spans)
        pairs = pairs[:, data.pids[pairs[0]] != data.pids[pairs[1]]]
        cosine = threshold_at(cosines_of(unit(features), pairs), _FALSE_MATCH_RATE)
        return cosine and min(1.0, cosine)

    def scores(self, features: Mapping[str, np.ndarray]) -> Result | None:
        """Return the mAP of each set of features, and a 95% interval of the gain from first to last."""
        labels, pids = self._data.labels_against_itself(), self._data.pids
        if (scored := len(set(pids[labels.matched()]))) < _FEWEST_SCORED:
            return None
        rankings = {name: Features(own, own, labels).ranking() for name, own in features.items()}
        first, *_, last = rankings.values()
        gain = paired_difference(query_gains(last, first), pids[last.queries])
        return {name: float(ranking.average_precision.mean()) for name, ranking in rankings.items()} | {
            "gain_interval": gain["mAP_interval"],
            "tracks": scored,
        }


def _position_in_time(data: TrainingSet) -> np.ndarray:
    """Return, for each crop, the share of its camera's tracks that began before its own."""
    first, shares = np.unique(data.pids, return_index=True)[1], np.empty(data.num_identities)
    for camera in np.unique(data.camids[first]):
        own = first[data.camids[first] == camera]
        own = own if data.spans is None else own[np.argsort(data.spans[own, 0], kind="stable")]
        shares[data.pids[own]] = np.arange(len(own)) / len(own)
    return shares[data.pids]


def sample_site(data: TrainingSet) -> TrainingSet:
    """Sample a large site in a few stretches of time. Unlike random tracks, they keep people who return."""
    counts = np.bincount(data.camids[evenly_chosen(data.pids, _CROPS_PER_TRACK)])
    if data.spans is None or counts.sum() <= _MOST_LABELLED:
        return data
    position_in_stretch = _position_in_time(data) * _STRETCHES % 1
    sample = data.subset(position_in_stretch * counts[data.camids] < _MOST_LABELLED / len(counts))
    log.info(
        f"Of {data.num_identities:,} tracks, {sample.num_identities:,} are used, from {_STRETCHES} stretches."
    )
    return sample


def _shuffled_batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng(0).permutation(rows), max(1, len(rows) // _BATCH))


def _images(network: Network, data: TrainingSet, rows: np.ndarray) -> Tensor:
    return normalise(data.images[data.rows[rows]]).to(next(network.parameters()).device)


def fit_statistics(network: Network, data: TrainingSet) -> dict[str, Tensor]:
    """Return BatchNorm statistics for each camera, and write the whole site's into the network."""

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
    """Embed the rows in batches of one camera, each normalised by its own BatchNorm statistics."""
    features, was_training = np.empty((len(rows), network.head.dim), np.float32), network.training
    network.eval()
    with frozen_statistics(network):
        for camera in np.unique(data.camids[rows]):
            for batch in _shuffled_batches(np.flatnonzero(data.camids[rows] == camera)):
                for norm in batch_norms(network):
                    norm.train(len(batch) >= _FEWEST_IN_BATCH)
                features[batch] = network(_images(network, data, rows[batch])).cpu()
    network.train(was_training)
    return features


def _linked(tracks: Tracks) -> np.ndarray:
    return associate(tracks, negatives_allowed=_ACROSS_CAMERAS)[0]


def likely_tracks(features: np.ndarray, cameras: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Cluster unlabelled crops into tracks within each camera, and return each crop's track."""
    tracks = np.arange(len(features))
    for camera in np.unique(cameras):
        rows = np.flatnonzero(cameras == camera)
        tracks[rows] = rows[associate_crops(features[rows], cameras[rows], spans[rows], _WITHIN_CAMERA)]
    return encode(tracks.tolist())


def _has_tracks(data: TrainingSet) -> bool:
    return data.num_identities < len(data.pids)


@dataclass(frozen=True)
class SiteLabeller:
    """Makes pseudo-labels for `adapt`, by linking tracks on features that are normalised by camera."""

    relabel_at: Sequence[float] = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875)

    def __call__(self, network: Network, data: TrainingSet, scale: float) -> tuple[np.ndarray, np.ndarray]:
        assert data.spans is not None
        chosen = np.sort(evenly_chosen(data.pids, _CROPS_PER_TRACK))
        features, tracks = features_by_camera(network, data, chosen), data.pids
        if not _has_tracks(data):  # so each crop is an identity of its own, and all are chosen
            tracks = likely_tracks(features, data.camids, data.spans)
        people = people_of(features, tracks[chosen], data.camids[chosen], data.spans[chosen], _linked)[tracks]
        log.info(
            f"The {'tracks' if _has_tracks(data) else 'crops'} are taken for {people.max() + 1:,} people."
        )
        return people, mean_features(features, people[chosen])


def _held_out_mask(data: TrainingSet) -> np.ndarray:
    """Return a mask of the crops of each camera's latest tracks, which unlike random ones share frames."""
    if data.spans is None or not _has_tracks(data):
        return np.zeros(len(data.pids), bool)
    return _position_in_time(data) >= 1 - _SHARE_HELD_OUT - 1e-9


def without_held_out(data: TrainingSet) -> TrainingSet:
    return data.subset(~_held_out_mask(data))


def train_on_site(
    network: Network, data: TrainingSet, config: Config, runtime: Runtime, folder: RunFolder
) -> Length:
    """Train on pseudo-labels, which are made anew several times during the training."""
    if len(data.pids) < _FEWEST_TO_TRAIN:
        log.info(f"With under {_FEWEST_TO_TRAIN} crops, training would do harm: only statistics are fitted.")
        return {"steps": 0, "epochs": 0.0, "seconds": 0.0}
    most = _MOST_PASSES * len(data.pids) // config.train.batch_size + 1
    if config.train.steps and config.train.steps > most:
        log.info(
            f"train.steps is cut to {most}, since more would overfit so few crops. train.epochs is not cut."
        )
        config = config.changed(train={"steps": most})
    return Trainer(network, data, config, runtime, labeller=SiteLabeller()).fit(folder)


def fit_to_site(network: Network, start: Network | None, data: TrainingSet, trained: bool) -> Network:
    """Give the network the site's BatchNorm statistics, thresholds and scores, and return it.

    If training lowered the held-out score, return a copy of `start` with the site's statistics instead.
    """
    network.site = Site(fit_statistics(network, data))
    if not _has_tracks(data) and (data.spans is None or np.isinf(data.spans).any()):
        return network  # without tracks or frames, no two crops are known to be different people
    # Training pushes its own negatives apart, so a threshold set on them would pass too many others.
    is_unseen = _held_out_mask(data) if trained else np.ones(len(data.pids), bool)
    held_out = HeldOut(data.subset(is_unseen) if is_unseen.any() else data)
    after, scores = held_out.features(network), None
    if start and is_unseen.any():
        untrained, untrained_features = network, after
        if trained:
            untrained = copy.deepcopy(start)
            untrained.site = Site(fit_statistics(untrained, data))
            untrained_features = held_out.features(untrained)
        features = {"before": held_out.features(start), "statistics": untrained_features, "after": after}
        scores = held_out.scores(features)
        if scores and scores["after"] < scores["statistics"] - MAP_TOLERANCE:
            log.info("Training lowered the score on the held-out tracks, so only the statistics are kept.")
            network, after = untrained, untrained_features
            scores = held_out.scores(features | {"after": after})
    site_threshold = held_out.threshold(held_out.features(network, by_camera=False))
    network.site = replace(
        network.site, threshold=site_threshold, camera_threshold=held_out.threshold(after), held_out=scores
    )
    return network
