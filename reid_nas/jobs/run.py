"""The jobs that train: `run`, `search` and `train`."""

import os
from typing import Any

from reid_nas.config_files import Overrides, read_request
from reid_nas.jobs.pipeline import run_job
from reid_nas.jobs.settings import Locations, listed
from reid_nas.results import Result
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def run(
    data: Locations = (),
    *,
    start_from: Locations = (),
    speedup: float | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Search for a network, train it, score it and export it. The same call continues an unfinished run.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        start_from: Models that you already have. Each is tried as a start, and judged on the first of
            `data`, which may then be bare crops. If nothing beats one within the limits, it is kept.
        speedup: How many times as fast as the first of `start_from` the result must be.
        out: The run folder; by default `runs/<dataset>`.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are only scored.
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overrides: Config values by dotted key, such as `{"train.minutes": 8}`.

    Returns:
        `metrics.json`, with the run's `folder`. With `start_from` it has the `verdict`, the first model's
        figures as `original`, and the routes that were tried as `starts`.
    """
    named: dict[str, Any] = {"starts.models": listed(start_from)} if start_from else {}
    named |= {} if speedup is None else {"search.speedup": speedup}
    request = read_request(config, with_datasets(data, targets, named | dict(overrides or {})))
    if start_from and not request.value("data.sources"):
        raise InputError("--from needs crops of the site where the model will work. Give them with --data.")
    return run_job(request, out, time_on)


def search(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Search for a network, and stop once `arch.json` is written.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        out: The run folder; by default `runs/<dataset>`. `run` goes on from there.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are checked now, and scored once the result is trained.
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overrides: Config values by dotted key, such as `{"search.max_latency_ms": 0.5}`.

    Returns:
        `search.json`, with the run's `folder`.
    """
    return run_job(read_request(config, with_datasets(data, targets, overrides)), out, time_on, trains=False)


def train(
    data: Locations = (),
    *,
    arch: PathLike | None = None,
    inherit: PathLike | None = None,
    start_from: PathLike | None = None,
    torchreid: str | None = None,
    backbone: str | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Train one network with no search, then score and export it.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        arch: An `arch.json`, a run folder that has one, or a shipped name such as `osnet`.
        inherit: A run whose supernet gives the first weights, and by default the architecture.
        start_from: A trained model to fine-tune, in place of `arch`.
        torchreid: The architecture's name, where the weights of `start_from` fit several.
        backbone: The name of a timm model to fine-tune, in place of `arch`.
        out: The run folder; by default `runs/<dataset>`.
        config: A preset's name or a YAML file; by default `finetune`, `backbone`, or what suits the hardware.
        targets: Datasets that are only scored.
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overrides: Config values by dotted key, such as `{"train.epochs": 20}`.

    Returns:
        `metrics.json`, with the run's `folder`.
    """
    flags = {"train.arch": arch or inherit, "train.inherit": inherit, "train.start_from": start_from}
    flags |= {"train.from_torchreid": torchreid, "model.backbone": backbone}
    named = {key: os.fspath(value) for key, value in flags.items() if value}
    request = read_request(config, with_datasets(data, targets, named | dict(overrides or {})))
    if request.values.get("model.backbone") and not request.value("train.arch"):
        request.values["train.arch"] = "backbone"
    elif not (request.value("train.arch") or request.value("train.start_from")):
        raise InputError(
            "train needs --arch (an arch.json, or a name such as hand_cut), --backbone (a timm model) "
            "or --from (a trained model)."
        )
    return run_job(request, out, time_on)


def with_datasets(data: Locations, targets: Locations, overrides: Overrides | None) -> dict[str, Any]:
    places = {"data.sources": listed(data), "data.targets": listed(targets)}
    return {key: value for key, value in places.items() if value} | dict(overrides or {})
