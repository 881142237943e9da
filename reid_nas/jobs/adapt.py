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
    torchreid: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Fit a trained model to a site's cameras, with no labels. The same call continues an unfinished run.

    Args:
        model: A run folder, a .safetensors or a torchreid checkpoint.
        data: The site's crops: a folder from `crops`, a CSV manifest with or without tracks, or a folder
            with a sub-folder for each camera.
        out: The run folder; by default `runs/<dataset>`.
        config: A YAML file, which builds on the `adapt` preset.
        targets: Labelled datasets to score the result on.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        overrides: Config values by dotted key, such as `{"train.minutes": 10}`.

    Returns:
        `metrics.json`, with the run's `folder`. `site` holds its `cameras`, its `threshold`, and under
        `held_out` the mAP `before`, with the `statistics` alone and `after`; None without enough tracks.
    """
    given = {"train.start_from": os.fspath(model), "train.adapt": True, "data.sources": [os.fspath(data)]}
    given |= {"train.from_torchreid": torchreid} if torchreid else {}
    scored = {"data.targets": listed(targets)} if listed(targets) else {}
    return run_job(read_request(config, given | scored | dict(overrides or {})), out)
