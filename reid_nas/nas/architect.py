"""What teaches the architecture's logits: the task, a path's training time, and the cost limits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reid_nas.config import AugmentConfig
from reid_nas.data.augment import to_device
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.choices import gumbel_noise
from reid_nas.models.network import Network, Output
from reid_nas.nas.limits import CostTable, Limit
from reid_nas.spec.plan import SupernetRecipe
from reid_nas.training.losses import retrieval_loss
from reid_nas.training.runtime import Runtime

_LIMIT_WEIGHT = 5.0
_HELD_OUT_STREAM, _HELD_OUT = 2, "held-out "
_JUDGED_PATHS = 4
"""At least, on each step. Four give three comparisons where two give one, for a quarter more time."""


class TimeCost(NamedTuple):
    weight: float
    table: CostTable


def _restyled(strength: float) -> AugmentConfig:
    """Held-out images as they are, or in the colours of cameras that training has not seen."""
    return AugmentConfig(
        shift=0, erase=0, brightness=strength, contrast=strength, saturation=strength, tint=strength / 2
    )


class Architect:
    """Draws the noise, the same on every rank, and steps the logits after each step of the weights."""

    def __init__(
        self,
        network: Network,
        search: SupernetRecipe,
        runtime: Runtime,
        seed: int,
        held_out: TrainingSet | None = None,
        time: TimeCost | None = None,
        limits: Sequence[Limit] = (),
    ):
        assert network.choices is not None
        self._network, self._choices, self._search, self._runtime = network, network.choices, search, runtime
        self._time, self._limits = time, limits
        self._held_out = None
        if held_out is not None and search.objective == "heldout":
            changes = {
                "augment": _restyled(search.restyle),
                "instances": max(2, search.instances),
                "batch_size": search.batch_size // search.accumulate,
            }
            self._held_out = runtime.batches(
                held_out, search.model_copy(update=changes), (seed, _HELD_OUT_STREAM)
            )
        # Otherwise the weights' backward pass need not reach the logits.
        self._learns_with_weights = self._held_out is None and not self._choices.sampled
        self._choices.logits.requires_grad_(self._learns_with_weights)
        self.optimiser = torch.optim.Adam([self._choices.logits], search.logits_lr, (0.9, 0.99), fused=True)
        self._generator = torch.Generator()
        self._drawn: list[Tensor] = []
        self._given: list[Tensor] = []
        self._given_batch: dict[str, Tensor] | None = None
        self._step, self._scale, self._warming_up = 0, 1.0, False

    def begin_step(self, step: int, progress: float, seed: int, scale: float) -> None:
        self._step, self._scale, self._warming_up = step, scale, progress < self._search.logits_warmup
        self._generator.manual_seed(seed)
        self._given, self._given_batch = [], None

    def inputs(self) -> dict[str, Tensor]:
        noise = torch.stack([self._noise() for _ in range(self._search.mc_iter)])
        inputs = {"noise": to_device(noise.numpy(), self._runtime.device)}
        if self._held_out is not None and not self._warming_up:
            inputs |= {_HELD_OUT + key: tensor for key, tensor in self._held_out.drawn(self._step).items()}
        return inputs

    def use(self, inputs: dict[str, Tensor]) -> None:
        self._drawn, self._given = [], list(inputs["noise"])
        if self._held_out is not None and not self._warming_up:
            own = {key.removeprefix(_HELD_OUT): of for key, of in inputs.items() if key.startswith(_HELD_OUT)}
            self._given_batch = self._held_out.realised(own, self._scale)

    @property
    def is_warming_up(self) -> bool:
        return self._warming_up

    def draw(self) -> Tensor:
        self._drawn.append(self._given.pop(0) if self._given else self._noise())
        return self._drawn[-1]

    def _noise(self) -> Tensor:
        return gumbel_noise(len(self._choices.logits), self._generator)

    def prepare_step(self, losses: Tensor, lmda: float) -> None:
        logits, drawn, self._drawn = self._choices.logits, self._drawn, []
        if self._warming_up:
            logits.grad = None
            return
        logits.requires_grad_()
        if self._learns_with_weights:
            gradient = torch.zeros_like(logits) if logits.grad is None else logits.grad
        else:
            gradient = self._runtime.dist_env.mean(self._task_gradient(drawn, losses, lmda))
        logits.grad = gradient + self._cost_gradient(lmda)
        logits.requires_grad_(self._learns_with_weights)

    def _task_gradient(self, drawn: list[Tensor], losses: Tensor, lmda: float) -> Tensor:
        choices = self._choices
        if self._held_out is not None:
            batch = self._given_batch or self._held_out.at(self._step, self._scale)
            if not choices.sampled:
                each = [torch.autograd.grad(self._judge(batch, lmda, n), choices.logits)[0] for n in drawn]
                return torch.stack(each).mean(0)
            drawn += [self._noise() for _ in range(len(drawn), _JUDGED_PATHS)]
            with torch.no_grad():
                losses = torch.stack([self._judge(batch, lmda, noise) for noise in drawn])
        # REINFORCE, with the mean of the other draws as each one's baseline.
        advantages = (losses - losses.mean()) / (len(losses) - 1)
        taken = torch.stack([choices.indicator(choices.path(lmda, noise)) for noise in drawn])
        return advantages @ taken / lmda  # the advantages sum to 0, so the -probabilities term drops out

    def _judge(self, batch: dict[str, Any], lmda: float, noise: Tensor) -> Tensor:
        with self._runtime.autocast(self._search.precision):
            output = self._network(batch["img"], lmda, noise)
        assert isinstance(output, Output)
        return retrieval_loss(output.features, batch["pid"], batch["camid"])

    def _cost_gradient(self, lmda: float) -> Tensor:
        probabilities = self._choices.probabilities(lmda)
        cost = 0 * probabilities.sum()
        if self._time is not None:
            cost = cost + self._time.weight * self._time.table.expected(probabilities).log()
        for limit in self._limits:
            cost = cost + _LIMIT_WEIGHT * (limit.table.expected(probabilities) / limit.value - 1).relu()
        return torch.autograd.grad(cost, self._choices.logits)[0]
