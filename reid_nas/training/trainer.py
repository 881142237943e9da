"""A recipe put to work: the engine with its parts, and what each numbered step gives it."""

from bisect import bisect
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reid_nas.config import LossConfig
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.network import Network
from reid_nas.models.parts import statistics_by_group
from reid_nas.retrieval.embedder import Embedder
from reid_nas.spec.plan import Recipe, SupernetRecipe
from reid_nas.system.progress import log
from reid_nas.training.cuda_graph import CudaGraphStep
from reid_nas.training.engine import EngineParts, Gates, ImageSoftmaxNASEngine
from reid_nas.training.guard import skips_on_the_device
from reid_nas.training.objectives import Batch, ReidObjective
from reid_nas.training.optimisers import build_optimisers, lr_factor
from reid_nas.training.pseudo_labels import Labeller, PseudoLabels
from reid_nas.training.routes import RouteCounts
from reid_nas.training.runtime import Runtime

_AT_HALF_SIZE = 0.4
_FEWEST_IN_A_GROUP = 4
_FEWEST_PEOPLE, _FEWEST_IMAGES = 4, 8


def load_teacher(loss: LossConfig, device: torch.device) -> Embedder | None:
    if loss.teacher is None:
        return None
    return Embedder.load(loss.teacher, device=device.type, torchreid=loss.teacher_torchreid)


def _can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def _by_camera(batch: Batch) -> tuple[Batch, list[int]]:
    """The batch in order of camera, and the size of each group. Too small a one joins its neighbour."""
    order, sizes = batch["camid"].argsort(stable=True), [0]
    for count in batch["camid"].unique(return_counts=True)[1].tolist():
        if min(sizes[-1], count) < _FEWEST_IN_A_GROUP:
            sizes[-1] += count
        else:
            sizes.append(count)
    return {key: tensor[order] for key, tensor in batch.items()}, sizes


