"""Taking up a run that has begun, and refusing a command that asks for anything else."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from reid_nas import migrate
from reid_nas.config import Config, Recipe, TrainConfig
from reid_nas.config_files import Request, flattened, override, save_config
from reid_nas.data.inputs import fingerprints
from reid_nas.export.latency import Timer
from reid_nas.jobs.context import FROM_MODELS, Run, job_of
from reid_nas.jobs.dependencies import checksums, named_models
from reid_nas.jobs.opening import NOTHING_TO_SEARCH, open_run_inputs, with_identities
from reid_nas.jobs.resolve import network_of, resolve_config, resolve_for_data
from reid_nas.models.file import locate_model
from reid_nas.results import Plan, Record
from reid_nas.retrieval.loader import open_model_spec, parse_model_spec
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.hardware import describe_device
from reid_nas.system.progress import log
from reid_nas.training.checkpoints import Checkpoints

NO_EFFECT_ON_WEIGHTS = (
    *("threads", "device", "compile", "cuda_graph", "checkpoint.", "report."),
    *("data.sources", "data.targets", "search.recompute", "train.recompute"),
)
_MAY_CHANGE = (*NO_EFFECT_ON_WEIGHTS, "search.accumulate", "train.accumulate")  # to outlive a lack of memory
_AFTER_A_SEARCH = tuple(f"train.{key}" for key in TrainConfig.model_fields if key != "widen")


def resume_run(
    request: Request,
    stored: Config,
    folder: RunFolder,
    device: torch.device,
    time_on: str | None,
    trains: bool,
) -> Run:
    """Reopen a run with its stored config, and refuse a command whose settings or data differ."""
    record, searched, stored = folder.read_record(), folder.search.read(), _resolved(stored, device)
    if not (trains or searched) and stored.train.arch:
        raise InputError(NOTHING_TO_SEARCH)
    if stored.loss.teacher and "job" not in record:
        request = Request(request.preset, migrate.as_teacher(request.values))
        stored = _with_assumed_input(stored)
    job = _require_same_job(request, stored, record, folder, is_searched=bool(searched))
    config = resolve_config(
        override(stored, resume_overrides(stored, request, record)), device, network_of(stored).size
    )
    inputs = open_run_inputs(config, record["fingerprints"])
    config = resolve_for_data(config, inputs, settled=stored.model.space)
    _require_same_settings(request, stored, config, record, folder)
    require_same_data(folder, fingerprints(inputs))

    plan = folder.read_plan() or with_identities(Plan(), config, inputs, holds_out=True)
    if config.train.validate_every and not plan.identities.validation:
        raise InputError("This run set nobody aside to validate on. Leave train.validate_every at 0.")
    if searched:
        config = _with_search_recipe(config, stored.recipe("search"))
    has_result = folder.model_file.exists() or (stored.starts.models and folder.onnx_file.exists())
    timer, is_finished = Timer(config.latency, time_on), folder.metrics.exists() and has_result
    if not is_finished and (trains or not searched):
        log.info(f"Running on {describe_device(device)}, with the settings in {folder.config_file}.")
        _require_same_timing(plan, time_on, folder)
        if config.train.keep_start and config.train.start_from:
            locate_model(Path(config.train.start_from))  # the weights are averaged with it at the end
        timer.checked()  # so that a device that is out of reach is named before the training
    config_to_save = stored.changed(report={"images": config.report.images}) if is_finished else config
    if config_to_save != stored:
        save_config(config_to_save, folder.config_file)
    has_search_checkpoint = Checkpoints(folder, "search").exist()
    has_train_checkpoint = Checkpoints(folder, "train").exist()
    return Run(
        job, config, plan, inputs, folder, timer, searched, has_search_checkpoint, has_train_checkpoint
    )


def _resolved(stored: Config, device: torch.device) -> Config:
    """Resolve a stored config, without the losses that were registered only after the run began."""
    return resolve_config(stored, device).changed(loss={"extra": stored.loss.extra})


def _with_assumed_input(stored: Config) -> Config:
    """Name the input that an earlier version assumed, where its teacher is another program's ONNX file."""
    teacher = str(stored.loss.teacher)
    if Path(teacher).is_file() and not open_model_spec(teacher).known_input:
        return stored.changed(loss={"teacher": f"{teacher}#normalised"})
    return stored


def _require_same_job(
    request: Request, stored: Config, record: Record, folder: RunFolder, is_searched: bool
) -> str:
    """Return the job to go on with. A finished search may be followed by `train` in its own folder."""
    job, stored_job = job_of(request), record.get("job", job_of(Request(None, flattened(stored))))
    trains_after_search = is_searched and job in ("train", "run") and stored_job not in ("adapt", FROM_MODELS)
    if job != stored_job and not trains_after_search:
        raise InputError(
            f"{folder} holds another job: `{stored_job}`, and not `{job}`. Choose another --out."
        )
    return job


