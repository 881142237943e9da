"""From a site's footage to a model for it, and to person numbers."""

import os
from pathlib import Path

from reid_nas.api.training import start_job
from reid_nas.config_files import Overrides
from reid_nas.jobs.settings import Locations, listed, model_settings
from reid_nas.results import Result
from reid_nas.retrieval.embedder import open_embedder
from reid_nas.system.errors import InputError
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
    return start_job(config, given | scored | dict(overrides or {}), out)


def link(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    threshold: float | None = None,
    torchreid: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Give tracks lasting person numbers, across visits and cameras.

    Args:
        model: A run folder, a .safetensors or an .onnx.
        data: A folder from `crops`, or a CSV manifest with tracks.
        out: The .csv to write, with the columns `camid,track,person`. A page of the links goes beside it.
        threshold: The least mean cosine between one person's tracks. By default it is set from the tracks
            that share a frame, which are surely different people.
        torchreid: The architecture's name, if `model` is a torchreid checkpoint.
        overrides: Config values by dotted key, such as `{"data.labels": "camera"}`.

    Returns:
        The table's `path`, the `page`, the `threshold`, and the counts of `tracks` and `people`.
    """
    if threshold is not None and not -1 <= threshold <= 1:
        raise InputError(f"--threshold is a cosine, from -1 to 1; not {threshold}.")
    with model_settings("link", overrides) as settings:
        from reid_nas.jobs.link import link

        embedder = open_embedder(model, torchreid, settings, overrides or {})
        return link(embedder, Path(data), Path(out), threshold, settings.data)
