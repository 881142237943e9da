"""Scores among training identities that a network has not learnt from, and statistics that suit it."""

from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F

from reid_nas.arch import ArchSample
from reid_nas.data.augmentation import ONLY_FLIPS
from reid_nas.data.batches import Batches
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.batch_norm import reestimate_batch_norm
from reid_nas.models.network import Network, derive
from reid_nas.results import Validation
from reid_nas.retrieval.distances import evenly_chosen, mean_features
from reid_nas.retrieval.embedder import Embedder, embedder_of
from reid_nas.retrieval.features import Features
from reid_nas.training.teacher import MOST_COMPARED, Teacher, agreement, evenly_spaced

_STATISTICS_BATCH, _STATISTICS_STEPS = 32, 8
_IMAGES_PER_PERSON = 4


def _features(model: Network | Embedder, data: TrainingSet, chosen: np.ndarray) -> np.ndarray:
    if isinstance(embedder := model, Network):
        embedder = embedder_of(embedder, embedder.arch.size, next(embedder.parameters()).device)
    return embedder([data.images[row] for row in data.rows[chosen]])


def validation_scores(
    network: Network | Embedder, people: TrainingSet, most_images: int = 3000, teacher: Teacher | None = None
) -> Validation:
    """Score a network on these people. Crops with no labels are scored by agreement with the `teacher`."""
    if teacher and people.has_no_labels:
        chosen = evenly_spaced(len(people.rows), MOST_COMPARED)
        ranking = agreement(_features(network, people, chosen), teacher.features_of(people.rows[chosen]))
    else:
        people = people.first_people(most_images)
        features = _features(network, people, np.arange(len(people.rows)))
        if not np.isfinite(features).all():  # training reports that, with its remedy
            return {"mAP": 0.0, "rank1": 0.0}
        ranking = Features(features, features, people.labels_against_itself()).ranking()
    scores = ranking.scores()
    return {"mAP": scores["mAP"], "rank1": scores["rank1"]}


def refresh_statistics(network: Network, data: TrainingSet, seed: int) -> None:
    """Estimate the network's BatchNorm statistics again, from a few batches that are only flipped."""
    device = next(network.parameters()).device
    batches = Batches(
        data, ONLY_FLIPS, batch_size=_STATISTICS_BATCH, instances=1, seed=(seed, 3), device=device
    )
    images = (batches.at(step)["img"] for step in islice(range(len(batches)), _STATISTICS_STEPS))
    reestimate_batch_norm(network, (F.interpolate(one, network.arch.size, mode="bilinear") for one in images))


def derive_and_recalibrate(supernet: Network, picks: ArchSample, data: TrainingSet, seed: int) -> Network:
    """Return one path with the supernet's weights, and BatchNorm statistics of its own from `data`."""
    network = derive(supernet, picks)
    refresh_statistics(network, data, seed)
    return network


def imprint_classifier(network: Network, data: TrainingSet) -> None:
    """Start a new classifier at each person's mean features. A random one would undo what was learnt."""
    assert network.classifier is not None
    # BatchNorm follows the new data, as it will in training.
    as_in_training = derive_and_recalibrate(network, network.arch.first_path(), data, 0)
    chosen = evenly_chosen(data.pids, _IMAGES_PER_PERSON)
    centres = mean_features(_features(as_in_training, data, chosen), data.pids[chosen])
    network.classifier.imprint(torch.from_numpy(centres))
