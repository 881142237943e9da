"""The start of a new run: build its config, check everything, and write its first files."""

import platform
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from reid_nas import __version__
from reid_nas.arch import load_architecture
from reid_nas.config import Config
from reid_nas.config_files import Request, flattened, override, save_config
from reid_nas.data.checks import describe
from reid_nas.data.dataset import Dataset
from reid_nas.data.inputs import Inputs, fingerprints, open_inputs
from reid_nas.data.manifest import write_manifest
from reid_nas.data.training_record import training_record
from reid_nas.data.training_set import FEWEST_COMPARED, draw_identities, is_bare
from reid_nas.export.latency import Timer
from reid_nas.jobs.context import Run, job_of
from reid_nas.jobs.dependencies import checksums, named_models
from reid_nas.jobs.fitting import initial_weights_path, require_loadable_weights
from reid_nas.jobs.folds import draw_folds
from reid_nas.jobs.given_models import training_hashes_of
from reid_nas.jobs.resolve import judging_sources, network_of, resolve_config, resolve_for_data
from reid_nas.jobs.routes import plan_routes, with_shared_keys
from reid_nas.jobs.settings import check_unused_keys, unused_in_run, unused_in_splits
from reid_nas.nas.limits import plan_limits
from reid_nas.results import Identities, Plan
from reid_nas.retrieval.loader import open_model_spec
from reid_nas.retrieval.rerank import require_feasible
from reid_nas.run_folder import RunFolder
from reid_nas.system import plugins
from reid_nas.system.errors import InputError
from reid_nas.system.files import write_json, write_text
from reid_nas.system.hardware import describe_device, describe_hardware
from reid_nas.system.progress import log

NOTHING_TO_SEARCH = "This config names an architecture to train, so there is nothing to search. Use train."


def default_preset(values: Mapping[str, Any], device: torch.device) -> str:
    """Return the preset that suits the job and the hardware."""
    if values.get("starts.models"):
        return "compress"
    if values.get("train.start_from"):
        return "adapt" if values.get("train.adapt") else "finetune"
    if values.get("train.arch") in ("backbone", "backbone_plain"):
        return "backbone"
    if not values.get("data.sources"):
        return "demo"
    if device.type == "cuda":
        return "gpu"
    network = values.get("train.arch") or values.get("model.space") or "mobile"
    if isinstance(network, str):
        network = load_architecture(network, "architectures" if values.get("train.arch") else "spaces")
    stem = dict(network).get("stem") or {}
    return "cpu" if dict(stem).get("backbone") else "scratch"


def begin_run(
    request: Request,
    folder: RunFolder,
    device: torch.device,
    time_on: str | None,
    trains: bool,
    keys_to_check: Collection[str] | None,
) -> Run:
    """Check all that a run will need, and only then write to its folder.

    Args:
        trains: False if the job ends after the search.
        keys_to_check: The keys to name if they have no effect. By default, all that depart from the preset.
    """
    preset = request.preset or default_preset(request.values, device)
    asked = request.config(preset)
    _require_one_job(asked, trains)
    log.info(f"Running on {describe_device(device)}, with the preset {preset}.")
    if keys_to_check is None:
        keys_to_check = _overridden_keys(request, preset, asked)
    config = resolve_config(asked, device)
    check_unused_keys(keys_to_check, unused_in_run(config, network_of(config), device.type, trains))

    timer = Timer(config.latency, time_on).checked()
    if config.starts.models:
        user_keys = _chosen_keys(request, preset, asked, device) if request.is_complete else request.values
        config, inputs, plan = _plan_routes(with_shared_keys(config, user_keys), timer, device)
    else:
        config, inputs, plan = _plan_one_network(config, timer)
    plan = with_identities(plan, config, inputs, holds_out=config.search.objective != "train")
    plan = plan.model_copy(update={"timed_elsewhere": time_on is not None})

    check_unused_keys(
        keys_to_check, unused_in_splits(asked, inputs, draws_identities=plan.identities != Identities())
    )
    _require_vacant(folder)
    for dataset in inputs.scored if config.evaluation.rerank else ():
        require_feasible(str(config.evaluation.rerank), len(dataset.query) + len(dataset.gallery))
    run = Run(job_of(request), config, plan, inputs, folder, timer)
    _write_first_files(run, preset, device)
    return run


def _require_one_job(asked: Config, trains: bool) -> None:
    """Refuse a config that asks for another job than the command does."""
    has_network = asked.train.arch or asked.train.start_from
    if has_network and not trains:
        raise InputError(NOTHING_TO_SEARCH)
    if asked.starts.models and (has_network or asked.train.inherit or not trains):
        raise InputError(
            "Only `run --from` reads starts.models, and it chooses the network and its first weights itself. "
            "To teach a network of your choice, set loss.teacher=MODEL in its place."
        )


def _plan_one_network(config: Config, timer: Timer) -> tuple[Config, Inputs, Plan]:
    """Open the data of a job that searches one space or trains one network, and settle its limits."""
    # The limits come before the data, so that an impossible one is refused at once.
    plan = Plan() if config.train.arch else plan_limits(config, timer)
    inputs = open_run_inputs(config, begun=None)
    if config.loss.teacher and not config.train.adapt:
        _require_enough_crops(inputs.sources)
    space, config = config.model.space, resolve_for_data(config, inputs)
    if config.model.space != space:  # its sizes now have the shape of the crops
        plan = plan_limits(config, timer)
    if config.loss.teacher:  # what a later stage needs must open now
        open_model_spec(config.loss.teacher)
    require_loadable_weights(config, initial_weights_path(config))
    return config, inputs, plan


