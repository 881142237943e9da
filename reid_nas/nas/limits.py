"""Costs over a whole space: their expectation, and the most probable path within limits."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import Tensor

from reid_nas.arch import (
    SKIP,
    STEM_CHOICE,
    Architecture,
    CellSpec,
    Picks,
    is_moot,
    operation_behind,
)
from reid_nas.models.shapes import CostTarget, cell_targets, reference_path
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError

Scores = Mapping[str, Mapping[str, float]]
"""A log-probability, up to a constant for each choice, by choice and candidate."""
_MAX_TIGHTENINGS = 12


class CostTable:
    """The cost of the reference path, and what each candidate adds to it.

    With `charge_skips`, a skip is entered at the cost of its cell's cheapest operation.
    """

    def __init__(
        self,
        space: Architecture,
        size: Size,
        measure: Callable[[CostTarget], float],
        charge_skips: bool = False,
    ):
        self.space, self._size, self._measure = space, size, measure
        reference, targets = reference_path(space), cell_targets(space, size)
        self.base = self.measured(reference)
        self.extra: dict[tuple[str, str], float] = {}
        for choice, names in space.choices().items():
            cell, _, part = choice.rpartition(".")
            for name in names:
                if choice == STEM_CHOICE:
                    self.extra[choice, name] = self.measured(reference | {choice: name}) - self.base
                else:
                    spec = targets[cell].spec
                    assert isinstance(spec, CellSpec)
                    variant = replace(targets[cell], spec=spec.narrowed(**{part: name}))
                    added = measure(variant) - measure(targets[cell])
                    self.extra[choice, name] = space.copies_of(cell) * added
            if charge_skips and SKIP in names:
                self.extra[choice, SKIP] = min(self.extra[choice, name] for name in names if name != SKIP)
        position = {key: number for number, key in enumerate(self.extra)}
        skips = [position.get((operation_behind(choice), SKIP), -1) for choice, _ in self.extra]
        self._skips, self._extras = torch.tensor(skips), torch.tensor([float(v) for v in self.extra.values()])

    def measured(self, picks: Picks) -> float:
        return self._measure(CostTarget(self.space.derive(picks), self._size))

    def added_by(self, picks: Picks) -> float:
        live = (key for key in picks.items() if not is_moot(key[0], picks))
        return sum(self.extra[key] for key in live)

    def predicted(self, picks: Picks) -> float:
        return self.base + self.added_by(picks)

    def expected(self, probabilities: Tensor) -> Tensor:
        self._skips = self._skips.to(probabilities.device)
        self._extras = self._extras.to(probabilities.device)
        skipped = torch.where(self._skips >= 0, probabilities[self._skips], 0)
        return self.base + (probabilities * (1 - skipped) * self._extras).sum()


@dataclass(frozen=True)
class Limit:
    key: str
    value: float
    table: CostTable


def _options(space: Architecture) -> list[list[dict[str, str]]]:
    """For the stem and for each cell, every joint setting of its choices."""
    groups: dict[str, list[list[tuple[str, str]]]] = {}
    for choice, names in space.choices().items():
        groups.setdefault(choice.rpartition(".")[0], []).append([(choice, name) for name in names])
    return [[dict(setting) for setting in itertools.product(*group)] for group in groups.values()]


def _knapsack(space: Architecture, scores: Scores, limits: Sequence[Limit]) -> dict[str, str] | None:
    """The exact best path whose predicted costs are within the limits, as an integer program."""
    groups = _options(space)
    options = [option for group in groups for option in group]
    if not options:
        return {} if all(limit.table.base <= limit.value for limit in limits) else None
    owner = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    constraints = [LinearConstraint(owner == np.arange(len(groups))[:, None], 1, 1)]
    for limit in limits:
        added = [[limit.table.added_by(option) for option in options]]
        constraints.append(LinearConstraint(added, ub=limit.value - limit.table.base))
    losses = [-sum(scores[choice][name] for choice, name in option.items()) for option in options]
    solution = milp(
        losses, constraints=constraints, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0}
    )
    if solution.x is None:
        return None
    return {choice: name for i in np.flatnonzero(solution.x > 0.5) for choice, name in options[i].items()}


def _cheapest(table: CostTable) -> dict[str, str]:
    return dict(item for group in _options(table.space) for item in min(group, key=table.added_by).items())


def meets(picks: Picks, limits: Sequence[Limit]) -> bool:
    return all(limit.table.measured(picks) <= limit.value for limit in limits)


def best_within(scores: Scores, limits: Sequence[Limit]) -> dict[str, str]:
    """The most probable path that meets every limit when it is measured whole."""
    favourite = {choice: max(of, key=of.__getitem__) for choice, of in scores.items()}
    if meets(favourite, limits):
        return favourite
    bounds = list(limits)
    for _ in range(_MAX_TIGHTENINGS):
        picks = _knapsack(limits[0].table.space, scores, bounds)
        if picks is None:
            break
        if meets(picks, limits):
            return picks
        # Latency only roughly adds up. Ask for as much less as the prediction fell short.
        for number, limit in enumerate(limits):
            if (measured := limit.table.measured(picks)) > limit.value:
                bounds[number] = replace(limit, value=limit.table.predicted(picks) * limit.value / measured)
    for limit in limits:
        if meets(cheapest := _cheapest(limit.table), limits):
            return cheapest
    keys = " and ".join(limit.key for limit in limits)
    raise InputError(f"No network in the space meets {keys} together. Raise one of them.")


def require_attainable(limits: Sequence[Limit]) -> None:
    for limit in limits:
        if (least := limit.table.measured(_cheapest(limit.table))) > limit.value:
            shown = least if isinstance(least, int) else math.ceil(least * 1000) / 1000
            raise InputError(
                f"No network in the space meets {limit.key}={limit.value}: the smallest possible value is "
                f"{shown}. Raise the limit, lower model.width, or set search.strategy=trials."
            )
    if len(limits) > 1:
        space = limits[0].table.space
        best_within({choice: dict.fromkeys(names, 0.0) for choice, names in space.choices().items()}, limits)


def random_path(space: Architecture, limits: Sequence[Limit], rng: np.random.Generator) -> dict[str, str]:
    """Uniform over the paths within the limits; where those are too rare to hit, the nearest to a draw."""
    for _ in range(10_000):
        picks = {choice: names[rng.integers(len(names))] for choice, names in space.choices().items()}
        if all(limit.table.predicted(picks) <= limit.value for limit in limits) and meets(picks, limits):
            return picks
    return best_within(
        {c: {name: rng.gumbel() for name in names} for c, names in space.choices().items()}, limits
    )
