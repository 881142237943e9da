"""The networks that a searched one is measured against."""

from bisect import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reid_nas.arch import Architecture, Picks, load_architecture
from reid_nas.models.cost import cost_of
from reid_nas.models.templates import uniformly_pruned
from reid_nas.nas.limits import Limits, PathFinder

HAND_DESIGNED = ("osnet", "osnet_ain")
_WIDTHS = [number / 16 for number in range(1, 65)]


class Rival(NamedTuple):
    group: str
    name: str
    arch: Architecture | None
    """None where no network of its kind is within the limits."""
    picks: Picks | None = None
    """Its path, if it lies in the searched space."""


def rivals_of(
    searched: Architecture, finder: PathFinder, limits: Limits, random: int, seed: int
) -> Iterator[Rival]:
    """The first random ones are the same however many are asked for."""
    space = finder.space

    def fits(arch: Architecture) -> bool:
        return PathFinder(arch, latency_scale=finder.latency_scale).excess({}, limits) <= 1

    for number in range(1, random + 1):
        picks = finder.drawn(None, np.random.default_rng([seed, number]), limits)
        yield Rival("random", f"random_{number}", space.derive(picks), picks)
    first = space.first_path()
    by_hand = next(iter(finder.at_sizes(first, limits)), None) if limits else first
    yield Rival(
        "plain", "hand_cut" if space.stem.backbone else "plain", by_hand and space.derive(by_hand), by_hand
    )  # type: ignore[arg-type]
    if space.stem.kind == "blocks":
        yield Rival("plain", "pruned", next(filter(fits, uniformly_pruned(space.derive(first))), None))
    if space.stem.backbone:  # the others have no pretrained weights
        return
    if limits:
        options = [
            load_architecture("market_10min").at_size(searched.size).widened(width) for width in _WIDTHS
        ]
        count = bisect(options, False, key=lambda arch: not fits(arch))
        yield Rival("plain", "scaled", options[count - 1] if count else None)
    yield from (Rival("baselines", name, _at_like_cost(name, searched)) for name in HAND_DESIGNED)


def _at_like_cost(name: str, searched: Architecture) -> Architecture:
    """Takes the width nearest in multiply-adds, and the searched head at all its towers' features."""
    head, towers, wanted = searched.head, searched.towers, cost_of(searched)["macs"]
    joined = {"features": head.features and head.features * towers, "groups": min(64, head.groups * towers)}
    arch = load_architecture(name).at_size(searched.size)
    options = [
        arch.widened(width / 2).model_copy(update={"head": head.model_copy(update=joined)})
        for width in _WIDTHS[1:]
    ]
    place = bisect(options, wanted, key=lambda option: cost_of(option)["macs"])
    return min(
        options[max(0, place - 1) : place + 1], key=lambda option: abs(cost_of(option)["macs"] - wanted)
    )
