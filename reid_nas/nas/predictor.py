"""Guesses at a network's score, from a survey and from the trials so far."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, WhiteKernel

from reid_nas.arch import SKIP, Architecture
from reid_nas.nas.survey import Surveyed
from reid_nas.spec.budget import TRIAL_STEPS

_OPERATIONS = ("residual", "inverted_residual", "multi_scale", "large_kernel", "omni_scale", "switch")
_SEED_NOISE, _OTHER_DATA = 0.5, 1.5
"""In points of mAP: between two seeds of a full trial, and between the survey's data and a user's."""


def describe(arch: Architecture) -> list[float]:
    """In logarithms and shares, so that a step of 1 is a large change in any of them."""
    assert arch.input is not None
    cells = [cell for _, cell in arch.cells() if cell.operation != (SKIP,)]
    stride = math.prod(stage.stride for stage in arch.stages if stage.entry != "none")
    head, last, count = arch.head, arch.stages[-1], max(1, len(cells))
    mixed = head.channels or last.channels
    sizes = [
        *arch.input,
        stride,
        arch.stem.channels,
        last.channels,
        1 + len(cells),
        mixed,
        min(head.stripes, max(1, arch.input[0] // (4 * stride))),
        (head.features or mixed * head.stripes) * arch.towers,
        math.sqrt(head.groups * arch.towers),
        arch.towers,
    ]
    return [
        *map(math.log2, sizes),
        *(sum(cell.operation == (name,) for cell in cells) / count for name in _OPERATIONS),
        *(sum(cell.attention == (name,) for cell in cells) / count for name in ("channel", "self_attention")),
        sum(cell.inner != ("batch",) or cell.outer != ("none",) for cell in cells) / count,
        sum(cell.operation != (SKIP,) for cell in arch.stages[0].cells) / 2,
        float(arch.stem.kind == "conv"),
        float(head.pool == "max"),
        float(head.channels is None),
        len(arch.stages),
        arch.stem.cut / 2,
        2 - arch.stem.last_stride,
    ]


class Predictor:
    """Two Gaussian processes, in points of mAP: of the survey, and of how the trials depart from it."""

    def __init__(self, survey: Sequence[Surveyed]):
        self._of_survey = None
        self._of_trials = GaussianProcessRegressor(self._departure(bool(survey)), optimizer=None)
        if survey:
            described = np.array([describe(row.arch) for row in survey])
            self._centre = described.mean(0)
            kernel = ConstantKernel(0.1) * DotProduct(1, "fixed") + ConstantKernel(0.3) * RBF(2.0, (1.5, 10))
            self._of_survey = GaussianProcessRegressor(
                kernel + WhiteKernel(0.03, (0.01, 1)), normalize_y=True
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # a setting at its bound is as intended
                self._of_survey.fit(described - self._centre, [100 * row.val_mAP for row in survey])

    @staticmethod
    def _departure(has_survey: bool) -> object:
        """Any offset, since other data is easier or harder for all networks alike."""
        return ConstantKernel(100**2) + ConstantKernel((_OTHER_DATA if has_survey else 5) ** 2) * RBF(2.0)

    def learn(self, archs: Sequence[Architecture], scores: Sequence[float], steps: int) -> None:
        """From all the trials so far. A short one tells less."""
        if archs:
            described = np.array([describe(arch) for arch in archs])
            self._of_trials.set_params(alpha=_SEED_NOISE**2 * max(1, TRIAL_STEPS / steps) ** 2)
            self._of_trials.fit(described, 100 * np.array(scores) - self._by_survey(described))

    def predict(self, archs: Sequence[Architecture]) -> np.ndarray:
        described = np.array([describe(arch) for arch in archs])
        return np.asarray(self._by_survey(described) + self._of_trials.predict(described))

    def _by_survey(self, described: np.ndarray) -> np.ndarray:
        if self._of_survey is None:
            # The first guess is that more pixels and a larger network are better.
            return np.asarray(
                described[:, :2].sum(1) + described[:, 4:6].sum(1) - 2 * described[:, -2] + described[:, -1]
            )
        return np.asarray(self._of_survey.predict(described - self._centre))
