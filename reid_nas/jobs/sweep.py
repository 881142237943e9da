"""Runs a sweep: an ordinary run for each setting and seed, and then the table of their results."""

import hashlib
import itertools
import json
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from reid_nas.config import Config
from reid_nas.config_files import Overrides, Request, as_written, dotted, read_request
from reid_nas.jobs.context import working_in
from reid_nas.jobs.opening import begin_run, default_preset
from reid_nas.jobs.pipeline import run_job
from reid_nas.jobs.resuming import NO_EFFECT_ON_WEIGHTS, resume_run
from reid_nas.jobs.run import with_datasets
from reid_nas.jobs.seeds import describe_run, rows_of
from reid_nas.jobs.settings import Locations
from reid_nas.models.attention import ATTENTIONS
from reid_nas.models.operations import OPERATIONS
from reid_nas.report import tables
from reid_nas.results import Result
from reid_nas.run_folder import RunFolder
from reid_nas.system import plugins
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import csv_bytes, require_replaceable, write_output
from reid_nas.system.progress import log
from reid_nas.training.losses import LOSSES
from reid_nas.training.trainer import Runtime

_TABLES = ("table.csv", "table.md", "table.tex")
_LONGEST_NAME = 60


class Setting(NamedTuple):
    """Names one row of a sweep, and holds the request for its runs."""

    name: str
    request: Request


def sweep(
    data: Locations = (),
    *,
    out: PathLike,
    settings: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 3,
    config: PathLike | None = None,
    targets: Locations = (),
    time_on: str | None = None,
    overwrite: bool = False,
    overrides: Overrides | None = None,
) -> Result:
    """Run every combination of settings with several seeds. The same call continues, and reuses its runs.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        out: The folder for the runs, and for `table.csv`, `table.md` and `table.tex`.
        settings: The values to try, by dotted key, such as `{"search.mc_iter": [1, 2, 4]}`.
        seeds: The runs of each setting. Their seeds count up from the config's `seed`.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are only scored.
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overwrite: Replace tables that this function did not write, or that were edited since.
        overrides: Config values that all the runs share, by dotted key.

    Returns:
        `rows`, one for each setting, and the paths of the `tables`. A row has its `settings`, its `runs`,
        and the mean and deviation of each figure, as in `mAP` and `mAP_sd`. Its `datasets` hold those of the
        source and each target, with the `difference` from the first row.
    """
    combinations, shared = _combinations(settings or {}), with_datasets(data, targets, overrides)
    planned = [Setting(_name_of(values), read_request(config, shared | values)) for values in combinations]
    files = [Path(out, name) for name in _TABLES]
    with working_in(RunFolder(Path(out)), planned[0].request.values) as runtime:
        on_rank0 = runtime.dist_env.on_rank0
        on_rank0(lambda: _check_sweep(planned, combinations[0].keys(), files, overwrite, runtime.device))
        runs = run_settings(planned, seeds, Path(out), runtime, time_on, varied=combinations[0].keys())
        rows = rows_of(list(zip(combinations, runs, strict=True)))
        on_rank0(lambda: _write_tables(rows, files, overwrite))
    return {"rows": rows, "tables": list(map(str, files))}


def _combinations(settings: Mapping[str, Sequence[Any]]) -> list[Result]:
    if "seed" in settings:
        raise InputError("seed takes one value, which is the first seed. Give their number with --seeds.")
    for key, values in settings.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(
                f"The settings of {key} must be a list of the values to try, and not {values!r}."
            )
    return [
        dotted(dict(zip(settings, values, strict=True))) for values in itertools.product(*settings.values())
    ]


def _name_of(values: Result) -> str:
    return ",".join(f"{key}={as_written(value)}" for key, value in values.items()) or "default"


def _check_sweep(
    planned: Sequence[Setting],
    varied: Collection[str],
    files: Sequence[Path],
    overwrite: bool,
    device: torch.device,
) -> None:
    """Refuse settings that repeat each other, and tables that could not be written at the end."""
    names_by_digest: dict[str, str] = {}
    for name, request in planned:
        digest = _digest(_config_of(request, device), varied)
        if digest in names_by_digest:
            raise InputError(f"{names_by_digest[digest]} and {name} are the same setting. Leave one out.")
        names_by_digest[digest] = name
    if len(presets := {_preset_of(request, device) for _, request in planned}) > 1:
        raise InputError(
            f"These settings would get different presets ({', '.join(sorted(presets))}), so their rows would "
            "differ in more than the table shows. Name one with --config."
        )
    for file in files:
        require_replaceable(file, "sweep", overwrite)


