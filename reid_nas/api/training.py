"""Searching and training."""

import os
from pathlib import Path
from typing import Any

from reid_nas.api.settings import Locations, listed
from reid_nas.runs.results import Result
from reid_nas.spec.config import Config
from reid_nas.spec.loading import Overrides, load_config, override, sets_input_size
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def run(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Search, train, score and export. Returns `metrics.json`, with the run's `folder`.

    With no `data`, this is the demo on generated pedestrians. The same call continues an unfinished run.
    """
    return _job(_job_config(config, data, targets, overrides), out)


def search(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """As `run`, but stops after `arch.json`. Returns `search.json`, with the run's `folder`."""
    return _job(_job_config(config, data, targets, overrides), out, stop_after_search=True)


def train(
    data: Locations = (),
    *,
    arch: PathLike | None = None,
    inherit: PathLike | None = None,
    start_from: PathLike | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Train `arch`, from the supernet of `inherit` if given, or fine-tune `start_from`. Then as `run`."""
    given = {"train.arch": arch or inherit, "train.inherit": inherit, "train.start_from": start_from}
    overrides = {key: os.fspath(value) for key, value in given.items() if value} | dict(overrides or {})
    settings = _job_config(config, data, targets, overrides)
    if not (settings.train.arch or settings.train.start_from):
        raise InputError(
            "train needs --arch (an arch.json, osnet or osnet_ain), or --from (a trained model)."
        )
    if start_from and not (config and sets_input_size(config)):
        from reid_nas.training.trial import size_of_start

        height, width = size_of_start(Path(start_from), _folder(settings, out))
        settings = override(settings, {"data.height": height, "data.width": width} | overrides)
    return _job(settings, out)


def _job_config(
    source: PathLike | None, data: Locations, targets: Locations, overrides: Overrides | None
) -> Config:
    places: dict[str, Any] = {"data.sources": listed(data), "data.targets": listed(targets)}
    overrides = {key: value for key, value in places.items() if value} | dict(overrides or {})
    config = load_config(source or "cpu", overrides)
    if not config.data.sources:
        return load_config(source or "demo", overrides, "demo")
    if config.device in ("auto", "cuda"):
        import torch

        if torch.cuda.is_available():
            return load_config(source or "gpu", overrides, "gpu")
    return config


def _folder(config: Config, out: PathLike | None) -> Path:
    name = Path(os.path.abspath(config.data.sources[0])).name if config.data.sources else "demo"
    return Path(out) if out else Path("runs", name.removesuffix(".csv"))


def _job(config: Config, out: PathLike | None, stop_after_search: bool = False) -> Result:
    from reid_nas.jobs.run import run_job

    folder = _folder(config, out)
    return run_job(config, folder, stop_after_search=stop_after_search) | {"folder": str(folder)}
