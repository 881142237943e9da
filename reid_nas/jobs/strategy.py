"""When `run` takes `search.strategy=auto` to mean trials in the default space. docs/search.md says why."""

from collections.abc import Callable, Collection, Sequence

import torch

from reid_nas.config import LENGTH_KEYS, LIMIT_KEYS, Config, SupernetConfig, limits_in
from reid_nas.data.dataset import Dataset, identities
from reid_nas.export.latency import latency_ms
from reid_nas.jobs.pinning import is_scaled_up
from reid_nas.nas.costs import reference_network, target_of
from reid_nas.spec.space import load_space

_FEWEST_MINUTES, _FEWEST_PEOPLE = 2, 100
_TIGHT = 0.6
"""Of `market_10min`'s latency. Below it a supernet has to empty cells, if it can meet the limit at all."""
_LONG_MINUTES = 50
"""Of training. A supernet's one shape can only spend them on towers, and a larger shape gains more."""
_KEYS_OF_THE_SUPERNET = {
    *(f"search.{key}" for key in SupernetConfig.model_fields if key not in (*LENGTH_KEYS, *LIMIT_KEYS)),
    *("data.holdout", "train.towers"),
}


def prefers_trials(
    config: Config, given: Collection[str], device: torch.device, sources: Callable[[], Sequence[Dataset]]
) -> bool:
    """The data is opened only if the config allows trials, so that a faulty config is refused at once."""
    search, model, reference = config.search, config.model, target_of(reference_network())
    is_left_open = (
        search.strategy == model.space == "auto"
        and not (config.train.is_given or is_scaled_up(config.train) or model.backbone)
        and model.width == 1
        and config.data.validation != 0
        and _KEYS_OF_THE_SUPERNET.isdisjoint(given)
    )
    is_surveyed = device.type == "cpu" and config.data.size == reference.size
    if not (is_left_open and is_surveyed and (search.minutes or 0) >= _FEWEST_MINUTES):
        return False
    is_long = not limits_in(search) and (config.train.minutes or 0) >= _LONG_MINUTES
    is_tight = search.max_latency_ms is not None and search.max_latency_ms <= _TIGHT * latency_ms(reference)
    if not (is_long or is_tight):
        return False
    people = sum(len(identities(source.train)) for source in sources())
    return people >= _FEWEST_PEOPLE and not any(source.tracks for source in sources())


def by_trials(config: Config) -> Config:
    """At `data`'s input size, on which a program that feeds the exported model may rely."""
    shapes = load_space("shapes").model_copy(update={"input": (config.data.size,)})
    return config.changed(model={"space": shapes}, search={"strategy": "trials"})
