"""Initialises weights, optionally by the maximal update parametrisation (µP; Yang et al., 2022)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from reid_nas.arch import MAX_CHANNELS, Architecture
from reid_nas.config import InitConfig
from reid_nas.layers import SwitchGate, get_init
from reid_nas.models.attention import AttentionPool
from reid_nas.models.network import Network
from reid_nas.models.style import StyleNorm

_FIXED_DEVIATION = ("normal", "scaled_normal", "single_residual_scaled_normal")
_READOUT_DEVIATION = 0.01


@dataclass(frozen=True)
class MupScaling:
    """Says how µP treats one weight, at `ratio` times the base width."""

    role: Literal["vector", "hidden", "readout"] = "vector"
    ratio: float = 1.0

    @property
    def adam_lr(self) -> float:
        # A read-out's multiplier of 1/ratio is folded into its weights and rate; under Adam that is the same.
        return 1.0 if self.role == "vector" else 1 / self.ratio


def mup_scalings(network: Network, config: InitConfig) -> dict[str, MupScaling]:
    """Return each weight's scaling, by name. Its role follows from which of its sides grow with the width."""
    if not config.mup:
        return {}
    arch = network.arch
    ratio = arch.stem.channels / config.mup_base_width
    widest = max(
        arch.stem.channels,
        arch.head.channels or 0,
        arch.head.features or 0,
        *(s.channels for s in arch.stages),
    )
    with torch.device("meta"):  # never allocated, so no limit on parameters applies
        wider_network = Network(arch.widened(min(4, MAX_CHANNELS / widest)), network.num_classes)
    wider = dict(wider_network.named_parameters())
    scalings = {}
    for name, weight in network.named_parameters():
        if weight.ndim > 1 and name in wider:
            outputs_grow, inputs_grow = (weight.shape[side] != wider[name].shape[side] for side in (0, 1))
            # The stem and depthwise kernels have a fixed fan-in, and so count as vectors.
            scalings[name] = MupScaling(
                ("hidden" if outputs_grow else "readout") if inputs_grow else "vector", ratio
            )
    return scalings


def readouts(network: Network) -> set[nn.Module]:
    """Return the layers that give a few scores. They begin near zero, and Muon leaves them to AdamW."""
    layers: list[nn.Module | None] = [network.classifier]
    layers += [one.router for one in network.modules() if isinstance(one, SwitchGate | StyleNorm)]
    layers += [one.score for one in network.modules() if isinstance(one, AttentionPool)]
    return {layer for layer in layers if layer is not None}


def pretrained_modules(network: Network) -> set[nn.Module]:
    return {module for part in network.trunk.pretrained_parts() for module in part.modules()}


@torch.no_grad()
def initialise(network: Network, config: InitConfig) -> None:
    scalings, heads, kept = mup_scalings(network, config), readouts(network), pretrained_modules(network)
    depth = max(1, len(list(network.arch.cells())))  # of one path, whatever stands beside it
    for name, module in network.named_modules():
        if not isinstance(module, nn.Conv2d | nn.Linear) or module in kept:
            continue
        weight, scaling = module.weight, scalings.get(f"{name}.weight", MupScaling())
        if module.bias is not None:
            module.bias.zero_()
        if module in heads:
            weight.normal_(std=_READOUT_DEVIATION / scaling.ratio)
            continue
        method = config.output_method if hasattr(module, "writes_residual") else config.method
        get_init(method, sigma=config.std, num_layers=depth)(weight)
        if config.mup:
            weight.mul_(config.mup_scale * scaling.ratio ** _width_exponent(method, scaling))

    for cell in network.trunk.cells().values():
        for norm in cell.inner.values():
            # An adapter starts from the backbone's own function.
            norm.get_parameter("weight").fill_(0 if cell.adapter else config.branch_scale)


def _width_exponent(method: str, scaling: MupScaling) -> float:
    """Return the power of the width that scales a weight's initial deviation under µP.

    µP wants deviations of 1/sqrt(width) for hidden weights, and constant ones for vectors.
    """
    if scaling.role == "vector":
        return 0.5 if method.startswith("xavier") else 0.0  # Xavier shrinks with the fan-out
    return -0.5 if method in _FIXED_DEVIATION else 0.0


def new_network(
    arch: Architecture,
    num_classes: int,
    config: InitConfig,
    seed: int,
    *,
    sampled: bool = False,
    weights: str = "none",
) -> Network:
    """Build and initialise a network from `seed`, without moving the global random stream."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Network(arch, num_classes, sampled=sampled, weights=weights)
        initialise(network, config)
    return network
