"""Another network from a search that has ended."""

from reid_nas.arch import Architecture
from reid_nas.config import Config, limits_in
from reid_nas.results import Result
from reid_nas.run_folder import RunFolder
from reid_nas.runs.rounds import best_within, scored
from reid_nas.runs.summary import describe_trial
from reid_nas.system.errors import InputError


def derive_network(folder: RunFolder, config: Config) -> tuple[Architecture, Result]:
    """The best within the limits of `config`, with its costs."""
    record, limits = folder.rounds.read(), limits_in(config.search)
    if record is None or not scored(record):
        return _from_the_supernet(folder, config)
    if (best := best_within(record, limits)) is None:
        least = ", ".join(f"{key} {min(one['costs'][key] for one in scored(record)):.4g}" for key in limits)
        raise InputError(
            f"No trial of {folder} is within these limits; the smallest values are: {least}. "
            "Raise the limits, or search again with them."
        )
    return Architecture.model_validate(best["arch"]), describe_trial(best, folder)


def _from_the_supernet(folder: RunFolder, config: Config) -> tuple[Architecture, Result]:
    from reid_nas.jobs.pinning import scale_up
    from reid_nas.models.file import load_model
    from reid_nas.nas.supernet import derive_within
    from reid_nas.training.trial import cost_of

    if not folder.search.exists():
        raise InputError(f"{folder} has no finished search. Give the --out of `run` or `search`.")
    supernet, size = load_model(folder.supernet_file)
    assert supernet.choices is not None
    plan = folder.read_plan()
    space = plan.search.final_space if plan and plan.search else scale_up(supernet.arch, config.train)
    picks, _ = derive_within(
        supernet.choices.by_name(supernet.choices.logits.tolist()), space, limits_in(config.search), size
    )
    return space.derive(picks), dict(cost_of(space.derive(picks), size))
