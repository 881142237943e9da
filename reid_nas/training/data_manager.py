"""What the engine learns from at each step: images, labels, a teacher's targets and held-out people."""

from bisect import bisect
from typing import Any

import torch

from reid_nas.config import AugmentConfig, Config, Recipe
from reid_nas.data.augmentation import ONLY_FLIPS
from reid_nas.data.batches import Batches
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.network import Network
from reid_nas.system.distributed import DistEnv
from reid_nas.system.progress import log
from reid_nas.training.losses import Batch
from reid_nas.training.pseudo_labels import Labeller, PseudoLabels
from reid_nas.training.teacher import Teacher

_FEWEST_PEOPLE, _FEWEST_IMAGES = 4, 8
_HELD_OUT = "held_out."


class DataManager:
    """Gives a stage's batches. It is the engine's data manager, as `ImageDataManager` is in torchreid.

    A batch is made in two parts. `sample` is the host's part, and `prepare` is the device's, which a CUDA
    graph can record.

    Args:
        labeller: Guesses the people in tracks or bare crops, as the training goes on.
        held_out: People from whom only the architecture's logits learn.
    """

    def __init__(
        self,
        data: TrainingSet,
        config: Config,
        recipe: Recipe,
        seed: tuple[int, ...],
        device: torch.device,
        dist_env: DistEnv,
        *,
        teacher: Teacher | None = None,
        labeller: Labeller | None = None,
        held_out: TrainingSet | None = None,
    ):
        self._data, self._config, self._recipe, self._seed = data, config, recipe, seed
        self._device, self._dist_env, self._teacher, self._labeller = device, dist_env, teacher, labeller
        self.labels = None if data.spans is None else PseudoLabels(data, device)
        self.train_loader = self._batches(data, config.augment, recipe, seed)
        self.test_loader: dict[str, Any] = {}  # the job scores the network once it is trained
        self.steps_per_epoch = len(self.train_loader)
        """The batches in the first epoch. It stays fixed, so that relabelling moves no milestone."""
        if teacher and labeller is teacher:
            self.steps_per_epoch = max(1, len(data.pids) // recipe.batch_size)
        self.held_out = held_out and self._held_out_batches(held_out)

    def _batches(
        self,
        data: TrainingSet,
        augment: AugmentConfig,
        recipe: Recipe,
        seed: tuple[int, ...],
        as_unseen_site: bool = False,
    ) -> Batches:
        return Batches(
            data,
            augment,
            batch_size=recipe.batch_size,
            instances=recipe.instances,
            seed=seed,
            device=self._device,
            rank=self._dist_env.rank,
            ranks=self._dist_env.size,
            as_unseen_site=as_unseen_site,
        )

    def _held_out_batches(self, people: TrainingSet) -> Batches:
        recipe = self._recipe
        sizes = {"instances": max(2, recipe.instances), "batch_size": recipe.batch_size // recipe.accumulate}
        return self._batches(
            people,
            ONLY_FLIPS,
            recipe.model_copy(update=sizes),
            (self._config.seed, 2),
            self._config.search.objective == "unseen",
        )

    def sample(self, step: int, with_held_out: bool) -> Batch:
        """Choose this step's images and their augmentation."""
        number = self._teacher.batch_at(step) if self._teacher else step
        sampled = self.train_loader.sample_batch(number)
        if self._teacher:
            sampled["teacher"] = self._teacher.targets(self.train_loader, number)
        if self.held_out and with_held_out:
            sampled |= {_HELD_OUT + key: one for key, one in self.held_out.sample_batch(step).items()}
        return sampled

    def prepare(self, sampled: Batch, scale: float) -> dict[str, Any]:
        """Turn what was sampled into the engine's batch, at `scale` times the stored resolution."""
        batch: dict[str, Any] = self.train_loader.augment(sampled, scale)
        batch |= {key: sampled[key] for key in ("teacher", "noise") if key in sampled}
        held_out = {key.removeprefix(_HELD_OUT): one for key, one in sampled.items() if _HELD_OUT in key}
        if self.held_out and held_out:
            batch["held_out"] = self.held_out.augment(held_out, scale)
        if self.labels:
            batch["class_mask"] = self.labels.class_mask(batch["pid"])
        return batch

    def relabel(self, network: Network, progress: float, scale: float) -> None:
        """Guess the people anew if the labeller is due, and point the classifier at them."""
        labeller, labels = self._labeller, self.labels
        if not (labeller and labels and (due := bisect(labeller.relabel_at, progress)) > labels.rounds_done):
            return
        people, centres = self._dist_env.on_rank0(lambda: labeller(network, self._data, scale))
        labels.rounds_done = due
        labels.adopt(people)
        self.follow_labels()
        assert network.classifier is not None
        network.classifier.imprint(torch.from_numpy(centres))

    def follow_labels(self) -> None:
        """Draw the batches by the latest guess of the people."""
        if self.labels:
            self.train_loader = self._batches(
                self.labels.data, self._config.augment, self._recipe, self._seed
            )

    def warn_of_thin_batches(self, stage: str) -> None:
        recipe, loss = self._recipe, self._config.loss
        pids = self._dist_env.concatenated(self.train_loader.at(0)["pid"])
        people, at_once = len(pids.unique()), len(pids) // self._dist_env.size // recipe.accumulate
        needs_matches = loss.retrieval or loss.triplet
        if needs_matches and recipe.instances == 1:
            log.warning(
                f"With {stage}.instances=1 a batch has few matches, which the losses on features need."
            )
        elif needs_matches and people < min(_FEWEST_PEOPLE, self.train_loader.data.num_identities):
            log.warning(f"The losses on features see only {people} people at once. Raise {stage}.batch_size.")
        if at_once < min(_FEWEST_IMAGES, len(pids)):
            log.warning(
                f"BatchNorm sees only {max(2, at_once)} images at once, which harms accuracy. "
                f"Lower {stage}.accumulate or the number of processes, or raise {stage}.batch_size."
            )
