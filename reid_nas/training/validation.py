"""Scores among training identities that a network has not learnt from."""

import numpy as np

from reid_nas.arch import Picks
from reid_nas.config import AugmentConfig
from reid_nas.data.batches import Batches
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.derive import derive, reestimate_batch_norm
from reid_nas.models.network import Network
from reid_nas.results import Validation
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.retrieval.features import Features

_MOST_IMAGES = 3000
_STATISTICS_BATCH, _STATISTICS_STEPS = 32, 16


def validation_scores(network: Network, people: TrainingSet) -> Validation:
    people = people.first_people(_MOST_IMAGES)
    embedder = embedder_of(network, people.size, next(network.parameters()).device)
    features = embedder(people.images[people.rows])
    if not np.isfinite(features).all():  # training reports that, with its remedy
        return {"mAP": 0.0, "rank1": 0.0}
    scores = Features(features, features, people.labels_against_itself()).ranking().scores()
    return {"mAP": scores["mAP"], "rank1": scores["rank1"]}


def refresh_statistics(network: Network, data: TrainingSet, seed: int) -> None:
    device, plain = next(network.parameters()).device, AugmentConfig(shift=0, erase=0)
    batches = Batches(data, plain, batch_size=_STATISTICS_BATCH, instances=1, seed=(seed, 3), device=device)
    steps = range(min(len(batches), _STATISTICS_STEPS))
    reestimate_batch_norm(network, (batches.at(step)["img"] for step in steps))


def path_of(supernet: Network, picks: Picks, data: TrainingSet, seed: int) -> Network:
    """One path with the supernet's weights, and BatchNorm statistics of its own from `data`."""
    network = derive(supernet, supernet.arch.derive(picks))
    refresh_statistics(network, data, seed)
    return network
