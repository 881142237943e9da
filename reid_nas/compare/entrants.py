"""The networks that a searched one is measured against."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reid_nas.arch import Architecture, Picks, load_architecture
from reid_nas.config.schema import Config
from reid_nas.data.images import Size
from reid_nas.errors import InputError
from reid_nas.model.cost import count_macs
from reid_nas.model.limits import Limit, meets, random_path
from reid_nas.model.outline import Piece, fitted_to, reference_path
from reid_nas.pipeline.searching import final_space

_HAND_DESIGNED = ("osnet", "osnet_ain")
_WIDTHS = [number / 32 for number in range(2, 65)]


@dataclass(frozen=True)
class Entrant:
    group: str
    name: str
    arch: Architecture
    picks: Picks | None = None
    """Its path, if it lies in the searched space."""


def at_like_cost(name: str, searched: Architecture, size: Size) -> Architecture:
    """At the width nearest in multiply-adds, and with the searched network's head, which suits the recipe."""
    arch = load_architecture(name, "architectures")
    fitted_to(arch, size)
    wanted = count_macs(Piece(searched, size))
    low, high = 0, len(_WIDTHS) - 1

    def at(position: int) -> Architecture:
        return arch.widened(_WIDTHS[position]).model_copy(update={"head": searched.head})

    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if count_macs(Piece(at(middle), size)) < wanted else (low, middle)
    return min(at(low), at(high), key=lambda option: abs(count_macs(Piece(option, size)) - wanted))


def entrants(config: Config, picks: Picks, limits: Sequence[Limit], random: int) -> list[Entrant]:
    """The first random networks are the same however many are asked for."""
    space = final_space(config)
    if picks.keys() != space.choices().keys():
        raise InputError("search.json does not belong to this run's config.yaml. Give an unedited run.")
    searched = space.derive(picks)
    field = [Entrant("searched", "searched", searched, picks)]
    for number in range(1, random + 1):
        drawn = random_path(space, limits, np.random.default_rng([config.seed, number]))
        field.append(Entrant("random", f"random_{number}", space.derive(drawn), drawn))
    plain = space.first_path() if space.stem.backbone else reference_path(space)
    if meets(plain, limits):
        field.append(Entrant("plain", "plain", space.derive(plain), plain))
    return field + [
        Entrant("baselines", name, at_like_cost(name, searched, config.data.size)) for name in _HAND_DESIGNED
    ]
