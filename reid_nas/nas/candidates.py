"""The networks that a searched one is measured against."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reid_nas.models.cost import count_macs
from reid_nas.models.shapes import CostTarget, prune_attention, reference_path
from reid_nas.nas.limits import Limit, meets, random_path
from reid_nas.nas.supernet import final_space
from reid_nas.spec.architecture import Architecture, Picks, load_architecture
from reid_nas.spec.config import Config
from reid_nas.spec.preprocessing import Size
from reid_nas.system.errors import InputError

_HAND_DESIGNED = ("osnet", "osnet_ain")
_WIDTHS = [number / 32 for number in range(2, 65)]


@dataclass(frozen=True)
class Candidate:
    group: str
    name: str
    arch: Architecture
    picks: Picks | None = None
    """Its path, if it lies in the searched space."""


def at_like_cost(name: str, searched: Architecture, size: Size) -> Architecture:
    """At the width nearest in multiply-adds, and with the searched network's head, which suits the recipe."""
    arch = load_architecture(name, "architectures")
    prune_attention(arch, size)
    wanted = count_macs(CostTarget(searched, size))
    low, high = 0, len(_WIDTHS) - 1

    def at(position: int) -> Architecture:
        return arch.widened(_WIDTHS[position]).model_copy(update={"head": searched.head})

    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if count_macs(CostTarget(at(middle), size)) < wanted else (low, middle)
    return min(at(low), at(high), key=lambda option: abs(count_macs(CostTarget(option, size)) - wanted))


def list_candidates(config: Config, picks: Picks, limits: Sequence[Limit], random: int) -> list[Candidate]:
    """The first random networks are the same however many are asked for."""
    space = final_space(config)
    if picks.keys() != space.choices().keys():
        raise InputError("search.json does not belong to this run's config.yaml. Give an unedited run.")
    searched = space.derive(picks)
    field = [Candidate("searched", "searched", searched, picks)]
    for number in range(1, random + 1):
        drawn = random_path(space, limits, np.random.default_rng([config.seed, number]))
        field.append(Candidate("random", f"random_{number}", space.derive(drawn), drawn))
    plain = space.first_path() if space.stem.backbone else reference_path(space)
    if meets(plain, limits):
        field.append(Candidate("plain", "plain", space.derive(plain), plain))
    return field + [
        Candidate("baselines", name, at_like_cost(name, searched, config.data.size))
        for name in _HAND_DESIGNED
    ]
