"""Inspect a dataset, as `reid-nas data` does."""

from reid_nas.config_files import Overrides, dotted
from reid_nas.data.checks import inspect
from reid_nas.data.inputs import open_dataset
from reid_nas.data.store import prune_cache
from reid_nas.jobs.settings import check_unused_keys, model_settings, unused_in_data
from reid_nas.results import Result
from reid_nas.system.errors import NoLabels
from reid_nas.system.files import PathLike


def inspect_data(location: PathLike, *, overrides: Overrides | None = None) -> Result:
    """Find out what a dataset holds, and what is wrong with it.

    Args:
        location: A dataset folder or a CSV manifest, of people, of tracks or of bare crops.
        overrides: Config values by dotted key, such as `{"data.same_camera": True}`.

    Returns:
        The counts of `train`, `validation`, `query` and `gallery`, with `problems` and `notes`.
        `labelled` and `tracks` say what the identities are, and `warnings` lists all that a run on this
        data would warn of.
    """
    with model_settings("data", overrides) as settings:
        prune_cache()
        min_gap = settings.evaluation.min_gap_seconds
        try:
            dataset = open_dataset(location, settings.data, min_gap)
        except NoLabels:
            dataset = open_dataset(location, settings.data, min_gap, needs_labels=False)
        check_unused_keys(dotted(overrides or {}), unused_in_data([dataset]))
        return inspect(dataset)
