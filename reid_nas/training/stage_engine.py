"""The engine as a run uses it: mixed precision, several processes, switch losses and an architect."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from reid_nas.data.training_set import TrainingSet
from reid_nas.models.network import Network, Output
from reid_nas.nas.architect import Architect
from reid_nas.retrieval.embedder import Embedder
from reid_nas.spec.config import Config, SearchConfig, StageConfig
from reid_nas.training.cuda_graph import CudaGraphStep
from reid_nas.training.engine import ImageSoftmaxNASEngine, Summary
from reid_nas.training.guard import NonFiniteGuard, skips_on_the_device
from reid_nas.training.losses import distillation_loss, retrieval_loss
from reid_nas.training.optimisers import build_optimisers, lr_factor
from reid_nas.training.routes import RouteCounts
from reid_nas.training.runtime import Runtime
from reid_nas.training.temperature import Temperature

_AT_HALF_SIZE = 0.4


def _resolution(progress: float, low_resolution: float) -> float:
    """The images' scale. The first steps learn coarse things, and small images buy more of them."""
    if progress >= low_resolution:
        return 1.0
    return 0.5 if progress < _AT_HALF_SIZE * low_resolution else 0.75


def _search_options(stage: StageConfig) -> dict[str, Any]:
    if not isinstance(stage, SearchConfig):
        return {}
    return stage.model_dump(include={"init_lmda", "min_lmda", "lmda_decay_rate", "fixed_lmda"}) | {
        "mc_iter": stage.draws,
        "average_draws": stage.average_draws or stage.mode == "sampled",
        "lmda_decay_step": 1 if stage.lmda_decay_step == "auto" else stage.lmda_decay_step,
    }


