"""The torchreid engine: Monte Carlo forward and backward passes under a falling temperature."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reid_nas.models.batch_norm import frozen_statistics
from reid_nas.models.choices import gumbel_noise
from reid_nas.models.network import Network
from reid_nas.system.distributed import SINGLE_PROCESS, DistEnv
from reid_nas.system.errors import InputError, RunError
from reid_nas.system.torchreid_parts import engine, utils
from reid_nas.training.architect import Architect, Draw
from reid_nas.training.losses import Batch, ReidObjective, SoftmaxObjective, contrastive_loss

Context = Callable[[], AbstractContextManager[Any]]
MAX_SKIPPED_STEPS = 12
"""They count in a row. Loss scaling may need a few to find its level."""


@dataclass(frozen=True)
class EngineParts:
    """A run puts these into the engine. The defaults are one process in fp32."""

    objective: SoftmaxObjective | ReidObjective
    """Gives the loss, and the accuracy in percent."""
    forward: Callable[..., Any]
    """The model, or its wrapper for several ranks or for `torch.compile`."""
    architect: Architect | None = None
    autocast: Context = nullcontext
    scaler: torch.GradScaler = field(default_factory=lambda: torch.GradScaler("cpu", enabled=False))
    accumulate: int = 1
    dist_env: DistEnv = SINGLE_PROCESS
    no_sync: Context = nullcontext
    """Within it, gradients are not yet averaged over the ranks."""
    reads_summary: bool = True
    """Without this, a summary stays on the device, since reading it would stall a GPU on every step."""


class ImageSoftmaxNASEngine(engine.Engine):
    """Trains any model that is called as `model(imgs, lmda=...)` (Zhou et al., 2021), such as our supernet.

    A step whose loss or gradient is not finite is skipped.

    Args:
        datamanager: torchreid's data manager.
        model: Returns logits, or several heads' logits as in torchreid; or it is from `build_supernet`.
        optimizer: Steps the model's weights, and a supernet's logits.
        scheduler: Steps the learning rate after each epoch.
        use_gpu: Move each batch to CUDA.
        label_smooth: Smooth the cross-entropy's labels by 0.1.
        mc_iter: Passes on each batch. A sampled supernet needs two, which then share one optimiser step.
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
        inner = getattr(model, "module", model)  # torchreid's scripts wrap a model in DataParallel
        choices = inner.choices if isinstance(inner, Network) else None
        is_sampled = choices is not None and choices.sampled
        if mc_iter < 1 + is_sampled:
            reason = ", since sampled paths are each other's baseline" * is_sampled
            raise InputError(f"mc_iter must be at least {1 + is_sampled}{reason}; not {mc_iter}.")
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
        self.progress: float | None = None
        """From 0 to 1. Where it is set, it lowers the temperature in place of the epochs."""
        architect = None if choices is None else Architect(choices)
        self.parts = parts or EngineParts(SoftmaxObjective(label_smooth, triplet), model, architect)
        self.guard = NonFiniteGuard(model, self.parts.dist_env)
        self._draws_per_step = mc_iter if average_draws or is_sampled else 1

    @property
    def lmda(self) -> float:
        """The temperature now. By `progress`, each level, the lowest included, gets an equal share."""
        if self.fixed_lmda or self.lmda_decay_step == -1:
            return self.init_lmda
        decays = self.epoch // self.lmda_decay_step
        if self.progress is not None and self.lmda_decay_rate < 1:
            levels = math.log(self.min_lmda / self.init_lmda, self.lmda_decay_rate)
            decays = int(self.progress * (math.ceil(max(0, levels) - 1e-9) + 1))
        return float(max(self.min_lmda, self.init_lmda * self.lmda_decay_rate**decays))

    def forward_backward(self, data: dict[str, Any]) -> dict[str, Any]:
        """Learn from one batch. Returns the last pass's `loss`, and its `acc` in percent."""
        parts, architect, count = self.parts, self.parts.architect, self._draws_per_step
        batch = MicroBatches(self._batch_of(data), parts.accumulate, parts.dist_env)
        draws = self._draws(data.get("noise"))
        judge = partial(self._held_out_loss, data["held_out"]) if "held_out" in data else None
        optimisers = getattr(self.optimizer, "members", [self.optimizer])
        for first in range(0, self.mc_iter, count):
            self.optimizer.zero_grad()
            self.guard.before_forward()
            own = draws[first : first + count]
            summaries = [self._backward(batch, draw, 1 / count, draw is own[-1]) for draw in own]
            losses, accuracies = torch.stack(summaries).unbind(1)
            for optimiser in optimisers:
                parts.scaler.unscale_(optimiser)
            if architect:
                architect.set_gradient(own + draws[self.mc_iter :], losses, judge)
            self.guard.step(optimisers, losses)
            parts.scaler.update()
        if not parts.reads_summary:
            return {"loss": losses[-1], "acc": accuracies[-1]}
        if self.guard.has_diverged():
            raise RunError(f"The loss or gradient stays non-finite in epoch {self.epoch + 1}. Lower the lr.")
        return {"loss": float(losses[-1]), "acc": float(accuracies[-1])}

    def _draws(self, noise: Tensor | None) -> list[Draw]:
        """Rows of `noise` beyond `mc_iter` give paths that are only judged on held-out identities."""
        if (architect := self.parts.architect) is None:
            return [{"lmda": self.lmda} for _ in range(self.mc_iter)]
        if noise is None:
            noise = torch.stack([gumbel_noise(len(architect.choices.logits)) for _ in range(self.mc_iter)])
        return architect.draws(self.lmda, noise)

    def _backward(self, batch: "MicroBatches", draw: Draw, weight: float, syncs: bool) -> Tensor:
        """Adds one draw's gradient to the weights'. Returns its loss and accuracy."""
        parts, summary = self.parts, []
        objective = parts.objective
        if len(batch.each) > 1 and isinstance(objective, ReidObjective) and objective.compares_images:
            batch.cached = self._cached_features(objective, batch, draw)
        for number, piece in enumerate(batch.each):
            with nullcontext() if syncs and piece is batch.each[-1] else parts.no_sync():
                with parts.autocast():
                    output = parts.forward(piece["img"], **draw)
                loss, accuracy = objective(output, piece, partial(batch.whole, number))
                parts.scaler.scale(loss * (weight * batch.share(number))).backward()
            summary.append(torch.stack([loss.detach(), accuracy]) * batch.share(number))
        return torch.stack(summary).sum(0)

    @torch.no_grad()
    def _cached_features(self, objective: ReidObjective, batch: "MicroBatches", draw: Draw) -> list[Tensor]:
        """GradCache's first pass gives each micro-batch's features, as the passes that follow find them."""
        device = batch.each[0]["img"].device
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            frozen_statistics(self.model),
            self.parts.autocast(),
        ):
            return [objective.compared(self.model(piece["img"], **draw)) for piece in batch.each]

    def _held_out_loss(self, batch: Batch, draw: Draw) -> Tensor:
        with self.parts.autocast():
            features = self.model(batch["img"], **draw).features
        return contrastive_loss(features, batch["pid"], batch["camid"])

    def _batch_of(self, data: dict[str, Any]) -> Batch:
        images, pids = self.parse_data_for_train(data)
        if self.use_gpu:
            images, pids = images.cuda(non_blocking=True), pids.cuda(non_blocking=True)
        more = {key: data[key] for key in ("camid", "teacher", "class_mask") if key in data}
        return {"img": images, "pid": pids} | more

    def save_model(self, epoch: int, rank1: float, save_dir: str, is_best: bool = False) -> None:
        """As torchreid's, but it needs no scheduler and `torch.load` accepts the file by default."""
        parts = {"state_dict": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        state = {name: part.state_dict() for name, part in parts.items() if part is not None}
        state |= {"epoch": epoch + 1, "rank1": float(rank1)}
        utils.save_checkpoint(state, os.path.join(save_dir, "model"), is_best=is_best)


class MicroBatches:
    """A loss on features needs many people, so it is taken on the whole batch and not on one micro-batch.

    The others' features are constants in it, and the gradients then add up to the whole batch's
    (Gao et al., 2021).
    """

    def __init__(self, batch: Batch, count: int, dist_env: DistEnv):
        self._batch, self._dist_env = batch, dist_env
        count = max(1, min(count, len(batch["pid"]) // 2))  # BatchNorm needs two images
        split = {key: tensor.tensor_split(count) for key, tensor in batch.items()}
        self.each = [{key: parts[number] for key, parts in split.items()} for number in range(count)]
        self.cached: Sequence[Tensor] = ()

    def share(self, number: int) -> float:
        return len(self.each[number]["pid"]) / len(self._batch["pid"])

    def whole(self, number: int, features: Tensor) -> tuple[Tensor, Batch]:
        if len(self.each) == self._dist_env.size == 1:
            return features, self._batch
        # The micro-batches' gradients are averaged, and for this loss they must add.
        gain = self._dist_env.size / self.share(number)
        features = features.detach() + gain * (features - features.detach())
        own = torch.cat([*self.cached[:number], features, *self.cached[number + 1 :]])
        labels = {key: self._dist_env.concatenated(of) for key, of in self._batch.items() if key != "img"}
        return self._dist_env.concatenated(own), labels


def skips_on_the_device(optimiser: Any) -> bool:
    return getattr(optimiser, "_step_supports_amp_scaling", False)


class NonFiniteGuard:
    """It keeps non-finite numbers out of the weights, without making the host wait for a GPU."""

    def __init__(self, model: nn.Module, dist_env: DistEnv = SINGLE_PROCESS):
        self._model, self._dist_env = model, dist_env
        self._statistics: list[Tensor] = []
        self._before = torch.zeros(0)
        self.skipped_in_a_row = torch.zeros(())

    def before_forward(self) -> None:
        """A forward pass writes to BatchNorm's running statistics, so they may have to be put back."""
        self._statistics = [
            b.view(-1) for b in self._model.buffers() if b.is_floating_point() and b.ndim == 1
        ]
        if self._statistics:
            self._before = torch.cat(self._statistics)

    @torch.no_grad()
    def step(self, optimisers: Sequence[Any], losses: Tensor) -> None:
        """Step each optimiser, unless a loss, gradient or statistic is not finite on some rank."""
        gradients = [weight.grad for weight in self._model.parameters() if weight.grad is not None]
        after = torch.cat(self._statistics) if self._statistics else losses[:0]
        # A gradient whose norm overflows would also overflow Adam's second moment.
        checked = torch.cat([losses, after, nn.utils.get_total_norm(gradients).to(losses).view(1)])
        failed = self._dist_env.mean((~checked.isfinite().all()).float()).ceil()
        self.skipped_in_a_row = self.skipped_in_a_row.to(failed.device).add_(1).mul_(failed)
        if self._statistics:
            kept = torch.where(failed > 0, self._before, after)
            torch._foreach_copy_(self._statistics, kept.split([len(s) for s in self._statistics]))
        for optimiser in optimisers:
            if skips_on_the_device(optimiser):
                optimiser.found_inf = failed
                optimiser.step()
                del optimiser.found_inf
            elif not failed:
                optimiser.step()

    def has_diverged(self) -> bool:
        return bool(self.skipped_in_a_row >= MAX_SKIPPED_STEPS)
