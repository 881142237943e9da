"""The torchreid engine: Monte Carlo forward and backward passes under a falling temperature."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_nas.models.network import Output
from reid_nas.system.errors import InputError, RunError
from reid_nas.system.torchreid_parts import engine, utils
from reid_nas.training.guard import NonFiniteGuard
from reid_nas.training.losses import triplet_loss
from reid_nas.training.temperature import Temperature

Summary = dict[str, Any]


class ImageSoftmaxNASEngine(engine.Engine):
    """Trains any model that is called as `model(imgs, lmda=...)` (Zhou et al., 2021).

    Each batch gets `mc_iter` passes. Each has its own optimiser step, or with `average_draws` they
    share one. The temperature starts at `init_lmda` and is multiplied by `lmda_decay_rate` every
    `lmda_decay_step` epochs, down to `min_lmda`; `fixed_lmda` or a step of -1 holds it.

    The model returns logits, or several heads' logits as in torchreid. With a `triplet` weight it
    returns logits and features. A step whose loss or gradient is not finite is skipped.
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
        self._average_draws, self._triplet = average_draws, triplet
        self._smoothing = 0.1 if label_smooth else 0.0
        self._guard = NonFiniteGuard(model)

    @property
    def lmda(self) -> float:
        """The temperature now."""
        if self.fixed_lmda or self.lmda_decay_step == -1:
            return self.init_lmda
        return self._decayed(Temperature(self.init_lmda, self.min_lmda, self.lmda_decay_rate))

    def forward_backward(self, data: dict[str, Any]) -> Summary:
        """Learn from one batch. Returns the last pass's `loss`, and its `acc` in percent."""
        lmda = self.lmda
        steps, draws = (1, self.mc_iter) if self._average_draws else (self.mc_iter, 1)
        for _ in range(steps):
            self.optimizer.zero_grad()
            self._guard.before_forward()
            passes = [self._pass(data, lmda, draw, draws) for draw in range(draws)]
            self._step(torch.stack([summary["loss"] for summary in passes]))
        return self._read(passes[-1])

    def save_model(self, epoch: int, rank1: float, save_dir: str, is_best: bool = False) -> None:
        """As torchreid's, but it needs no scheduler and `torch.load` accepts the file by default."""
        parts = {"state_dict": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        state = {name: part.state_dict() for name, part in parts.items() if part is not None}
        state |= {"epoch": epoch + 1, "rank1": float(rank1)}
        utils.save_checkpoint(state, os.path.join(save_dir, "model"), is_best=is_best)

    def _decayed(self, temperature: Temperature) -> float:
        return temperature.after(self.epoch // self.lmda_decay_step)

    def _pass(self, data: dict[str, Any], lmda: float, draw: int, draws: int) -> Summary:
        images, pids = self.parse_data_for_train(data)
        if self.use_gpu:
            images, pids = images.cuda(non_blocking=True), pids.cuda(non_blocking=True)
        loss, accuracy = self._identity_loss(self.model(images, lmda=lmda), pids)
        (loss / draws).backward()
        return {"loss": loss.detach(), "acc": accuracy}

    def _identity_loss(self, output: Any, pids: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the accuracy."""
        if isinstance(output, Output):
            heads, features = list(output.logits), output.features_by_tower
        elif not self._triplet:
            heads, features = list(output) if isinstance(output, tuple | list) else [output], []
        elif isinstance(output, tuple | list) and len(output) == 2:
            heads, features = [output[0]], [output[1]]
        else:
            raise InputError("With a triplet weight, the model must return (logits, features) in training.")
        terms = [F.cross_entropy(logits.float(), pids, label_smoothing=self._smoothing) for logits in heads]
        loss = torch.stack(terms).mean()
        if self._triplet:
            loss = loss + self._triplet * torch.stack([triplet_loss(own, pids) for own in features]).mean()
        return loss, 100 * (heads[0].argmax(1) == pids).float().mean()

    def _step(self, losses: Tensor) -> None:
        self._guard.step([self.optimizer], losses)
        if self._guard.has_diverged():
            raise RunError(f"The loss or gradient stays non-finite in epoch {self.epoch + 1}. Lower the lr.")

    def _read(self, summary: Summary) -> Summary:
        return {name: float(value) for name, value in summary.items()}