class Trainer:
    """Every random stream is seeded anew from the step's number, so none has to be saved to resume."""

    def __init__(
        self,
        network: Network,
        data: TrainingSet,
        recipe: Recipe,
        runtime: Runtime,
        seed: int,
        gates: Gates | None = None,
        labeller: Labeller | None = None,
    ):
        self.network, self.recipe, self.runtime, self._gates = network, recipe, runtime, gates
        self._seed = (seed, int(recipe.stage == "train"))
        self.batches = runtime.batches(data, recipe, self._seed)
        self.steps_per_epoch = len(self.batches)
        """As at the start: joined tracks fill fewer batches, which must not bring the milestones forward."""
        self._data, self._labeller = data, labeller
        self._labels = None if data.spans is None else PseudoLabels(data, runtime.device)
        self.routes = RouteCounts(network, data.camera_names)
        self.lr = 0.0
        self._optimisers = build_optimisers(network, recipe)
        self._teacher = load_teacher(recipe.loss, runtime.device)
        if self._teacher:
            self._teachers_images = data.images_at(self._teacher.size)
            runtime.dist_env.wait_for_all()
        network.trunk.set_recompute(recipe.recompute)
        self.engine = self._assemble()
        self._cuda_graph = None
        if recipe.cuda_graph and self._is_recordable():
            self._cuda_graph = CudaGraphStep(
                self._optimisers, gates.optimiser if gates else None, runtime.device
            )

    def _assemble(self) -> ImageSoftmaxNASEngine:
        recipe, runtime, network = self.recipe, self.runtime, self.network
        replicas = runtime.dist_env.replicated(
            network, bool(network.choices or self.routes.has_switches or network.arch.stem.is_whole_model)
        )
        forward = replicas or network
        options: dict[str, Any] = {}
        if isinstance(recipe, SupernetRecipe):
            keys = ("mc_iter", "average_draws", "init_lmda", "min_lmda", "lmda_decay_rate", "fixed_lmda")
            options = {key: getattr(recipe, key) for key in keys} | {
                "lmda_decay_step": recipe.lmda_decay_step or 1
            }
        parts = EngineParts(
            ReidObjective(recipe.loss, self.routes),
            torch.compile(forward) if recipe.compile else forward,
            self._gates,
            partial(runtime.autocast, recipe.precision),
            torch.GradScaler(runtime.device.type, 2.0**10, enabled=recipe.precision == "fp16"),
            recipe.accumulate,
            runtime.dist_env,
            replicas.no_sync if replicas else nullcontext,
            spread_decays=isinstance(recipe, SupernetRecipe) and recipe.lmda_decay_step is None,
            reads_summary=False,
        )
        manager = SimpleNamespace(train_loader=self.batches, test_loader={})
        return ImageSoftmaxNASEngine(manager, network, self._optimisers, **options, parts=parts)

    @property
    def is_recorded(self) -> bool:
        return self._cuda_graph is not None

    def _is_recordable(self) -> bool:
        """Whether every step launches the same kernels, with no work for the host between them."""
        recipe, choices = self.recipe, self.network.choices
        alone = self.runtime.dist_env.size == recipe.accumulate == 1
        fused = all(map(skips_on_the_device, self._optimisers.members))
        varies = recipe.recompute or recipe.by_camera or (choices is not None and choices.sampled)
        return _can_record(self.runtime.device) and fused and alone and not varies

    def warn_of_thin_batches(self) -> None:
        recipe, name = self.recipe, self.recipe.stage
        pids = self.runtime.dist_env.concatenated(self.batches.at(0)["pid"])
        people, at_once = len(pids.unique()), len(pids) // self.runtime.dist_env.size // recipe.accumulate
        if recipe.loss.retrieval or recipe.loss.triplet:
            if recipe.instances == 1:
                log.warning(
                    f"With {name}.instances=1 a batch has few matches, which the losses on features need."
                )
            elif people < min(_FEWEST_PEOPLE, self.batches.data.num_identities):
                log.warning(
                    f"The losses on features see only {people} people at once. Raise {name}.batch_size."
                )
        if at_once < min(_FEWEST_IMAGES, len(pids)):
            log.warning(
                f"BatchNorm sees only {max(2, at_once)} images at once, which harms accuracy. "
                f"Lower {name}.accumulate or the number of processes, or raise {name}.batch_size."
            )

    def move_to(self, step: int, annealed: float) -> None:
        """The temperature's decays are spread over the part of a search in which the logits learn."""
        idle = self.recipe.logits_warmup if isinstance(self.recipe, SupernetRecipe) else 0.0
        self.engine.epoch = step // self.steps_per_epoch
        self.engine.progress = max(0.0, annealed - idle) / (1 - idle)

    def scale_at(self, progress: float) -> float:
        """Of the images. The first steps learn coarse things, and small images buy more of them."""
        if progress >= self.recipe.low_resolution:
            return 1.0
        return 0.5 if progress < _AT_HALF_SIZE * self.recipe.low_resolution else 0.75

    def take_step(self, step: int, progress: float, annealed: float) -> dict[str, Tensor]:
        """`progress` sets the learning rate, and `annealed`, which is 1 on the last step, the temperature."""
        dist_env, scale = self.runtime.dist_env, self.scale_at(progress)
        self._relabel(progress, scale)
        self.move_to(step, annealed)
        factor = lr_factor(self.recipe, progress, step, self.engine.epoch)
        frozen = progress < self.recipe.frozen
        self._optimisers.scale_lr(factor, frozen)
        self.lr = factor * self.recipe.lr
        shared, *own = np.random.SeedSequence([*self._seed, 2, step]).generate_state(1 + dist_env.size)
        on_cpu = self.runtime.device.type == "cpu"
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(int(own[dist_env.rank]))
        if self._gates:
            self._gates.begin_step(step, progress, int(shared), scale)
        if self._cuda_graph is None:
            return self._learn(self.batches.at(step, scale) | self._taught(step))
        inputs = self.batches.drawn(step) | self._taught(step) | (self._gates.inputs() if self._gates else {})
        constants = (
            scale,
            self.engine.lmda,
            self._gates.is_warming_up if self._gates else None,
            self._labels.rounds_done if self._labels else None,
        )
        return self._cuda_graph(
            partial(self._learn_on_the_device, scale=scale), inputs, constants, factor, frozen
        )

    def _taught(self, step: int) -> Batch:
        """The teacher sees the crops at its own size, however small the student's are."""
        if self._teacher is None:
            return {}
        images = self.batches.taken_from(self._teachers_images, step)
        return {"teacher": self._teacher.embed_batch(images).to(images.device)}

    def _learn_on_the_device(self, inputs: Batch, scale: float) -> dict[str, Tensor]:
        if self._gates:
            self._gates.use(inputs)
        return self._learn(inputs | self.batches.realised(inputs, scale))

    def _learn(self, batch: Batch) -> dict[str, Tensor]:
        if self._labels:
            batch["rivals"] = self._labels.rivals(batch["pid"])
        if self.recipe.by_camera:
            batch, sizes = _by_camera(batch)
            with statistics_by_group(self.network, sizes):
                return self.engine.forward_backward(batch)
        return self.engine.forward_backward(batch)

    def _relabel(self, progress: float, scale: float) -> None:
        labeller, labels = self._labeller, self._labels
        if not (labeller and labels and (due := bisect(labeller.moments, progress)) > labels.rounds_done):
            return
        people, centres = self.runtime.dist_env.on_rank0(lambda: labeller(self.network, self._data, scale))
        labels.rounds_done = due
        labels.adopt(people)
        self._draw_batches_of(labels)
        assert self.network.classifier is not None
        self.network.classifier.imprint(torch.from_numpy(centres))

    def _draw_batches_of(self, labels: PseudoLabels) -> None:
        self.batches = self.runtime.batches(labels.data, self.recipe, self._seed)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        if self._labels:
            self._draw_batches_of(self._labels)

    def _stateful(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "network": self.network,
            "optimisers": self._optimisers,
            "scaler": self.engine.parts.scaler,
        }
        parts |= {"labels": self._labels} if self._labels else {}
        return parts | ({"architect": self._gates.optimiser} if self._gates else {})
