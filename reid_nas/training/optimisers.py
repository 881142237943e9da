"""Which optimiser each weight gets, and how its learning rate moves."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reid_nas.config import StageConfig
from reid_nas.models.backbone import TimmBackbone
from reid_nas.models.initialise import Scaling, mup_scalings, pretrained_modules, readouts
from reid_nas.models.muon import Muon, is_matrix
from reid_nas.models.network import Network
from reid_nas.models.stored_names import in_stored_order
from reid_nas.spec.plan import Recipe

_Groups = dict[tuple[float, float, bool], list[nn.Parameter]]
"""By learning rate, weight decay, and whether they are a backbone's."""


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

    def scale_lr(self, factor: float, frozen: bool = False) -> None:
        for group in self.param_groups:
            group["lr"] = 0.0 if frozen and group.get("backbone") else factor * group["peak_lr"]

    @contextmanager
    def following(self, factor: Tensor, frozen: bool = False) -> Iterator[None]:
        """For a recorded step, whose rates must be read from the device. Checkpoints keep plain numbers."""
        before = [dict(group) for group in self.param_groups]
        for group in self.param_groups:
            is_frozen = frozen and group.get("backbone")
            group.update(lr=factor * (0.0 if is_frozen else group["peak_lr"]), capturable=True)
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
            fused = member.defaults.get("fused")
            member.load_state_dict(state)
            if isinstance(member, torch.optim.SGD):  # a run may go on on another kind of device
                for group in member.param_groups:
                    group["fused"] = fused
                _begin_momentum(member)


def _backbone_rates(network: Network, stage: Recipe) -> dict[nn.Parameter, float]:
    """As shares of the head's. Empty where the backbone learns like the rest."""
    stem = network.trunk.stem
    depths = stem.depths() if isinstance(stem, TimmBackbone) and stage.layer_decay != 1 else {}
    weights = [
        weight for module in pretrained_modules(network) for weight in module.parameters(recurse=False)
    ]
    if not weights or (stage.backbone_lr_ratio, stage.frozen, depths) == (1, 0, {}):
        return {}
    return {
        weight: stage.backbone_lr_ratio * stage.layer_decay ** depths.get(weight, 0) for weight in weights
    }


def build_optimisers(network: Network, stage: Recipe) -> Optimisers:
    """For every parameter but the architecture's logits."""
    scalings, rates = mup_scalings(network, stage.init), _backbone_rates(network, stage)
    heads = {id(weight) for module in readouts(network) for weight in module.parameters()}
    decoupled = stage.optimizer in ("muon", "adamw")
    lr = stage.lr * (stage.adamw_lr_ratio if stage.optimizer == "muon" else 1)
    matrices: _Groups = {}
    others: _Groups = {}
    for name, weight in in_stored_order(network.named_parameters()):
        if name == "choices.logits":
            continue
        rate, of_backbone = rates.get(weight, 1), weight in rates
        if stage.optimizer == "muon" and is_matrix(weight.shape) and id(weight) not in heads:
            # Its updates have the spectral size that µP asks for, at any width.
            matrices.setdefault((stage.lr * rate, stage.weight_decay, of_backbone), []).append(weight)
        else:
            factor = scalings.get(name, Scaling()).adam_lr
            decay = 0.0 if decoupled and weight.ndim < 2 else stage.weight_decay / factor
            others.setdefault((lr * factor * rate, decay, of_backbone), []).append(weight)
    muon = [Muon(_listed(matrices), stage.lr, stage.momentum, stage.weight_decay)] if matrices else []
    return Optimisers([*muon, _standard(_listed(others), stage)])


def _listed(groups: _Groups) -> list[dict[str, Any]]:
    return [
        {"params": weights, "lr": lr, "weight_decay": decay, "backbone": of_backbone}
        for (lr, decay, of_backbone), weights in groups.items()
    ]


def _fuses_sgd(device: torch.device) -> bool:
    """Only the fused form can be recorded."""
    return device.type == "cuda"


def _begin_momentum(sgd: torch.optim.SGD) -> torch.optim.SGD:
    """The fused form would begin it itself only if every weight had its first gradient on one good step."""
    for group in sgd.param_groups:
        for weight in group["params"] if group["fused"] and group["momentum"] else ():
            if sgd.state[weight].get("momentum_buffer") is None:
                sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


def _standard(groups: list[dict[str, Any]], stage: StageConfig) -> Optimizer:
    betas = (stage.momentum, stage.beta2)
    match stage.optimizer:
        case "sgd":
            nesterov = stage.nesterov and stage.momentum > 0
            fused = _fuses_sgd(groups[0]["params"][0].device) or None
            return _begin_momentum(
                torch.optim.SGD(groups, momentum=stage.momentum, nesterov=nesterov, fused=fused)
            )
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
