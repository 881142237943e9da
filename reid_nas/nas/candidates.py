"""The networks that a searched one is measured against."""

from dataclasses import dataclass

import numpy as np

from reid_nas.models.cost import count_macs
from reid_nas.models.shapes import CostTarget, prune_attention, reference_path
from reid_nas.nas.limits import meets, random_path
from reid_nas.nas.supernet import limits_of
from reid_nas.spec.architecture import Architecture, Picks, load_architecture
from reid_nas.spec.plan import SearchPlan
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
    """At the width nearest in multiply-adds, and with the searched head, at all its towers' features."""
    arch = load_architecture(name, "architectures")
    prune_attention(arch, size)
    wanted, head = count_macs(CostTarget(searched, size)), searched.head
    joined = {
        "features": head.features and head.features * searched.towers,
        "groups": min(64, head.groups * searched.towers),
    }
    low, high = 0, len(_WIDTHS) - 1

    def at(position: int) -> Architecture:
        return arch.widened(_WIDTHS[position]).model_copy(update={"head": head.model_copy(update=joined)})

    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if count_macs(CostTarget(at(middle), size)) < wanted else (low, middle)
    return min(at(low), at(high), key=lambda option: abs(count_macs(CostTarget(option, size)) - wanted))


def list_candidates(
    plan: SearchPlan, size: Size, seed: int, picks: Picks, random: int
) -> tuple[list[Candidate], dict[str, str]]:
    """And why any rival is left out. The first random ones are the same however many are asked for."""
    space, limits = plan.final_space, limits_of(plan, size)
    if picks.keys() != space.choices().keys():
        raise InputError("search.json does not belong to this run's config.yaml. Give an unedited run.")
    searched, left_out = space.derive(picks), {}
    candidates = [Candidate("searched", "searched", searched, picks)]
    for number in range(1, random + 1):
        drawn = random_path(space, limits, np.random.default_rng([seed, number]))
        candidates.append(Candidate("random", f"random_{number}", space.derive(drawn), drawn))
    plain = space.first_path() if space.stem.backbone else reference_path(space)
    if meets(plain, limits):
        candidates.append(Candidate("plain", "plain", space.derive(plain), plain))
    else:
        left_out["plain"] = "it breaks the search's limits"
    if space.stem.backbone and plan.recipe.weights != "none":
        left_out |= dict.fromkeys(_HAND_DESIGNED, "it has no pretrained weights, and the others have")
    else:
        candidates += [
            Candidate("baselines", name, at_like_cost(name, searched, size)) for name in _HAND_DESIGNED
        ]
    return candidates, left_out