def _write_tables(rows: Sequence[Result], files: Sequence[Path], overwrite: bool) -> None:
    texts = (text.encode(errors="backslashreplace") for text in (tables.markdown(rows), tables.latex(rows)))
    for file, content in zip(files, (csv_bytes(tables.records_of(rows)), *texts), strict=True):
        require_replaceable(file, "sweep", overwrite)  # it may have been edited during the runs
        write_output(file, content, "sweep")


def run_settings(
    settings: Sequence[Setting],
    seeds: int,
    out: Path,
    runtime: Runtime,
    time_on: str | None,
    varied: Collection[str] = (),
    keys_to_check: Collection[str] | None = None,
) -> list[list[Result]]:
    """Check every setting, and then finish a run for each setting and seed. Return each setting's runs.

    Args:
        varied: The keys that tell the settings apart, even if they have no effect on the weights.
        keys_to_check: The keys to name if they have no effect. By default, all that depart from the preset.
    """
    if seeds < 1:
        raise InputError("--seeds must be at least 1.")
    device, on_rank0 = runtime.device, runtime.dist_env.on_rank0

    def plan() -> list[list[tuple[Request, RunFolder]]]:
        folders: dict[str, Path] = {}
        planned = []
        for name, request in settings:
            config = _config_of(request, device)
            digest = _digest(config, varied)
            folder = folders.setdefault(digest, _folder_of(out, name, digest))
            runs = [
                (request._replace(values=request.values | {"seed": seed}), RunFolder(folder / f"seed{seed}"))
                for seed in range(config.seed, config.seed + seeds)
            ]
            _check_run(name, *runs[0], device, time_on, keys_to_check)
            planned.append(runs)
        return planned

    planned, numbers = on_rank0(plan), itertools.count(1)
    for seed_number in range(seeds):  # every setting in turn, so that a drifting machine favours none
        for setting, runs in zip(settings, planned, strict=True):
            request, folder = runs[seed_number]
            seed = request.values["seed"]
            log.info(f"Run {next(numbers)} of {seeds * len(settings)}: {setting.name}, with seed {seed}.")
            run_job(request, folder.path, time_on, keys_to_check=())
    return on_rank0(lambda: [[describe_run(folder) for _, folder in runs] for runs in planned])


def _check_run(
    name: str,
    request: Request,
    folder: RunFolder,
    device: torch.device,
    time_on: str | None,
    keys_to_check: Collection[str] | None,
) -> None:
    """Open a run as `run` would, but begin a new one only in a temporary folder."""
    log.info(f"Checking {name}.")
    if stored := folder.read_config():
        resume_run(request, stored, folder, device, time_on, trains=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        begin_run(
            request, RunFolder(Path(scratch)), device, time_on, trains=True, keys_to_check=keys_to_check
        )


def _preset_of(request: Request, device: torch.device) -> str:
    return request.preset or default_preset(request.values, device)


def _config_of(request: Request, device: torch.device) -> Config:
    return request.config(_preset_of(request, device))


def _digest(config: Config, varied: Collection[str]) -> str:
    """Return a checksum of all that decides a run's result but the seed, so unlike runs never share a row.

    Defaults are left out, so a key that a later release adds changes no name. The data may move, and each
    run checks that it is still the same.
    """
    values = dotted(config.model_dump(mode="json", exclude_defaults=True, exclude={"seed"}))
    deciding = {k: v for k, v in values.items() if k in varied or not k.startswith(NO_EFFECT_ON_WEIGHTS)}
    text = json.dumps([deciding, bool(config.data.sources), *_extensions()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _extensions() -> list[str]:
    """Return the names of the plugins and of the user's own parts, which join each run's space or loss."""
    parts = [name for registry in (OPERATIONS, ATTENTIONS, LOSSES) for name in registry.users_own]
    return sorted(parts) + sorted(Path(plugin).name for plugin in plugins.imported)


def _folder_of(out: Path, name: str, digest: str) -> Path:
    """Return the folder of a setting's runs. It keeps its first name when a later sweep varies other keys."""
    readable = re.sub(r"[^A-Za-z0-9_.=,]+", "-", name)[:_LONGEST_NAME].strip("-")
    return min(out.glob(f"*-{digest}/"), default=out / f"{readable}-{digest}")