def _plan_routes(config: Config, timer: Timer, device: torch.device) -> tuple[Config, Inputs, Plan]:
    """Open the data of `run --from`, and settle the routes and the folds on which they are compared."""
    inputs = open_run_inputs(config, begun=None)
    site = inputs.sources[0]
    _require_enough_crops([site])
    config = resolve_for_data(config, inputs)
    folds = draw_folds(site, config, _inherited_training_hashes(config))
    return config, inputs, Plan(routes=plan_routes(config, site, timer, device), folds=folds)


def _overridden_keys(request: Request, preset: str, asked: Config) -> list[str]:
    """Return the keys to which the user gave another value than the preset does."""
    preset_values, values = flattened(Request(preset, {}).config()), flattened(asked)
    return [key for key in request.values if values.get(key) not in (preset_values.get(key), None)]


def _chosen_keys(stored: Request, preset: str, asked: Config, device: torch.device) -> list[str]:
    """Return the keys that a user changed in a run's `config.yaml`, where `auto` has given way to values."""
    of_preset = flattened(Request(preset, {}).config())
    automatic = {key: value for key, value in of_preset.items() if value == "auto"}
    values, resolved = flattened(asked), flattened(resolve_config(override(asked, automatic), device))
    overridden = _overridden_keys(stored, preset, asked)
    return [key for key in overridden if key not in automatic or values[key] != resolved[key]]


def open_run_inputs(config: Config, begun: Mapping[str, str] | None) -> Inputs:
    """Open a run's datasets. `begun` holds their fingerprints, if the run has already begun."""
    gap, is_site = config.evaluation.min_gap_seconds, config.train.adapt
    is_taught = config.original and config.loss.distill
    fewest = config.starts.people if config.starts.models else None
    return open_inputs(
        config.data, gap, is_site, needs_labels=not is_taught, fewest_tested=fewest, begun=begun
    )


def _require_enough_crops(judged: Sequence[Dataset]) -> None:
    """Refuse bare crops that are too few to hold some out and to learn from twice as many."""
    crops, fewest = sum(len(source.train) for source in judged), 3 * FEWEST_COMPARED
    if all(map(is_bare, judged)) and crops < fewest:
        raise InputError(
            f"{judged[0].root}: {crops} crops with no labels are too few to learn from and to judge by. "
            f"Give at least {fewest}; about 2,000 do well."
        )


def with_identities(plan: Plan, config: Config, inputs: Inputs, holds_out: bool) -> Plan:
    """Add to the plan the people who are set aside, for validation and for the logits."""
    data = config.data
    assert data.validation != "auto"
    holdout = data.holdout if holds_out and not config.train.arch else 0
    sources = judging_sources(config, inputs.sources)
    people = draw_identities(sources, data.validation, holdout, data.split_seed, bool(config.original))
    if plan.folds and is_bare(sources[0]):  # the result's agreement is measured on the same crops
        people = Identities(validation=plan.folds[0])
    if config.train.validate_every and not people.validation:
        raise InputError(
            "Validation needs two people with two images each, and two to train on. "
            "Leave out data.validation and train.validate_every."
        )
    return plan.model_copy(update={"identities": people})


def _require_vacant(folder: RunFolder) -> None:
    """Refuse a folder in which the run would overwrite someone else's file."""
    written_first = [folder.record.path, folder.plan_file, folder.trained_on_file, *folder.split_files()]
    found = [path for path in (*folder.own_files(), *written_first) if path.exists()]
    if folder.has_record():  # a run that was killed as it began
        found = [path for path in found if path not in written_first]
    if found:
        raise InputError(
            f"{folder} is not a run folder, and its {found[0].name} would be lost. Choose another --out."
        )


def _write_first_files(run: Run, preset: str, device: torch.device) -> None:
    """Write the record, the splits, the plan and the config. A run has begun once the config is there."""
    folder, inputs = run.folder, run.inputs
    # From the modules, since ONNX Runtime's builds are installed under several names.
    libraries = {
        name: str(import_module(name).__version__) for name in ("torch", "timm", "onnxruntime", "numpy")
    }
    folder.record.write(
        {
            "job": run.job,
            "command": shlex.join([Path(sys.argv[0]).name.replace("__main__.py", "reid-nas"), *sys.argv[1:]]),
            "versions": {"reid-nas": __version__, "python": platform.python_version()} | libraries,
            "hardware": describe_hardware(device),
            "base": preset,
            "plugins": plugins.imported,
            "datasets": [describe(dataset) for dataset in inputs.all],
            "fingerprints": fingerprints(inputs),
            "models": checksums(run.config),
            "warnings": list(inputs.warnings),
        }
    )
    for number, dataset in enumerate((dataset for dataset in inputs.all if dataset.needs_split), 1):
        write_manifest(dataset, folder.split_file(number))
    write_text(
        folder.trained_on_file, training_record(inputs.sources) + _inherited_training_hashes(run.config)
    )
    write_json(folder.plan_file, run.plan.model_dump(mode="json"))
    save_config(run.config, folder.config_file)


def _inherited_training_hashes(config: Config) -> str:
    """Return the training hashes of the models that the run begins with or learns from."""
    models = [initial_weights_path(config), *named_models(config).values()]
    return "".join(training_hashes_of(str(model)) for model in models if model)
