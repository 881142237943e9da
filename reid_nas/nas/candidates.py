"""The networks that a searched one is measured against."""

from bisect import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from reid_nas.arch import Architecture, Picks, load_architecture
from reid_nas.config import limits_in
from reid_nas.models.cost import count_macs
from reid_nas.models.shapes import CostTarget, prune_attention, reference_path
from reid_nas.nas.costs import CostModel, Costs, reference_network, target_of
from reid_nas.nas.limits import meets, random_path
from reid_nas.nas.proposals import Proposer
from reid_nas.nas.supernet import limits_of
from reid_nas.nas.survey import read_survey
from reid_nas.preprocessing import Size
from reid_nas.runs.rounds import are_within
from reid_nas.spec.plan import SearchPlan, TrialsPlan
from reid_nas.system.errors import InputError

_HAND_DESIGNED = ("osnet", "osnet_ain")
Field = tuple[list["Candidate"], dict[str, str]]
"""The networks to train, and why any rival is left out."""
_SCALED_WIDTHS = [number / 16 for number in range(2, 65)]
_WIDTHS_TO_ALIGN = 4
"""A wider network is quicker if its channels fill the processor's vectors, as one in so many widths does."""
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


def scaled_to(
    limits: Mapping[str, float], size: Size, measure: Callable[[Architecture], Costs]
) -> Architecture | None:
    """`market_10min` at the greatest width within the limits, which is what a person would try first."""
    reference = reference_network().model_copy(update={"input": size})
    options = list(dict.fromkeys(reference.widened(width) for width in _SCALED_WIDTHS))

    def widest_from(place: int) -> Architecture | None:
        run = options[place : place + _WIDTHS_TO_ALIGN]
        return next((arch for arch in reversed(run) if are_within(measure(arch), limits)), None)

    fitting = bisect(range(len(options)), False, key=lambda place: widest_from(place) is None)
    return options[fitting - 1] if fitting else None


def _with_hand_designed(
    candidates: list[Candidate], left_out: dict[str, str], size: Size, pretrained: bool
) -> Field:
    searched = candidates[0].arch
    if searched.stem.backbone and pretrained:
        reason = "it has no pretrained weights, and the others have"
        return candidates, left_out | dict.fromkeys(_HAND_DESIGNED, reason)
    rivals = [
        at_like_cost(name, searched, size).model_copy(update={"input": searched.input})
        for name in _HAND_DESIGNED
    ]
    return candidates + [
        Candidate("baselines", *named) for named in zip(_HAND_DESIGNED, rivals, strict=True)
    ], left_out


def candidates_of_trials(plan: TrialsPlan, searched: Architecture, seed: int, random: int) -> Field:
    """The rivals get the search's limits, or where it had none of the user's, its result's latency."""
    proposer = Proposer(plan.space, read_survey(plan.survey))
    limits = {key: limit for key, limit in plan.limits.items() if key != "training_seconds"}
    limits = limits or {"latency_ms": proposer.costs.measured(searched)["latency_ms"]}
    candidates, left_out = [Candidate("searched", "searched", searched)], {}
    for number in range(1, random + 1):
        if drawn := proposer.random_within(limits, np.random.default_rng([seed, number])):
            candidates.append(Candidate("random", f"random_{number}", drawn.arch))
        else:
            left_out[f"random_{number}"] = "no draw came near the limits"
    if len(candidates) == 1:
        raise InputError(
            "No random network of the space comes near the search's limits, so there is no rival."
        )
    if scaled := scaled_to(limits, target_of(reference_network()).size, proposer.costs.measured):
        candidates.append(Candidate("plain", "scaled", scaled))
    else:
        left_out["scaled"] = "market_10min breaks the search's limits at any width"
    return _with_hand_designed(candidates, left_out, target_of(searched).size, plan.recipe.weights != "none")


def candidates_of_supernet(plan: SearchPlan, size: Size, seed: int, picks: Picks, random: int) -> Field:
    """The first random ones are the same however many are asked for."""
    space, wanted = plan.final_space, limits_in(plan.recipe)
    limits = limits_of(space, wanted, size)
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
    if not wanted:
        left_out["scaled"] = "the search had no limit to scale market_10min to"
    elif scaled := scaled_to(wanted, size, CostModel([]).measured):
        candidates.append(Candidate("plain", "scaled", scaled))
    else:
        left_out["scaled"] = "market_10min breaks the search's limits at any width"
    return _with_hand_designed(candidates, left_out, size, plan.recipe.weights != "none")
