"""What whole networks cost. Widths multiply, so no table of parts would add up."""

from collections.abc import Sequence
from statistics import median

import numpy as np
from scipy.optimize import nnls

from reid_nas.arch import Architecture, load_architecture
from reid_nas.export.latency import latency_ms
from reid_nas.models.cost import count_macs, count_params, inference_work, muon_seconds, training_seconds
from reid_nas.models.shapes import CostTarget, prune_attention
from reid_nas.nas.survey import Surveyed

Costs = dict[str, float]
"""`params`, `macs`, `training_seconds` and `latency_ms`."""
_FEWEST_TO_FIT, _MOST_TO_FIT = 12, 48


def reference_network() -> Architecture:
    """The unit of a survey's latencies."""
    return load_architecture("market_10min", "architectures").model_copy(update={"input": (128, 64)})


def target_of(arch: Architecture) -> CostTarget:
    assert arch.input is not None
    return CostTarget(arch, arch.input)


def whole_training_seconds(arch: Architecture) -> float:
    return training_seconds(target_of(arch)) + muon_seconds(target_of(arch))


class CostModel:
    """Counts are traced. Timing takes seconds, so latency is first guessed, and then measured for the few."""

    def __init__(self, survey: Sequence[Surveyed]):
        self._rates = None
        if len(survey) >= _FEWEST_TO_FIT:
            rows = survey[:: -(-len(survey) // _MOST_TO_FIT)]
            work = np.array([np.divide(inference_work(target_of(row.arch)), row.latency) for row in rows])
            scale = work.mean(0) + 1e-9
            self._rates = nnls(work / scale, np.ones(len(rows)))[0] / scale
        self._milliseconds: dict[Architecture, float] = {}
        self.measured(reference_network())

    @property
    def timed(self) -> list[Architecture]:
        """The networks that have been measured, by which the guesses are scaled."""
        return list(self._milliseconds)

    def _effort(self, arch: Architecture) -> float:
        target = target_of(arch)
        return (
            training_seconds(target) if self._rates is None else float(self._rates @ inference_work(target))
        )

    def guessed(self, arch: Architecture) -> Costs:
        target, known = target_of(arch), self._milliseconds
        return {
            "params": count_params(target),
            "macs": count_macs(target),
            "training_seconds": whole_training_seconds(arch),
            "latency_ms": known.get(arch)
            or self._effort(arch) * median(ms / self._effort(one) for one, ms in known.items()),
        }

    def measured(self, arch: Architecture) -> Costs:
        """Refuses a network that cannot be built at its input size."""
        prune_attention(arch, target_of(arch).size)
        self._milliseconds[arch] = latency_ms(target_of(arch))
        return self.guessed(arch)
