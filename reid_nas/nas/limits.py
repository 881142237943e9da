"""A search's limits on the device: timing paths, fitting the estimates, and refusing the impossible."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from reid_nas.arch import Architecture, ArchSample
from reid_nas.config import Config
from reid_nas.export.latency import Timer
from reid_nas.export.timing_graph import graph_of, timing_graph
from reid_nas.models.network import derive
from reid_nas.nas.sampler import ConstrainedSampler, Limits
from reid_nas.results import Plan
from reid_nas.retrieval.loader import open_model_spec
from reid_nas.system.errors import InputError

_SPEEDUP_MARGIN = 1.03
"""A speed-up is timed again after the training, and should still be reached then."""


def teachers_graph(config: Config) -> bytes:
    """Return the graph of the model that `search.speedup` is measured against."""
    if not config.loss.teacher:
        raise InputError("search.speedup needs a model to be faster than. Give it with --from.")
    return graph_of(open_model_spec(config.loss.teacher))


def speedup_limit(teachers_latency: float, speedup: float) -> float:
    return teachers_latency / speedup / _SPEEDUP_MARGIN


def sampler_of(config: Config, plan: Plan | None = None) -> ConstrainedSampler:
    """Build the sampler of a search. Its limits hold for the network that is trained, which may be wider."""
    space, plan = config.model.space, plan or Plan()
    assert isinstance(space, Architecture)
    limits = dict(config.search.limits if plan.limits is None else plan.limits)
    if isinstance(config.search.max_cost, float):
        limits["cost"] = config.search.max_cost
    return ConstrainedSampler(
        space.widened(config.train.widen), limits, plan.latency_scale, plan.latency_offset
    )


def reported_limits(sampler: ConstrainedSampler) -> Limits:
    """Return the limits on what a result states. `cost` only narrows the space that is searched."""
    return {key: limit for key, limit in sampler.limits.items() if key != "cost"}


class PathTimer:
    """Times a space's paths on the device, and keeps each one's fastest time.

    With `search.speedup`, the teacher is timed in turns with them, and the sampler's limit follows it.
    """

    def __init__(self, config: Config, sampler: ConstrainedSampler, timer: Timer):
        self._search, self._sampler, self._timer = config.search, sampler, timer
        self._graphs: dict[Architecture | None, bytes] = {}
        self._fastest: dict[Architecture | None, float] = {}
        self.speedup_limit: float | None = None
        if config.search.speedup:
            self._graphs[None] = teachers_graph(config)

    def __call__(self, paths: Sequence[ArchSample]) -> list[float]:
        archs = [self._sampler.space.derive(path) for path in paths]
        for arch, path in zip(archs, paths, strict=True):
            if arch not in self._graphs:
                self._graphs[arch] = timing_graph(derive(self._sampler.path_costs.network, path), arch.size)
        timed = [key for key in self._graphs if key is None or key in archs]
        for key, latency in zip(
            timed, self._timer.latencies_ms([self._graphs[k] for k in timed]), strict=True
        ):
            self._fastest[key] = min(latency, self._fastest.get(key, math.inf))
        if speedup := self._search.speedup:
            self.speedup_limit = speedup_limit(self._fastest[None], speedup)
            self._sampler.limits["latency_ms"] = min(
                self.speedup_limit, self._search.max_latency_ms or math.inf
            )
        return [self._fastest[arch] for arch in archs]


def plan_limits(config: Config, timer: Timer) -> Plan:
    """Settle a search's limits for the device, and refuse those that no network meets."""
    sampler, search = sampler_of(config), config.search
    cheapest = {key: sampler.cheapest(key) for key in search.limits}
    least = {key: sampler.costs(path)[key] for key, path in cheapest.items()}
    if search.max_latency_ms or search.speedup:
        cheapest["latency_ms"] = sampler.cheapest("latency_ms")
        least["latency_ms"] = _fit_latency(sampler, PathTimer(config, sampler, timer), cheapest["latency_ms"])
    limits = reported_limits(sampler)
    for key, limit in limits.items():
        if least[key] > limit:
            shown = math.ceil(least[key] * 1000) / 1000 if key == "latency_ms" else least[key]
            asked = f"search.max_{key}={limit}"
            if key == "latency_ms" and limit != search.max_latency_ms:
                asked = f"a speed-up of {search.speedup:g}, which is {limit:.3f} ms"
            raise InputError(
                f"No network in the space meets {asked}: the smallest possible value is {shown}. "
                "Raise the limit, or search a space with smaller networks."
            )
    if len(limits) > 1 and all(sampler.excess(path, limits) > 1 for path in cheapest.values()):
        raise InputError(f"No network in the space meets the limits on {' and '.join(limits)} together.")
    return Plan(
        limits=dict(limits),
        latency_scale=sampler.latency_scale,
        latency_offset=sampler.latency_offset,
    )


def _fit_latency(sampler: ConstrainedSampler, time: PathTimer, fastest: ArchSample) -> float:
    """Fit the sampler's estimates to the timings of two paths, and return that of the fastest."""
    paths = [fastest, sampler.space.first_path()]
    latencies = np.array(time(paths))
    terms = np.array([[1.0, sampler.estimate(path)] for path in paths])
    if terms[1, 1] < 1.5 * terms[0, 1]:  # too near each other to show what a call costs by itself
        terms[:, 0] = 0
    offset, scale = nnls(terms / latencies[:, None], np.ones(len(paths)))[0]
    sampler.latency_offset, sampler.latency_scale = float(offset), max(float(scale), 1e-6)
    return float(latencies[0])
