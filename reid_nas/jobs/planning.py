"""From a pinned config to the plan."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from reid_nas.arch import Architecture
from reid_nas.config import Config, limits_in
from reid_nas.data.dataset import Dataset
from reid_nas.data.training_set import draw_identities
from reid_nas.jobs.pinning import is_scaled_up, scale_up, trained_space
from reid_nas.nas.costs import reference_network, whole_training_seconds
from reid_nas.nas.workers import default_workers
from reid_nas.run_folder import RunFolder
from reid_nas.spec.budget import TRIAL_STEPS, training_cost_for
from reid_nas.spec.plan import Plan, SearchPlan, TrialsPlan, supernet_recipe, training_recipe
from reid_nas.spec.space import ShapeSpace
from reid_nas.system.errors import InputError

_FEWEST_TRIALS = 4


def _trials_plan(config: Config, space: ShapeSpace, device: torch.device, images: int) -> TrialsPlan:
    search = config.search
    count, steps = (None if value == "auto" else value for value in (search.trials, search.trial_steps))
    if total := search.steps or (search.epochs or 0) * math.ceil(images / config.train.batch_size):
        count = count or (max(1, total // steps) if steps else max(_FEWEST_TRIALS, total // TRIAL_STEPS))
        steps = steps or max(1, total // count)
    limits = limits_in(search)
    # A limit on parameters leaves the input size free, and with it the time of a step.
    if limits.keys() <= {"params"} and config.train.minutes and device.type == "cpu":
        reference = whole_training_seconds(reference_network())
        limits |= {"training_seconds": reference * training_cost_for(config.train.minutes)}
    brief = {"steps": steps or TRIAL_STEPS, "epochs": None, "minutes": None}
    config = config.changed(search=brief, train=brief | {"validate_every": 0.0}, compile=False)
    return TrialsPlan(
        space=space,
        limits=limits,
        minutes=search.minutes,
        trials=count,
        trial_steps=steps,
        workers=default_workers(device) if search.workers == "auto" else search.workers,
        survey=None if search.survey == "none" else search.survey,
        recipe=training_recipe(config),
        supernet=supernet_recipe(config) if search.supernet else None,
    )


def plan_of(config: Config, device: torch.device, sources: Sequence[Dataset]) -> Plan:
    """Of a pinned config."""
    train, data, space, search, trials = config.train, config.data, trained_space(config), None, None
    if isinstance(space, ShapeSpace):
        trials = _trials_plan(config, space, device, sum(len(source.train) for source in sources))
    elif train.arch is None:
        search = SearchPlan(space=space, final_space=scale_up(space, train), recipe=supernet_recipe(config))
    assert data.validation != "auto"
    people = draw_identities(sources, data.validation, 0 if train.arch else data.holdout, data.split_seed)
    if (train.validate_every or trials) and not people.validation:
        raise InputError(
            "Validation needs two people with two images each, and two to train on. Set data.validation=0."
        )
    return Plan(
        seed=config.seed,
        size=data.size,
        identities=people,
        search=search,
        trials=trials,
        arch=train.arch if isinstance(train.arch, Architecture) else None,
        start=train.start_from or (train.inherit and str(RunFolder(Path(train.inherit)).searched_weights())),
        start_torchreid=train.from_torchreid,
        fine_tunes=bool(train.start_from),
        keep_weights=train.arch is None and train.keep_weights and not is_scaled_up(train),
        train=training_recipe(config),
        evaluation=config.evaluation,
    )