def _require_same_timing(plan: Plan, time_on: str | None, folder: RunFolder) -> None:
    if plan.timed_elsewhere != (time_on is not None):
        remedy = "Give the same --time-on again" if plan.timed_elsewhere else "Leave out --time-on"
        where = "another device" if plan.timed_elsewhere else "the machine that trains"
        raise InputError(
            f"{folder} was timed on {where}. "
            f"{remedy}. To time a finished search on a new device, use `front` or `derive`."
        )


def _require_same_settings(
    request: Request, stored: Config, config: Config, record: Record, folder: RunFolder
) -> None:
    """Refuse to go on if a setting, a model or a plugin has changed. A model may have moved."""
    may_change = _keys_that_may_change(stored, config, folder)
    before, after = _comparable_values(stored), _comparable_values(config)
    stored_checksums, changes = record.get("models", {}), []
    for key, checksum in checksums(config).items():
        if key not in stored_checksums or key.startswith(may_change):
            continue
        # Earlier versions left an ONNX file's external weights out of its checksum.
        if not checksum.startswith(stored_checksums[key]):
            changes.append(f"{key}: its {'code' if key.startswith('--') else 'model'} has changed")
        elif key in after and parse_model_spec(after[key])[1] == parse_model_spec(before[key])[1]:
            del after[key]  # it has only moved
    changes += differences(before, {key: after[key] for key in after if not key.startswith(may_change)})
    if request.preset and "base" in record:
        changes += differences({"--config": record["base"]}, {"--config": request.preset})
    require_same(folder, changes)


def _keys_that_may_change(stored: Config, config: Config, folder: RunFolder) -> tuple[str, ...]:
    """Return the keys that a continued run may change. Between search and training, the recipe may too."""
    is_before_training = folder.search.exists() and not (folder.has_begun_training() or stored.starts.models)
    trains_the_winner = is_before_training and config.train.arch in (None, folder.read_arch())
    return _MAY_CHANGE + (_AFTER_A_SEARCH if trains_the_winner else ())


def _comparable_values(config: Config) -> dict[str, Any]:
    """Return a config's values by dotted key, with a key for each model of `--from`."""
    return flattened(config) | named_models(config) | {"starts.models": f"{len(config.starts.models)} given"}


def resume_overrides(stored: Config, request: Request, record: Record) -> dict[str, Any]:
    """Return the command's values, without those that the run has settled for itself."""
    values = migrate.continuing(request.values, record)
    values = {key: value for key, value in values.items() if value != "auto" or key in _MAY_CHANGE}
    if not stored.report.images:  # pictures that were left out stay out, until `report --images`
        values.pop("report.images", None)
    if "starts.shared_keys" in values:  # the run has added those that the command sets
        asked = override(stored, {"starts.shared_keys": values["starts.shared_keys"]}).starts.shared_keys
        values["starts.shared_keys"] = sorted({*asked, *stored.starts.shared_keys})
    if job_of(request) in ("train", "adapt"):  # nothing is searched, so any search's record stays
        values = {k: v for k, v in values.items() if not k.startswith(("search.", "model.space"))}
        return {"train.widen": 1} | values
    if values.get("model.width", 1) != 1:  # the stored space has its width already
        return {"model.space": request.config(record.get("base", "cpu")).model.space} | values
    return values


def _with_search_recipe(config: Config, recipe: Recipe) -> Config:
    """Pin a finished search's recipe under `search`, so that later changes under `train` do not alter it."""
    own = config.recipe("search")
    return override(config, {f"search.{key}": value for key, value in recipe if getattr(own, key) != value})


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return a line for each key of `after` that had another value `before`."""
    changed = {key: (before.get(key), new) for key, new in after.items() if before.get(key) != new}
    return [
        f"{key}: another architecture or width"
        if dict in map(type, pair) and key != "loss.extra"
        else f"{key}: {pair[0]} -> {pair[1]}"
        for key, pair in changed.items()
    ]


def require_same_data(folder: RunFolder, prints: Mapping[str, str]) -> None:
    stored = folder.read_record()["fingerprints"]
    require_same(folder, differences(stored, {**dict.fromkeys(stored), **prints}))


def require_same(folder: RunFolder, changes: list[str]) -> None:
    if changes:
        listing = "".join(f"\n  {line}" for line in changes)
        raise InputError(
            f"{folder} holds a run with other settings or data:{listing}\n"
            "Undo these changes to continue it, or choose another --out."
        )
