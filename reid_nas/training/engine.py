"""The torchreid engine: Monte Carlo forward and backward passes under a falling temperature."""

import math
import os
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reid_nas.models.batch_norm import frozen_statistics
from reid_nas.models.choices import gumbel_noise
from reid_nas.models.network import Network
from reid_nas.system.distributed import SINGLE_PROCESS, DistEnv
from reid_nas.system.errors import InputError, RunError
from reid_nas.system.hardware import autocast
from reid_nas.system.torchreid_parts import engine, utils
from reid_nas.training.architect import Architect, Draw
from reid_nas.training.guard import NonFiniteGuard
from reid_nas.training.losses import Batch, ReidObjective, SoftmaxObjective, contrastive_loss
from reid_nas.training.micro_batches import MicroBatches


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
        precision: `fp32`, or `bf16` or `fp16` for mixed precision.
        accumulate: The number of micro-batches that a batch is passed in.
        sync_summary: Return the summary as numbers. Otherwise it stays on the device, and a GPU never waits.
        criterion: Gives the loss and the accuracy, in place of `label_smooth` and `triplet`.
        architect: Draws a supernet's paths and trains its logits, in place of the default one.
        dist_env: The processes that train together, for a model in `DistributedDataParallel`.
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
        precision: str = "fp32",
        accumulate: int = 1,
        sync_summary: bool = True,
        criterion: SoftmaxObjective | ReidObjective | None = None,
        architect: Architect | None = None,
        dist_env: DistEnv = SINGLE_PROCESS,
    ):
        self._network = _unwrapped(model)
        choices = self._network.choices if isinstance(self._network, Network) else None
        is_sampled = choices is not None and choices.sampled
        if mc_iter < 1:
            raise InputError(f"mc_iter must be at least 1; not {mc_iter}.")
        if is_sampled and mc_iter < 2:
            raise InputError("mc_iter must be at least 2, since sampled paths are each other's baseline.")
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
        self.criterion = criterion or SoftmaxObjective(label_smooth, triplet)
        self.architect = architect or (None if choices is None else Architect(choices))
        self.guard = NonFiniteGuard(self._network, dist_env)
        self._precision, self._accumulate, self._sync_summary = precision, accumulate, sync_summary
        self._dist_env = dist_env
        self.scaler = torch.GradScaler(self._device.type, 2.0**10, enabled=precision == "fp16")
        self._draws_per_step = mc_iter if average_draws or is_sampled else 1
        self._annealed: float | None = None

    @property
    def _device(self) -> torch.device:
        return next(self._network.parameters()).device

    def set_epoch(self, epoch: int, annealed: float | None = None) -> None:
        """Move the temperature on, in a loop of your own. `run` does this by itself.

        Args:
            epoch: The number of finished epochs.
            annealed: How far the temperature has fallen, from 0 to 1. It takes the place of
                `lmda_decay_step`, and gives each level of the temperature an equal share.
        """
        self.epoch, self._annealed = epoch, annealed

    @property
    def lmda(self) -> float:
        """The current temperature."""
        if self.fixed_lmda or self.lmda_decay_step == -1:
            return self.init_lmda
        decays = self.epoch // self.lmda_decay_step
        if self._annealed is not None and self.lmda_decay_rate < 1:
            levels = math.log(self.min_lmda / self.init_lmda, self.lmda_decay_rate)
            decays = int(self._annealed * (math.ceil(max(0, levels) - 1e-9) + 1))
        return float(max(self.min_lmda, self.init_lmda * self.lmda_decay_rate**decays))

    def forward_backward(self, data: dict[str, Any]) -> dict[str, Any]:
        """Learn from one batch. Returns the last pass's `loss`, and its `acc` in percent."""
        batch = MicroBatches(self._batch_of(data), self._accumulate, self._dist_env)
        draws, count = self._draws(data.get("noise")), self._draws_per_step
        validation_loss = partial(self._validation_loss, data["held_out"]) if "held_out" in data else None
        optimisers = getattr(self.optimizer, "members", [self.optimizer])
        for first in range(0, self.mc_iter, count):
            self.optimizer.zero_grad()
            self.guard.before_forward()
            own = draws[first : first + count]
            summaries = [self._backward(batch, draw, 1 / count, is_last=draw is own[-1]) for draw in own]
            losses, accuracies = torch.stack(summaries).unbind(1)
            for optimiser in optimisers:
                self.scaler.unscale_(optimiser)
            if self.architect:
                self.architect.set_gradient(own + draws[self.mc_iter :], losses, validation_loss)
            self.guard.step(optimisers, losses)
            self.scaler.update()
        if not self._sync_summary:
            return {"loss": losses[-1], "acc": accuracies[-1]}
        if self.guard.has_diverged():
            raise RunError(f"The loss or gradient stays non-finite in epoch {self.epoch + 1}. Lower the lr.")
        return {"loss": float(losses[-1]), "acc": float(accuracies[-1])}

    def _draws(self, noise: Tensor | None) -> list[Draw]:
        """Return the model's arguments for each pass.

        Rows of `noise` beyond `mc_iter` give further draws, which are only tried on held-out identities.
        """
        if self.architect is None:
            return [{"lmda": self.lmda} for _ in range(self.mc_iter)]
        if noise is None:
            noise = torch.stack(
                [gumbel_noise(len(self.architect.choices.logits)) for _ in range(self.mc_iter)]
            )
        draws = self.architect.draws(self.lmda, noise)
        if isinstance(self.model, nn.DataParallel):  # it would split a tensor, as it does the images
            return [draw | {"noise": draw["noise"].tolist()} if "noise" in draw else draw for draw in draws]
        return draws

    def _backward(self, batch: MicroBatches, draw: Draw, weight: float, is_last: bool) -> Tensor:
        """Add one draw's gradient to the weights'. Returns its loss and accuracy."""
        criterion, summary = self.criterion, []
        if len(batch.pieces) > 1 and isinstance(criterion, ReidObjective) and criterion.compares_images:
            batch.cached = self._cached_features(criterion, batch, draw)
        no_sync = getattr(self.model, "no_sync", nullcontext)
        for number, piece in enumerate(batch.pieces):
            # The ranks average their gradients only once, in the step's last backward pass.
            with nullcontext() if is_last and piece is batch.pieces[-1] else no_sync():
                with autocast(self._device, self._precision):
                    output = self.model(piece["img"], **draw)
                loss, accuracy = criterion(output, piece, partial(batch.gather_features, number))
                self.scaler.scale(loss * (weight * batch.share(number))).backward()
            summary.append(torch.stack([loss.detach(), accuracy]) * batch.share(number))
        return torch.stack(summary).sum(0)

    @torch.no_grad()
    def _cached_features(self, criterion: ReidObjective, batch: MicroBatches, draw: Draw) -> list[Tensor]:
        """Return each micro-batch's features, exactly as the passes with gradients will find them."""
        device = self._device
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            frozen_statistics(self._network),
            autocast(device, self._precision),
        ):
            return [criterion.compared(self._network(piece["img"], **draw)) for piece in batch.pieces]

    def _validation_loss(self, batch: Batch, draw: Draw) -> Tensor:
        """Return a draw's retrieval loss on people whom the weights do not learn from."""
        with autocast(self._device, self._precision):
            features = self._network(batch["img"], **draw).features
        return contrastive_loss(features, batch["pid"], batch["camid"])

    def _batch_of(self, data: dict[str, Any]) -> Batch:
        images, pids = self.parse_data_for_train(data)
        if self.use_gpu:
            images, pids = images.cuda(non_blocking=True), pids.cuda(non_blocking=True)
        more = {key: data[key] for key in ("camid", "teacher", "class_mask") if key in data}
        return {"img": images, "pid": pids} | more

    def save_model(self, epoch: int, rank1: float, save_dir: str, is_best: bool = False) -> None:
        """Save a checkpoint as torchreid does, but one that `torch.load` accepts by default."""
        parts = {"state_dict": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        state = {name: part.state_dict() for name, part in parts.items() if part is not None}
        state |= {"epoch": epoch + 1, "rank1": float(rank1)}
        utils.save_checkpoint(state, os.path.join(save_dir, "model"), is_best=is_best)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile`, `DataParallel` or `DistributedDataParallel`."""
    model = getattr(model, "_orig_mod", model)
    return getattr(model, "module", model)
