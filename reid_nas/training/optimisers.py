"""Which optimiser each weight gets, and how its learning rate moves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reid_nas.config import Config, Recipe
from reid_nas.models.backbone import TimmBackbone
from reid_nas.models.initialise import MupScaling, mup_scalings, pretrained_modules, readouts
from reid_nas.models.network import Network
from reid_nas.training.muon import Muon, is_matrix


class Optimisers:
    """These act as one: Muon for the matrices, a standard one for the rest, and Adam for the logits."""

    def __init__(self, network: Network, recipe: Recipe, config: Config):
        self._names: dict[Tensor, str] = {weight: name for name, weight in network.named_parameters()}
        matrices, others = _groups(network, recipe, config)
        self.members: list[Optimizer] = [_standard(others, recipe)]
        if matrices:
            self.members.insert(0, Muon(matrices, recipe.lr, recipe.momentum, recipe.weight_decay))
        self._scheduled = self.param_groups
        for group in self._scheduled:
            group["peak_lr"] = group["lr"]
        if network.choices is not None:
            logits = [network.choices.logits]
            self.members.append(torch.optim.Adam(logits, config.search.logits_lr, (0.9, 0.99), fused=True))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        for member in self.members:
            member.zero_grad()

    def scale_lr(self, factor: float | Tensor) -> None:
        for group in self._scheduled:
            group["lr"] = factor * group["peak_lr"]

    @contextmanager
    def following(self, factor: Tensor) -> Iterator[None]:
        """A recorded step must read its rates from the device."""
        before = [dict(group) for group in self.param_groups]
        self.scale_lr(factor)
        for group in self.param_groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group, settings in zip(self.param_groups, before, strict=True):
                group.clear()
                group.update(settings)

    def layout(self) -> list[tuple[str, int, float, float]]:
        """Gives each scheduled weight's name, the number of its optimiser, its peak rate and its decay."""
        return [
            (self._names[weight], number, group["peak_lr"], group["weight_decay"])
            for number, member in enumerate(self.members)
            for group in member.param_groups
            for weight in group["params"]
            if "peak_lr" in group
        ]

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """The state goes by the weights' names. The rates are left out, since the config gives them."""
        return {
            self._names[weight]: state for member in self.members for weight, state in member.state.items()
        }

    def load_state_dict(self, states: Mapping[str, dict[str, Tensor]]) -> None:
        for member in self.members:
            for weight in (weight for group in member.param_groups for weight in group["params"]):
                stored = states.get(self._names[weight], {}).items()
                member.state[weight] |= {key: one.to(weight.device) for key, one in stored if one is not None}


def _groups(network: Network, recipe: Recipe, config: Config) -> list[list[dict[str, Any]]]:
    """Returns the groups of Muon's matrices, and those of the other weights."""
    scalings, stem = mup_scalings(network, config.init), network.trunk.stem
    ratio, layer_decay = (
        1.0 if one == "auto" else one for one in (recipe.backbone_lr_ratio, recipe.layer_decay)
    )
    depths = stem.depths() if isinstance(stem, TimmBackbone) and layer_decay != 1 else {}
    rates = {
        weight: ratio * layer_decay ** depths.get(weight, 0)
        for module in pretrained_modules(network)
        for weight in module.parameters(recurse=False)
    }
    heads = {weight for module in readouts(network) for weight in module.parameters()}
    decoupled = recipe.optimizer in ("muon", "adamw")
    lr = recipe.lr * (recipe.adamw_lr_ratio if recipe.optimizer == "muon" else 1)
    matrices, others = (defaultdict[tuple[float, float, bool], list[nn.Parameter]](list) for _ in range(2))
    for name, weight in network.named_parameters():
        if name == "choices.logits":
            continue
        if recipe.optimizer == "muon" and is_matrix(weight.shape) and weight not in heads:
            # Its updates have the spectral size that µP asks for, at any width.
            relative = weight in rates and network.arch.stem.kind == "blocks"
            matrices[recipe.lr * rates.get(weight, 1), recipe.weight_decay, relative].append(weight)
        else:
            factor = scalings.get(name, MupScaling()).adam_lr
            decay = 0.0 if decoupled and weight.ndim < 2 else recipe.weight_decay / factor
            others[lr * factor * rates.get(weight, 1), decay, False].append(weight)
    return [
        [
            dict(zip(("lr", "weight_decay", "relative"), key, strict=True), params=own)
            for key, own in of.items()
        ]
        for of in (matrices, others)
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


def _standard(groups: list[dict[str, Any]], recipe: Recipe) -> Optimizer:
    betas = (recipe.momentum, recipe.beta2)
    match recipe.optimizer:
        case "sgd":
            nesterov = recipe.nesterov and recipe.momentum > 0
            fused = _fuses_sgd(groups[0]["params"][0].device) or None
            return _begin_momentum(
                torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=nesterov, fused=fused)
            )
        case "rmsprop":
            return torch.optim.RMSprop(groups, momentum=recipe.momentum, alpha=recipe.beta2)
        case "adam" | "amsgrad":
            return torch.optim.Adam(groups, betas=betas, amsgrad=recipe.optimizer == "amsgrad", fused=True)
    return torch.optim.AdamW(groups, betas=betas, fused=True)


def lr_factor(recipe: Recipe, progress: float, step: int, epoch: int) -> float:
    """The share of the peak rate, for a step that begins at `progress` in [0, 1)."""
    one_step = progress / step if step else recipe.warmup / 100
    rising = min(1.0, (progress + one_step) / recipe.warmup) if recipe.warmup else 1.0
    falling = min(1.0, max(0.0, progress - recipe.warmup) / (1 - recipe.warmup))
    if recipe.schedule == "step":
        return rising * recipe.gamma ** sum(epoch >= milestone for milestone in recipe.milestones)
    return rising * (1 - falling if recipe.schedule == "linear" else (1 + math.cos(math.pi * falling)) / 2)
