"""The torchreid engine: Monte Carlo forward and backward passes under a falling temperature."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from reid_nas.models.parts import frozen_statistics
from reid_nas.system.distributed import SINGLE_PROCESS, DistEnv
from reid_nas.system.errors import InputError, RunError
from reid_nas.system.torchreid_parts import engine, utils
from reid_nas.training.guard import NonFiniteGuard
from reid_nas.training.objectives import Batch, Objective, SoftmaxObjective
from reid_nas.training.optimisers import Optimisers
from reid_nas.training.pieces import Pieces
from reid_nas.training.temperature import Temperature

Context = Callable[[], AbstractContextManager[Any]]


class Gates(Protocol):
    """What draws a supernet's paths and teaches its logits."""

    @property
    def optimiser(self) -> torch.optim.Optimizer: ...

    @property
    def is_warming_up(self) -> bool:
        """Whether this step leaves the logits alone."""

    def begin_step(self, step: int, progress: float, seed: int, scale: float) -> None: ...

    def draw(self) -> Tensor:
        """The Gumbel noise of one pass."""

    def inputs(self) -> dict[str, Tensor]:
        """For a recorded step: all that the host would supply during it."""

    def use(self, inputs: dict[str, Tensor]) -> None:
        """Take this step's draws from those."""

    def prepare_step(self, losses: Tensor, lmda: float) -> None:
        """Set the logits' gradient, given the training loss of each draw since the last step."""


@dataclass(frozen=True)
class EngineParts:
    """What a run puts into the engine. The defaults are one process in fp32."""

    objective: Objective
    forward: Callable[..., Any]
    """The model, or its wrapper for several ranks or for `torch.compile`."""
    gates: Gates | None = None
    autocast: Context = nullcontext
    scaler: torch.GradScaler = field(default_factory=lambda: torch.GradScaler("cpu", enabled=False))
    accumulate: int = 1
    dist_env: DistEnv = SINGLE_PROCESS
    no_sync: Context = nullcontext
    """Within it, gradients are not yet averaged over the ranks."""
    spread_decays: bool = False
    """Lower the temperature by `progress`, and not by epochs."""
    reads_summary: bool = True
    """Without this, a summary stays on the device, since reading it would stall a GPU on every step."""


