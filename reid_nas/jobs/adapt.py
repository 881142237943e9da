"""Fitting a model to a site."""

import os

from reid_nas.config_files import Overrides, read_request
from reid_nas.jobs.run import run_job
from reid_nas.jobs.settings import Locations, listed
from reid_nas.results import Result
from reid_nas.system.files import PathLike


def adapt(
    model: PathLike,
    data: PathLike,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Fit a trained model to a site's cameras, with no labels. The same call continues an unfinished run.

    Args:
        model: A run folder or a .safetensors.
        data: The site's crops: a folder from `crops`, a CSV manifest with or without tracks, or a folder
            with a sub-folder for each camera.
        out: The run folder; by default `runs/<dataset>`.
        config: A YAML file, which builds on the `adapt` preset.
        targets: Labelled datasets to score the result on.
        overrides: Config values by dotted key, such as `{"train.minutes": 10}`.

    Returns:
        `metrics.json`, with the run's `folder`. `site` holds its `cameras` and its `threshold`.
    """
    given = {"train.start_from": os.fspath(model), "train.adapt": True, "data.sources": [os.fspath(data)]}
    scored = {"data.targets": listed(targets)} if listed(targets) else {}
    return run_job(read_request(config, given | scored | dict(overrides or {})), out)
