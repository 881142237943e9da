"""Choosing paths through a space that stay within limits, by estimated costs."""

import math
from collections.abc import Mapping

import numpy as np

from reid_nas.arch import INPUT, Architecture, ArchSample, parse_size
from reid_nas.models.choices import Scores, argmax_path
from reid_nas.models.cost import PathCosts
from reid_nas.preprocessing import Size

Limits = Mapping[str, float]
"""Upper bounds, named after the cost: `params`, `macs`, `latency_ms` or `cost`."""


class ConstrainedSampler:
    """Turns preferences among candidates into paths within limits. It times nothing, so it is fast.

    A path's `latency_ms` is `latency_offset + latency_scale * estimate`, which is fitted to timings on the
    device. Its `cost` is the estimate as a multiple of the hand-cut network's, and is the same anywhere.
    """

    def __init__(
        self,
        space: Architecture,
        limits: Limits | None = None,
        latency_scale: float = 1.0,
        latency_offset: float = 0.0,
    ):
        self.space, self.limits = space, dict(limits or {})
        self.latency_scale, self.latency_offset = latency_scale, latency_offset
        self.path_costs, self._choices = PathCosts(space), space.choices()
        self._known: dict[tuple[str, ...], dict[str, float]] = {}

    def _traced(self, path: ArchSample) -> dict[str, float]:
        if (key := tuple(path[choice] for choice in self._choices)) not in self._known:
            self._known[key] = self.path_costs(path)
        return self._known[key]

    def estimate(self, path: ArchSample) -> float:
        """Return the path's estimated latency before it is fitted to any device."""
        return self._traced(path)["latency_ms"]

    def costs(self, path: ArchSample) -> dict[str, float]:
        return self._traced(path) | {
            "latency_ms": self.latency_offset + self.latency_scale * self.estimate(path),
            "cost": self.estimate(path) / self.estimate(self.space.first_path()),
        }

    def excess(self, path: ArchSample, limits: Limits) -> float:
        """Return the largest ratio of a cost to its limit. It is at most 1 for a path within them all."""
        return max((self.costs(path)[key] / limit for key, limit in limits.items()), default=0.0)

    def best_within(self, scores: Scores, limits: Limits | None = None) -> dict[str, str]:
        """Return the most probable path, changed until it is within the limits.

        Each change is the one that gives up the least log-probability for the cost that it saves. If no
        path is within the limits, the cheapest is returned.
        """
        path, limits = argmax_path(scores), limits or self.limits
        while (excess := self.excess(path, limits)) > 1:
            changes = [
                ((of[path[choice]] - of[name]) / math.log(excess / max(lower, 1)), lower, choice, name)
                for choice, of in scores.items()
                for name in of
                if (lower := self.excess(path | {choice: name}, limits)) < excess
            ]
            if not changes:
                break
            *_, choice, name = min(changes)
            path[choice] = name
        return path

    def at_largest_size(self, path: ArchSample, limits: Limits | None = None) -> dict[str, str] | None:
        """Return this path at the largest input size that is within the limits, if there is one."""
        sized = [{**path, INPUT: size} for size in self._choices.get(INPUT, ())] or [dict(path)]
        within = [one for one in sized if self.excess(one, limits or self.limits) <= 1]
        return max(within, key=self.estimate, default=None)

    def largest_within(self, scores: Scores, limits: Limits | None = None) -> dict[str, str]:
        """Return the most probable path, at the input size that uses up the limits."""
        if path := self.at_largest_size(argmax_path(scores), limits):
            return path
        cheaper = self.best_within(scores, limits)
        return self.at_largest_size(cheaper, limits) or cheaper

    def cheapest(self, key: str) -> dict[str, str]:
        """Return the path with the least of this cost."""
        return self.best_within(self.even_scores(), {key: 1e-9})

    def largest_input(self) -> Size:
        """Return the least size that holds every input which the limit on `cost` allows."""
        fastest, budget = self.cheapest("latency_ms"), {"cost": self.limits.get("cost", math.inf)}
        sizes = [
            one for one in self._choices.get(INPUT, ()) if self.excess(fastest | {INPUT: one}, budget) <= 1
        ]
        return self.space.at_sizes([*map(parse_size, sizes)]).size if sizes else self.space.size

    def random_path(self, rng: np.random.Generator, limits: Limits | None = None) -> dict[str, str]:
        """Draw every candidate with equal probability, and use up the limits."""
        noise = {choice: {name: rng.gumbel() for name in of} for choice, of in self._choices.items()}
        return self.largest_within(noise, limits)

    def even_scores(self) -> dict[str, dict[str, float]]:
        return {choice: dict.fromkeys(names, 0.0) for choice, names in self._choices.items()}

    def added_costs(self) -> list[float]:
        """Return what each of a cell's candidates adds to `cost`, in the order of the logits.

        Sizes, cuts and blocks get 0, since the limits alone hold them.
        """
        base, shapes = self.space.deepest_path(), self.space.shape_choices()
        return [
            0.0 if choice in shapes else self.costs(base | {choice: name})["cost"] - self.costs(base)["cost"]
            for choice, names in self._choices.items()
            for name in names
        ]


def with_argmax(path: ArchSample, scores: Scores) -> Scores:
    """Return scores whose most probable path is `path`, and which otherwise keep their order."""
    return {
        choice: {**of, path[choice]: max(of.values()) + 1e-6} if choice in path else of
        for choice, of in scores.items()
    }
