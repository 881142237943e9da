"""What follows from the length of training. docs/training.md has the reasons for these rules."""

import math

from reid_nas.arch import Architecture, load_architecture
from reid_nas.config import AugmentConfig, Config, StageConfig

_DEFAULT_LENGTH = {"minutes": 8, "epochs": 15, "steps": 3000}
_LEAST_ERASE, _MOST_ERASE = 0.2, 0.5
_MINUTES_PER_TOWER, _MOST_TOWERS = 14, 4
_TIME_WEIGHT, _LEAST_TRAINING_COST = 0.15, 0.5
TRIAL_STEPS = 1000
"""The length at which the shipped survey was measured."""
FEWEST_TRIALS_FOR_A_SUPERNET = 6


def augmentation_for(augment: AugmentConfig, stage: StageConfig) -> AugmentConfig:
    """Erasing slows a short stage, and keeps a long one from learning its images by heart."""
    if augment.erase != "auto":
        return augment
    ratio = next(getattr(stage, key) / usual for key, usual in _DEFAULT_LENGTH.items() if getattr(stage, key))
    return augment.model_copy(update={"erase": min(_MOST_ERASE, _LEAST_ERASE * max(1, ratio))})


def towers_for(config: Config, space: Architecture) -> int:
    """Once one tower gains little from more epochs, the time is better spent on another.

    Only for the space that this was measured on, and not under a limit, which more towers would use up.
    """
    search = config.search
    if (
        space != load_architecture("cpu", "spaces")
        or search.max_params
        or search.max_macs
        or search.max_latency_ms
    ):
        return 1
    return max(1, min(_MOST_TOWERS, int((config.train.minutes or 0) / _MINUTES_PER_TOWER)))


def time_weight_for(config: Config, device: str = "cpu") -> float:
    """Only under a budget of minutes does a slow block cost epochs, and the model of its time is a CPU's."""
    if config.search.time_weight != "auto":
        return config.search.time_weight
    return _TIME_WEIGHT if config.train.minutes and device == "cpu" else 0.0


def training_cost_for(minutes: float) -> float:
    """The dearest network that trials may choose for a CPU's minutes, as a multiple of `market_10min`'s step.

    Longer training is shared evenly between more epochs and a larger network.
    """
    return max(_LEAST_TRAINING_COST, math.sqrt(minutes / _DEFAULT_LENGTH["minutes"]))
