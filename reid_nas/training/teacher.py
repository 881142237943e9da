"""A trained model as a teacher: what it makes of each batch, and how closely a student follows it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_nas.data.batches import Batches
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.network import Network
from reid_nas.retrieval.association import associate_crops
from reid_nas.retrieval.distances import mean_features, unit
from reid_nas.retrieval.embedder import embedder_for
from reid_nas.retrieval.loader import open_model_spec
from reid_nas.retrieval.metrics import Ranking
from reid_nas.system.progress import log

_BATCHES_IN_A_PASS, _PASSES = 32, 4
_MOST_FOR_WHITENING, _SHRINKAGE = 1024, 5.0
_NEIGHBOURS, MOST_COMPARED = 5, 500


class Teacher:
    """Gives a trained model's features of each batch, as targets for a student.

    It sees the student's augmented crops (Beyer et al., 2022), but at its own size.
    That costs more than the student's step, so each batch is embedded once and shown several times.
    As a `Labeller` it joins bare crops into people, once, before the first step.
    """

    relabel_at = (0.0,)

    def __init__(self, teacher: str, data: TrainingSet, dim: int, device: torch.device):
        self._embedder, self._device = embedder_for(open_model_spec(teacher), device), device
        self._images = data.images_at(self._embedder.size)
        self._cached_targets: dict[int, tuple[Batches, int, Tensor]] = {}
        self._features: dict[bytes, np.ndarray] = {}
        # From the whole store, so that a search and its training have the same targets.
        sample = torch.from_numpy(self.features_of(evenly_spaced(len(self._images), _MOST_FOR_WHITENING)))
        self._mean, self._projection = sample.mean(0).to(device), _whitening(sample, dim).to(device)

    def features_of(self, rows: np.ndarray) -> np.ndarray:
        if (key := rows.tobytes()) not in self._features:
            self._features[key] = self._unit_features(rows)
        return self._features[key]

    def _unit_features(self, rows: np.ndarray) -> np.ndarray:
        return unit(self._embedder([self._images[row] for row in rows]))

    def _targets_of(self, features: Tensor) -> Tensor:
        return (F.normalize(features.to(self._device), dim=1) - self._mean) @ self._projection

    def __call__(self, network: Network, data: TrainingSet, scale: float) -> tuple[np.ndarray, np.ndarray]:
        return self.people_in(data)

    def people_in(self, data: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
        """Join bare crops into people. Return a person for each crop, and each person's mean target."""
        assert data.spans is not None
        log.info("The teacher is embedding the crops.")
        features = np.concatenate(
            [*map(self._unit_features, np.array_split(data.rows, 1 + len(data.rows) // 1000))]
        )
        targets = self._targets_of(torch.from_numpy(features)).cpu().numpy()
        people = associate_crops(targets, data.camids, data.spans)
        # In a video, the first clustering often joins only neighbouring frames, so it is done twice.
        first = np.unique(people, return_index=True)[1]
        people = associate_crops(mean_features(targets, people), data.camids[first], data.spans[first])[
            people
        ]
        log.info(f"The teacher takes the {len(people):,} crops for {people.max() + 1:,} people.")
        return people, mean_features(targets, people)

    @staticmethod
    def batch_at(step: int) -> int:
        """Return the number of the batch that is shown at this step."""
        return step // (_BATCHES_IN_A_PASS * _PASSES) * _BATCHES_IN_A_PASS + step % _BATCHES_IN_A_PASS

    def targets(self, batches: Batches, number: int) -> Tensor:
        place = number % _BATCHES_IN_A_PASS
        if self._cached_targets.get(place, ())[:2] != (batches, number):
            features = self._embedder.embed_batch(batches.taken_from(self._images, number))
            self._cached_targets[place] = batches, number, self._targets_of(features)
        return self._cached_targets[place][2]


def _whitening(features: Tensor, dim: int) -> Tensor:
    """Return a projection that damps what varies most at a site, which is more often camera than person.

    It keeps the `dim` strongest directions, and turns them to lie as near the teacher's own axes as they can.
    """
    variances, axes = (part[..., -dim:] for part in torch.linalg.eigh(features.T.double().cov()))
    left, _, right = torch.linalg.svd(axes[torch.arange(dim) % len(axes)].T, full_matrices=False)
    return (axes * (variances + _SHRINKAGE * variances.mean() + 1e-12).rsqrt() @ left @ right).float()


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Return up to `most` evenly spaced positions among `count`."""
    return np.linspace(0, count - 1, min(most, count)).round().astype(int)


def agreement(features: np.ndarray, teachers: np.ndarray) -> Ranking:
    """Score a student's ranking of some crops, with the teacher's five nearest to each as its matches."""

    def ranked(of: np.ndarray) -> np.ndarray:
        cosines = (points := unit(of)) @ points.T
        np.fill_diagonal(cosines, -np.inf)
        return np.argsort(-cosines, axis=1, kind="stable")

    nearest = ranked(teachers)[:, : min(_NEIGHBOURS, len(features) - 1)]
    ranks = 1 + np.sort(np.take_along_axis(ranked(features).argsort(axis=1), nearest, axis=1))
    precisions = np.arange(1, ranks.shape[1] + 1) / ranks
    mean = precisions.mean(1)
    return Ranking(np.arange(len(ranks)), ranks[:, 0], mean, mean, precisions[:, -1], len(ranks))
