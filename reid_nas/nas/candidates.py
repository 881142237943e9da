"""The networks that a search times and scores at its end. Their names are stored in `search.json`."""

from collections.abc import Mapping

import numpy as np

from reid_nas.arch import INPUT, Architecture, ArchSample
from reid_nas.models.choices import Choices, Scores
from reid_nas.nas.limits import PathTimer
from reid_nas.nas.sampler import ConstrainedSampler, with_argmax
from reid_nas.results import HAND_CUT

Candidates = dict[str, ArchSample]
_MOST_DRAWS, _TRIES = 6, 64
_STEPS_PER_DRAW = 30
"""Scoring a candidate takes about as long as ten steps, so a very short search scores few."""
_LATENCY_TARGETS = 5


def candidates_at_the_limits(
    sampler: ConstrainedSampler,
    choices: Choices,
    lmda: float,
    steps: int,
    time: PathTimer,
    rng: np.random.Generator,
) -> Candidates:
    """Return the networks that may win. Each is as large as the limits allow, by its real timing."""
    scores = choices.scores(lmda)
    most_probable = sampler.largest_within(scores)
    found: Candidates = {"favourite": most_probable}
    if larger := _with_more_pixels(sampler, most_probable, scores):
        found["favourite_1"] = larger
    seen, draws = {sampler.space.derive(path) for path in found.values()}, list[ArchSample]()
    for _ in range(_TRIES):
        if len(draws) == min(_MOST_DRAWS, steps // _STEPS_PER_DRAW):
            break
        path = sampler.largest_within(choices.perturbed(scores, rng.gumbel))
        if (arch := sampler.space.derive(path)) not in seen:
            seen.add(arch)
            draws.append(path)
    found |= {f"draw_{number}": path for number, path in enumerate(draws, 1)}
    if by_hand := sampler.at_largest_size(sampler.space.first_path()):
        found[HAND_CUT] = by_hand
    return within_the_timed_limit(found, sampler, scores, time)


def _with_more_pixels(sampler: ConstrainedSampler, path: ArchSample, scores: Scores) -> ArchSample | None:
    """Return the path at the next larger input, without its least certain candidates, if that fits."""
    sizes = [{**path, INPUT: size} for size in scores.get(INPUT, ())]
    larger = [one for one in sizes if sampler.estimate(one) > sampler.estimate(path)]
    if not larger:
        return None
    wanted = min(larger, key=sampler.estimate)
    fixed = {choice: {wanted[choice]: 0.0} for choice in sampler.space.shape_choices()}
    found = sampler.best_within({**with_argmax(wanted, scores), **fixed})
    return found if sampler.excess(found, sampler.limits) <= 1 else None


def within_the_timed_limit(
    candidates: Candidates, sampler: ConstrainedSampler, scores: Scores, time: PathTimer
) -> Candidates:
    """Time the candidates, and shrink each that is too slow by as much as its estimate was wrong."""
    candidates, unchecked = dict(candidates), list(candidates) if "latency_ms" in sampler.limits else []
    while unchecked:
        latencies, shrunk = time([candidates[name] for name in unchecked]), {}
        for name, latency in zip(unchecked, latencies, strict=True):
            path, share = candidates[name], sampler.limits["latency_ms"] / latency
            limits = sampler.limits | {"latency_ms": share * sampler.costs(path)["latency_ms"]}
            if name == HAND_CUT:  # only its size may change
                smaller = sampler.at_largest_size(path, limits) or path
            else:
                smaller = sampler.largest_within(with_argmax(path, scores), limits)
            if share < 1 and sampler.estimate(smaller) < sampler.estimate(path):
                shrunk[name] = smaller
        candidates, unchecked = candidates | shrunk, list(shrunk)
    return candidates


def pareto_candidates(sampler: ConstrainedSampler, best: ArchSample, scores: Scores) -> Candidates:
    """Return the fastest path, and forms of the best one over a range of latencies, for the Pareto front.

    They ignore the user's limits, so that `derive` can be given others.
    """
    fastest, scores = sampler.cheapest("latency_ms"), with_argmax(best, scores)
    budget = {"cost": sampler.limits.get("cost", np.inf)}
    low, high = (sampler.costs(path)["cost"] for path in (fastest, sampler.largest_within(scores, budget)))
    targets = np.geomspace(low, high, _LATENCY_TARGETS + 1)[1:].tolist()
    return {"quickest": fastest} | {
        f"rung_{number}": sampler.largest_within(scores, {"cost": target})
        for number, target in enumerate(targets, 1)
    }


def distinct(candidates: Mapping[str, ArchSample], space: Architecture) -> Candidates:
    """Keep the first of the candidates that are the same network."""
    by_network: dict[Architecture, tuple[str, ArchSample]] = {}
    for name, path in candidates.items():
        by_network.setdefault(space.derive(path), (name, path))
    return dict(by_network.values())