class ImageSoftmaxNASEngine(engine.Engine):
    """Trains any model that is called as `model(imgs, lmda=...)` (Zhou et al., 2021).

    A step whose loss or gradient is not finite is skipped.

    Args:
        datamanager: torchreid's data manager.
        model: Returns logits, or several heads' logits as in torchreid.
        optimizer: Steps the model's weights.
        scheduler: Steps the learning rate after each epoch.
        use_gpu: Move each batch to CUDA.
        label_smooth: Smooth the cross-entropy's labels by 0.1.
        mc_iter: Passes on each batch.
        init_lmda: The first temperature.
        min_lmda: The lowest temperature.
        lmda_decay_step: Epochs between decays, or -1 for none.
        lmda_decay_rate: The factor of each decay.
        fixed_lmda: Keep the first temperature.
        average_draws: Give a batch's passes one optimiser step together, and not one each.
        triplet: The weight of a triplet loss. The model then returns logits and features.
        parts: For reid-nas's own runs; not part of the public interface.
    """

    def __init__(
        self,
        datamanager: Any,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any = None,
        use_gpu: bool = False,
        label_smooth: bool = True,
        mc_iter: int = 1,
        init_lmda: float = 1.0,
        min_lmda: float = 1.0,
        lmda_decay_step: int = 20,
        lmda_decay_rate: float = 0.5,
        fixed_lmda: bool = False,
        *,
        average_draws: bool = False,
        triplet: float = 0.0,
        parts: EngineParts | None = None,
    ):
        if mc_iter < 1:
            raise InputError(f"mc_iter must be at least 1, not {mc_iter}.")
        if lmda_decay_step < 1 and lmda_decay_step != -1:
            raise InputError(
                f"lmda_decay_step must be at least 1, or -1 for no decay; not {lmda_decay_step}."
            )
        if min(init_lmda, lmda_decay_rate) <= 0 or min_lmda < 0:
            raise InputError("init_lmda and lmda_decay_rate must be positive, and min_lmda not negative.")
        super().__init__(datamanager, use_gpu)
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.register_model("model", model, optimizer, scheduler)
        self.mc_iter, self.init_lmda, self.min_lmda = mc_iter, init_lmda, min_lmda
        self.lmda_decay_step, self.lmda_decay_rate = lmda_decay_step, lmda_decay_rate
        self.fixed_lmda = fixed_lmda
        self.progress = 0.0
        """From 0 to 1, for `EngineParts.spread_decays`."""
        self.parts = parts or EngineParts(SoftmaxObjective(label_smooth, triplet), self._call_model)
        self.guard = NonFiniteGuard(model, self.parts.dist_env)
        self._average_draws = average_draws

    @property
    def lmda(self) -> float:
        """The temperature now."""
        if self.fixed_lmda or self.lmda_decay_step == -1:
            return self.init_lmda
        temperature = Temperature(self.init_lmda, self.min_lmda, self.lmda_decay_rate)
        if self.parts.spread_decays:
            return temperature.at(self.progress)
        return temperature.after(self.epoch // self.lmda_decay_step)

    def forward_backward(self, data: dict[str, Any]) -> dict[str, Any]:
        """Learn from one batch. Returns the last pass's `loss`, and its `acc` in percent."""
        parts, gates, lmda = self.parts, self.parts.gates, self.lmda
        pieces = Pieces(self._batch_of(data), parts.accumulate, parts.dist_env)
        of_weights = self.optimizer.members if isinstance(self.optimizer, Optimisers) else [self.optimizer]
        optimisers = [*of_weights, *([gates.optimiser] if gates else [])]
        steps, draws = (1, self.mc_iter) if self._average_draws else (self.mc_iter, 1)
        for _ in range(steps):
            for optimiser in optimisers:
                optimiser.zero_grad()
            self.guard.before_forward()
            summaries = []
            for draw in range(draws):
                path = {"lmda": lmda} | ({"noise": gates.draw()} if gates else {})
                if len(pieces.each) > 1 and parts.objective.compares_images:
                    pieces.rehearsed = self._rehearse(pieces, path)
                summary = []
                for number, piece in enumerate(pieces.each):
                    is_last, share = (draw, number) == (draws - 1, len(pieces.each) - 1), pieces.share(number)
                    with nullcontext() if is_last else parts.no_sync():
                        with parts.autocast():
                            output = parts.forward(piece["img"], **path)
                        loss, accuracy = parts.objective(output, piece, partial(pieces.whole, number))
                        parts.scaler.scale(loss * (share / draws)).backward()
                    summary.append(torch.stack([loss.detach(), accuracy]) * share)
                summaries.append(torch.stack(summary).sum(0))
            losses, accuracies = torch.stack(summaries).unbind(1)
            for optimiser in optimisers:
                parts.scaler.unscale_(optimiser)
            if gates:
                gates.prepare_step(losses, lmda)
            self.guard.step(optimisers, losses)
            parts.scaler.update()
        if not parts.reads_summary:
            return {"loss": losses[-1], "acc": accuracies[-1]}
        if self.guard.has_diverged():
            raise RunError(f"The loss or gradient stays non-finite in epoch {self.epoch + 1}. Lower the lr.")
        return {"loss": float(losses[-1]), "acc": float(accuracies[-1])}

    def save_model(self, epoch: int, rank1: float, save_dir: str, is_best: bool = False) -> None:
        """As torchreid's, but it needs no scheduler and `torch.load` accepts the file by default."""
        parts = {"state_dict": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        state = {name: part.state_dict() for name, part in parts.items() if part is not None}
        state |= {"epoch": epoch + 1, "rank1": float(rank1)}
        utils.save_checkpoint(state, os.path.join(save_dir, "model"), is_best=is_best)

    def _call_model(self, images: Tensor, lmda: float) -> Any:
        return self.model(images, lmda=lmda)

    def _batch_of(self, data: dict[str, Any]) -> Batch:
        images, pids = self.parse_data_for_train(data)
        if self.use_gpu:
            images, pids = images.cuda(non_blocking=True), pids.cuda(non_blocking=True)
        return {key: data[key] for key in ("camid", "teacher", "rivals") if key in data} | {
            "img": images,
            "pid": pids,
        }

    @torch.no_grad()
    def _rehearse(self, pieces: Pieces, path: dict[str, Any]) -> list[Tensor]:
        """Each piece's features, as the passes that follow will find them."""
        device = pieces.each[0]["img"].device
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            frozen_statistics(self.model),
            self.parts.autocast(),
        ):
            return [self.parts.objective.compared(self.model(piece["img"], **path)) for piece in pieces.each]