class StageEngine(ImageSoftmaxNASEngine):
    """Every random stream is seeded anew from the step's number, so none has to be saved to resume."""

    def __init__(
        self,
        network: Network,
        data: TrainingSet,
        config: Config,
        stage: StageConfig,
        runtime: Runtime,
        *,
        architect: Architect | None = None,
        teacher: Embedder | None = None,
    ):
        self.name = "search" if isinstance(stage, SearchConfig) else "train"
        self.network, self.stage, self.runtime = network, stage, runtime
        self._seed = (config.seed, int(self.name == "train"))
        self.batches = runtime.batches(data, config.augment, stage, self._seed)
        manager = SimpleNamespace(
            train_loader=self.batches, test_loader={}, sources=[], num_train_pids=data.num_identities
        )
        optimisers = build_optimisers(network, stage, config.init)
        options = _search_options(stage) | {"label_smooth": config.loss.label_smooth}
        super().__init__(manager, network, optimisers, triplet=config.loss.triplet, **options)
        self._weights, self._architect, self._teacher = config.loss, architect, teacher
        self._guard = NonFiniteGuard(network, runtime.dist_env)
        self._scaler = torch.GradScaler(runtime.device.type, 2.0**10, enabled=runtime.precision == "fp16")
        self.routes = RouteCounts(network, data.camera_names)
        self.lr, self._annealed = 0.0, 0.0

        network.recompute = stage.recompute
        self._parallel = self._distributed(network) if runtime.dist_env.size > 1 else None
        self._forward: Any = self._parallel or network
        if config.compile and architect is None:
            self._forward = torch.compile(self._forward)
        recordable = config.cuda_graph and self._is_recordable()
        self._cuda_graph = (
            CudaGraphStep(self.forward_backward, optimisers, runtime.device) if recordable else None
        )

    def _is_recordable(self) -> bool:
        """Whether every step launches the same kernels, with no work for the host between them."""
        host_takes_part = self._architect or self._teacher or self._parallel or self.stage.recompute
        fused = all(map(skips_on_the_device, self.optimizer.members))
        return self.runtime.device.type == "cuda" and fused and not host_takes_part

    def _distributed(self, network: Network) -> DistributedDataParallel:
        return DistributedDataParallel(
            network,
            broadcast_buffers=False,
            find_unused_parameters=network.choices is not None or self.routes.has_switches,
        )

    def move_to(self, step: int, annealed: float) -> None:
        self.epoch, self._annealed = step // len(self.batches), annealed

    def take_step(self, step: int, progress: float, annealed: float) -> Summary:
        """`progress` sets the learning rate, and `annealed`, which is 1 on the last step, the temperature."""
        self.move_to(step, annealed)
        factor = lr_factor(self.stage, progress, step, self.epoch)
        self.optimizer.scale_lr(factor)
        self.lr = factor * self.stage.lr
        scale = _resolution(progress, self.stage.low_resolution)
        shared, *own = np.random.SeedSequence([*self._seed, 2, step]).generate_state(
            1 + self.runtime.dist_env.size
        )
        seed_torch = (
            torch.default_generator.manual_seed if self.runtime.device.type == "cpu" else torch.manual_seed
        )
        seed_torch(int(own[self.runtime.dist_env.rank]))
        if self._architect:
            self._architect.begin_step(step, progress, int(shared), scale)
        batch = self.batches.at(step, scale)
        return self._cuda_graph(batch, factor) if self._cuda_graph else self.forward_backward(batch)

    @property
    def guard(self) -> NonFiniteGuard:
        return self._guard

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        parts = {"network": self.network, "optimisers": self.optimizer, "scaler": self._scaler}
        return parts | ({"architect": self._architect.optimiser} if self._architect else {})

    def _decayed(self, temperature: Temperature) -> float:
        if isinstance(self.stage, SearchConfig) and self.stage.lmda_decay_step == "auto":
            return temperature.at(self._annealed)
        return super()._decayed(temperature)

    def _pass(self, data: dict[str, Any], lmda: float, draw: int, draws: int) -> Summary:
        noise = self._architect.draw() if self._architect else None
        count = len(data["pid"])
        pieces = min(self.stage.accumulate, count // 2)  # BatchNorm needs two images
        totals = torch.zeros(2, device=self.runtime.device)
        parts = zip(*(data[key].tensor_split(pieces) for key in ("img", "pid", "camid")), strict=True)
        for piece, (images, pids, camids) in enumerate(parts):
            more_to_come = (draw, piece) != (draws - 1, pieces - 1)
            with self._parallel.no_sync() if self._parallel and more_to_come else nullcontext():
                with self.runtime.autocast():
                    output = self._forward(images, lmda=lmda, noise=noise)
                loss, accuracy = self._identity_loss(output, pids)
                loss = loss + self._auxiliary_loss(output, images, pids, camids)
                self._scaler.scale(loss * (len(pids) / count / draws)).backward()
            self.routes.add(output.routes, camids)
            totals += torch.stack([loss.detach(), accuracy]) * (len(pids) / count)
        return {"loss": totals[0], "acc": totals[1]}

    def _auxiliary_loss(self, output: Output, images: Tensor, pids: Tensor, camids: Tensor) -> Tensor | float:
        loss = self._weights.balance * sum(routing.balance_loss for routing in output.routes.values())
        if self._weights.retrieval:
            each = (retrieval_loss(own, pids, camids) for own in output.features_by_tower)
            loss = loss + self._weights.retrieval * sum(each)
        loss = loss / output.towers
        if self._teacher is None:
            return loss
        taught = self._teacher.embed_batch(F.interpolate(images, self._teacher.size, mode="bilinear"))
        return loss + self._weights.distill * distillation_loss(output.features, taught.to(images.device))

    def _step(self, losses: Tensor) -> None:
        optimisers = [*self.optimizer.members, *([self._architect.optimiser] if self._architect else [])]
        for optimiser in optimisers:
            self._scaler.unscale_(optimiser)
        if self._architect:
            self._architect.prepare_step(losses, self.lmda)
        self._guard.step(optimisers, losses)
        self._scaler.update()
        if self._architect:
            self._architect.optimiser.zero_grad()

    def _read(self, summary: Summary) -> Summary:
        return summary  # as tensors: reading them here would stall a GPU on every step
