"""Which optimiser each weight gets, and how its learning rate moves."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reid_nas.kernels.muon import Muon
from reid_nas.models.initialise import Scaling, mup_scalings, readouts
from reid_nas.models.network import Network
from reid_nas.models.stored_names import in_stored_order
from reid_nas.spec.config import StageConfig
from reid_nas.spec.plan import Recipe


class Optimisers:
    """Several optimisers that act as one."""

    def __init__(self, members: Sequence[Optimizer]):
        self.members = members
        for group in self.param_groups:
            group["peak_lr"] = group["lr"]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        for member in self.members:
            member.zero_grad()

    def scale_lr(self, factor: float) -> None:
        for group in self.param_groups:
            group["lr"] = factor * group["peak_lr"]

    @contextmanager
    def following(self, factor: Tensor) -> Iterator[None]:
        """For a recorded step, whose rates must be read from the device. Checkpoints keep plain numbers."""
        before = [dict(group) for group in self.param_groups]
        for group in self.param_groups:
            group.update(lr=factor * group["peak_lr"], capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(self.param_groups, before, strict=True):
                group.clear()
                group.update(settings)

    def state_dict(self) -> list[dict[str, Any]]:
        return [member.state_dict() for member in self.members]

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        for member, state in zip(self.members, states, strict=True):
            member.load_state_dict(state)


def build_optimisers(network: Network, stage: Recipe) -> Optimisers:
    """For every parameter but the architecture's logits."""
    scalings = mup_scalings(network, stage.init)
    heads = {id(weight) for module in readouts(network) for weight in module.parameters()}
    decoupled = stage.optimizer in ("muon", "adamw")
    lr = stage.lr * (stage.adamw_lr_ratio if stage.optimizer == "muon" else 1)
    matrices: list[nn.Parameter] = []
    others: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, weight in in_stored_order(network.named_parameters()):
        if name == "choices.logits":
            continue
        is_matrix = weight.ndim > 1 and weight.shape[1] > 1  # a depthwise kernel is not
        if stage.optimizer == "muon" and is_matrix and id(weight) not in heads:
            matrices.append(weight)  # its updates have the spectral size that µP asks for, at any width
        else:
            factor = scalings.get(name, Scaling()).adam_lr
            decay = 0.0 if decoupled and weight.ndim < 2 else stage.weight_decay / factor
            others.setdefault((lr * factor, decay), []).append(weight)
    groups = [{"params": weights, "lr": lr, "weight_decay": decay} for (lr, decay), weights in others.items()]
    muon = [Muon(matrices, stage.lr, stage.momentum, stage.weight_decay)] if matrices else []
    return Optimisers([*muon, _standard(groups, stage)])


def _standard(groups: list[dict[str, Any]], stage: StageConfig) -> Optimizer:
    betas = (stage.momentum, stage.beta2)
    match stage.optimizer:
        case "sgd":
            # Not fused: that form needs every weight to have its first gradient on the same step.
            nesterov = stage.nesterov and stage.momentum > 0
            return torch.optim.SGD(groups, momentum=stage.momentum, nesterov=nesterov)
        case "rmsprop":
            return torch.optim.RMSprop(groups, momentum=stage.momentum, alpha=stage.beta2)
        case "adam" | "amsgrad":
            return torch.optim.Adam(groups, betas=betas, amsgrad=stage.optimizer == "amsgrad", fused=True)
    return torch.optim.AdamW(groups, betas=betas, fused=True)


def lr_factor(stage: StageConfig, progress: float, step: int, epoch: int) -> float:
    """The share of the peak rate, for a step that begins at `progress` in [0, 1)."""
    one_step = progress / step if step else stage.warmup / 100
    rising = min(1.0, (progress + one_step) / stage.warmup) if stage.warmup else 1.0
    falling = min(1.0, max(0.0, progress - stage.warmup) / (1 - stage.warmup))
    if stage.schedule == "step":
        return rising * stage.gamma ** sum(epoch >= milestone for milestone in stage.milestones)
    return rising * (1 - falling if stage.schedule == "linear" else (1 + math.cos(math.pi * falling)) / 2)
