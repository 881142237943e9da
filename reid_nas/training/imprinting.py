"""A new classifier for a network that is already trained."""

import copy

import torch

from reid_nas.data.training_set import TrainingSet
from reid_nas.models.network import Network
from reid_nas.retrieval.centres import evenly_chosen, mean_features
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.training.validation import refresh_statistics

_IMAGES_PER_PERSON = 4


def imprint_classifier(network: Network, data: TrainingSet) -> None:
    assert network.classifier is not None
    as_in_training = copy.deepcopy(network)  # where BatchNorm follows the new data
    refresh_statistics(as_in_training, data, 0)
    chosen = evenly_chosen(data.pids, _IMAGES_PER_PERSON)
    embedder = embedder_of(as_in_training, data.size, network.classifier.weight.device)
    features = embedder([data.images[row] for row in data.rows[chosen]])
    network.classifier.imprint(torch.from_numpy(mean_features(features, data.pids[chosen])))
