"""Searching and training."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from reid_nas.arch import load_architecture
from reid_nas.config import CONFIG_VERSION, Config
from reid_nas.config_files import Overrides, keys_given, load_config, override, presets, sets_input_size
from reid_nas.jobs.settings import Locations, listed
from reid_nas.preprocessing import Size
from reid_nas.results import Result
from reid_nas.run_folder import RunFolder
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
    """Search for a network, train it, score it and export it. The same call continues an unfinished run.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        out: The run folder; by default `runs/<dataset>`.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are only scored.
        overrides: Config values by dotted key, such as `{"train.minutes": 8}`.

    Returns:
        `metrics.json`, with the run's `folder`.
    """
    return start_job(config, _with_places(data, targets, overrides), out)


def search(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Search for a network, and stop once `arch.json` is written.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        out: The run folder; by default `runs/<dataset>`. `run` goes on from there.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are checked now, and scored once the result is trained.
        overrides: Config values by dotted key, such as `{"search.max_latency_ms": 0.5}`.

    Returns:
        `search.json`, with the run's `folder`.
    """
    return start_job(config, _with_places(data, targets, overrides), out, trains=False)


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
    overrides: Overrides | None = None,
) -> Result:
    """Train one network with no search, then score and export it.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        arch: An `arch.json`, a run folder that has one, or a shipped name such as `osnet`.
        inherit: A run whose supernet gives the first weights, and by default the architecture.
        start_from: A trained model to fine-tune, in place of `arch`.
        torchreid: The architecture's name, if `start_from` is a torchreid checkpoint.
        backbone: The name of a timm model to fine-tune, in place of `arch`.
        out: The run folder; by default `runs/<dataset>`.
        config: A preset's name or a YAML file; by default `finetune`, `backbone`, or what suits the hardware.
        targets: Datasets that are only scored.
        overrides: Config values by dotted key, such as `{"train.epochs": 20}`.

    Returns:
        `metrics.json`, with the run's `folder`.
    """
    flags = {"train.arch": arch or inherit, "train.inherit": inherit, "train.start_from": start_from}
    flags |= {"train.from_torchreid": torchreid, "train.backbone": backbone}
    named = {key: os.fspath(value) for key, value in flags.items() if value}
    overrides = _with_places(data, targets, named | dict(overrides or {}))
    settings = load_config(config or "cpu", overrides).train
    if not (settings.arch or settings.start_from or settings.backbone):
        raise InputError(
            "train needs --arch (an arch.json, osnet or osnet_ain), --backbone (a timm model) "
            "or --from (a trained model)."
        )
    return start_job(config, overrides, out)


def _with_places(data: Locations, targets: Locations, overrides: Overrides | None) -> dict[str, Any]:
    places = {"data.sources": listed(data), "data.targets": listed(targets)}
    return {key: value for key, value in places.items() if value} | dict(overrides or {})


def _default_preset(config: Config, folder: RunFolder) -> str:
    """A run that has begun keeps its own, on whichever device it goes on."""
    if folder.has_record():
        record = folder.read_record()
        if "preset" in record:
            return record["preset"]
        # Version 1 named a GPU before the processor.
        return "demo" if not config.data.sources else "gpu" if "; " in record["hardware"] else "cpu"
    if config.train.start_from:
        return "adapt" if config.train.adapt else "finetune"
    if config.train.backbone:
        return "backbone"
    if not config.data.sources:
        return "demo"
    from reid_nas.system.hardware import choose_device

    return "gpu" if choose_device(config.device).type == "cuda" else "cpu"


def _own_size(config: Config, source: PathLike | None, folder: RunFolder) -> Size | None:
    """That of the model to fine-tune or of the architecture, unless a config file of the user's sets one."""
    train, is_preset = config.train, os.fspath(source or "cpu") in presets()
    if train.start_from and not (source and sets_input_size(source)):
        from reid_nas.models.file import describe_model
        from reid_nas.models.torchreid_zoo import usual_size

        if train.from_torchreid:
            return usual_size(train.from_torchreid)
        # A run that has begun does without that file.
        stored = None if os.path.exists(train.start_from) else folder.read_config()
        return stored.data.size if stored else describe_model(Path(train.start_from))[1]
    if train.arch and (is_preset or not (source and sets_input_size(source))):
        return (
            load_architecture(train.arch, "architectures") if isinstance(train.arch, str) else train.arch
        ).input
    return None


def start_job(
    source: PathLike | None,
    overrides: Overrides,
    out: PathLike | None,
    trains: bool = True,
    given: Collection[str] | None = None,
) -> Result:
    """`given` are the keys that the user set, if not all of `overrides` are."""
    config = load_config(source or "cpu", overrides)
    name = Path(os.path.abspath(config.data.sources[0])).name if config.data.sources else "demo"
    folder = RunFolder(Path(out) if out else Path("runs", name.removesuffix(".csv")))
    preset = _default_preset(config, folder)
    is_of_version_1 = folder.has_record() and "preset" not in folder.read_record()
    config = load_config(source or preset, overrides, preset, 1 if is_of_version_1 else CONFIG_VERSION)
    if size := _own_size(config, source, folder):
        config = override(config, {"data.height": size[0], "data.width": size[1], **overrides})
    from reid_nas.jobs.opening import Request
    from reid_nas.jobs.run import run_job

    request = Request(
        config, keys_given(source, overrides, preset) if given is None else given, preset, trains
    )
    return run_job(request, folder) | {"folder": str(folder)}
