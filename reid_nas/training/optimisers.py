"""Which optimiser each weight gets, and how its learning rate moves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reid_nas.config import Config, Recipe
from reid_nas.models.initialise import MupScaling, mup_scalings, pretrained_modules, readouts
from reid_nas.models.network import Network
from reid_nas.training.muon import Muon, is_matrix


class GroupSettings(NamedTuple):
    """What the weights of one parameter group share."""

    lr: float
    weight_decay: float
    relative: bool = False
    """Whether Muon scales each update by its weight's norm."""
    keep_norm: bool = False
    """Whether Muon then gives the weight its former norm, in place of decaying it."""


class Optimisers:
    """A network's optimisers: Muon for the matrices, a standard one for the rest, Adam for the logits."""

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
    def lr_from_tensor(self, factor: Tensor) -> Iterator[None]:
        """Scale the rates by a tensor on the device meanwhile, as recording a CUDA graph needs."""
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
        """Return each scheduled weight's name, the number of its optimiser, its peak rate and its decay."""
        return [
            (self._names[weight], number, group["peak_lr"], group["weight_decay"])
            for number, member in enumerate(self.members)
            for group in member.param_groups
            for weight in group["params"]
            if "peak_lr" in group
        ]

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return each weight's state by its name. The rates are left out, since the config gives them."""
        return {
            self._names[weight]: state for member in self.members for weight, state in member.state.items()
        }

    def load_state_dict(self, states: Mapping[str, dict[str, Tensor]]) -> None:
        for member in self.members:
            for weight in (weight for group in member.param_groups for weight in group["params"]):
                stored = states.get(self._names[weight], {}).items()
                member.state[weight] |= {key: one.to(weight.device) for key, one in stored if one is not None}


def _backbone_lr_factors(network: Network, recipe: Recipe) -> dict[nn.Parameter, float]:
    """Return the factor on the learning rate of each pretrained weight."""
    ratio = 1.0 if recipe.backbone_lr_ratio == "auto" else recipe.backbone_lr_ratio
    layer_decay = 1.0 if recipe.layer_decay == "auto" else recipe.layer_decay
    depths = network.trunk.stem.depths() if layer_decay != 1 else {}
    return {
        weight: ratio * layer_decay ** depths.get(weight, 0)
        for module in pretrained_modules(network)
        for weight in module.parameters(recurse=False)
    }


def _groups(network: Network, recipe: Recipe, config: Config) -> list[list[dict[str, Any]]]:
    """Return the parameter groups of Muon's matrices, and those of the other weights."""
    scalings, pretrained = mup_scalings(network, config.init), _backbone_lr_factors(network, recipe)
    readout_weights = {weight for module in readouts(network) for weight in module.parameters()}
    uses_muon, decay_is_decoupled = recipe.optimizer == "muon", recipe.optimizer in ("muon", "adamw")
    standard_lr = recipe.lr * (recipe.adamw_lr_ratio if uses_muon else 1)
    matrices: dict[GroupSettings, list[nn.Parameter]] = defaultdict(list)
    others: dict[GroupSettings, list[nn.Parameter]] = defaultdict(list)
    for name, weight in network.named_parameters():
        if name == "choices.logits":
            continue
        backbone_factor = pretrained.get(weight, 1)
        if uses_muon and is_matrix(weight.shape) and weight not in readout_weights:
            # Muon needs no factor for µP: its updates have the right spectral size at any width.
            is_relative = weight in pretrained and network.arch.stem.has_blocks
            settings = GroupSettings(
                lr=recipe.lr * backbone_factor,
                weight_decay=recipe.weight_decay,
                relative=is_relative,
                keep_norm=is_relative and recipe.keep_norms,
            )
            matrices[settings].append(weight)
        else:
            mup_factor = scalings.get(name, MupScaling()).adam_lr
            settings = GroupSettings(
                lr=standard_lr * mup_factor * backbone_factor,
                weight_decay=0.0
                if decay_is_decoupled and weight.ndim < 2
                else recipe.weight_decay / mup_factor,
            )
            others[settings].append(weight)
    return [
        [settings._asdict() | {"params": weights} for settings, weights in groups.items()]
        for groups in (matrices, others)
    ]


def _fuses_sgd(device: torch.device) -> bool:
    """Whether to use fused SGD, which is the only form that a CUDA graph can record."""
    return device.type == "cuda"


def _begin_momentum(sgd: torch.optim.SGD) -> torch.optim.SGD:
    """Give fused SGD zero momentum. It makes its own only if all weights get a gradient on the first step."""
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
    """Return the share of the peak rate, for a step that begins at `progress` in [0, 1)."""
    one_step = progress / step if step else recipe.warmup / 100
    rising = min(1.0, (progress + one_step) / recipe.warmup) if recipe.warmup else 1.0
    falling = min(1.0, max(0.0, progress - recipe.warmup) / (1 - recipe.warmup))
    if recipe.schedule == "step":
        return rising * recipe.gamma ** sum(epoch >= milestone for milestone in recipe.milestones)
    return rising * (1 - falling if recipe.schedule == "linear" else (1 + math.cos(math.pi * falling)) / 2)
