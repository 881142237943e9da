"""The start of a job that trains: check everything, then begin a run or take up the one that is there."""

import hashlib
import os
import platform
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from reid_nas import __version__, migrate
from reid_nas.arch import load_architecture
from reid_nas.config import Config, Recipe, TrainConfig
from reid_nas.config_files import Request, flattened, override, save_config
from reid_nas.data.checks import describe
from reid_nas.data.inputs import Inputs, fingerprints, open_inputs
from reid_nas.data.manifest import write_manifest
from reid_nas.data.training_set import draw_identities
from reid_nas.jobs.resolve import network_of, resolve_config, with_validation
from reid_nas.jobs.settings import Unused, unused_in_data, unused_in_run, warn_unused_keys
from reid_nas.models.file import load_model, locate_model
from reid_nas.models.initialise import new_network
from reid_nas.models.network import Network, inherit
from reid_nas.nas.limits import plan_limits
from reid_nas.results import Identities, Plan, Record
from reid_nas.retrieval.loader import open_model
from reid_nas.retrieval.rerank import require_feasible
from reid_nas.run_folder import RunFolder
from reid_nas.system import plugins
from reid_nas.system.distributed import joined_processes
from reid_nas.system.errors import InputError
from reid_nas.system.files import write_json
from reid_nas.system.hardware import (
    choose_device,
    describe_hardware,
    on_out_of_memory,
    require_trainable,
    using_threads,
)
from reid_nas.training.teacher import open_teacher, split_teacher
from reid_nas.training.trainer import Runtime

NO_EFFECT_ON_WEIGHTS = (
    *("threads", "device", "compile", "cuda_graph", "checkpoint.", "report."),
    *("data.sources", "data.targets", "search.recompute", "train.recompute"),
)
_MAY_CHANGE = (*NO_EFFECT_ON_WEIGHTS, "search.accumulate", "train.accumulate")  # to outlive a lack of memory
_AFTER_A_SEARCH = tuple(f"train.{key}" for key in TrainConfig.model_fields if key != "widen")
_NOTHING_TO_SEARCH = "This config names an architecture to train, so there is nothing to search. Use train."


@dataclass(frozen=True)
class Run:
    config: Config
    plan: Plan
    inputs: Inputs
    folder: RunFolder


@contextmanager
def working_in(folder: RunFolder, config: Config) -> Iterator[Runtime]:
    device = choose_device(config.device)
    require_trainable(device)
    with using_threads(config.threads), joined_processes(device) as dist_env, ExitStack() as stack:
        elsewhere = "" if device.type == "cpu" else ", or use device=cpu"
        stack.enter_context(on_out_of_memory(f"Free some{elsewhere}. The run continues where it stopped."))
        dist_env.on_rank0(lambda: stack.enter_context(folder.locked()))
        yield Runtime(device, dist_env)


def default_preset(config: Config, device: torch.device) -> str:
    if config.train.start_from:
        return "adapt" if config.train.adapt else "finetune"
    if config.train.arch in ("backbone", "backbone_plain"):
        return "backbone"
    if not config.data.sources:
        return "demo"
    arch = config.train.arch or config.model.space
    if isinstance(arch, str):
        arch = load_architecture(arch, "architectures" if config.train.arch else "spaces")
    return "gpu" if device.type == "cuda" else "cpu" if arch.stem.backbone else "scratch"


def open_run(
    request: Request, folder: RunFolder, device: torch.device, trains: bool, given: Collection[str] | None
) -> Run:
    """`given` are the keys to name if they have no effect; by default, all that depart from the preset."""
    if stored := folder.read_config(warns=True):
        return _continue(request, resolve_config(stored, device), folder, device, trains)
    base = request.preset or default_preset(request.config(), device)
    asked = request.config(base)
    if not trains and (asked.train.arch or asked.train.start_from):
        raise InputError(_NOTHING_TO_SEARCH)
    if given is None:
        usual, own = flattened(Request(base, {}).config()), flattened(asked)
        given = [key for key in request.values if own.get(key) not in (usual.get(key), None)]
    config = resolve_config(asked, device)
    warn_unused_keys(given, unused_in_run(config, network_of(config), device.type, trains))
    plan = Plan(identities=Identities()) if config.train.arch else plan_limits(config)
    inputs = _open_inputs(config, None)
    config = with_validation(config, inputs.sources)
    plan = _with_identities(plan, config, inputs, holds_out=config.search.objective == "heldout")
    warn_unused_keys(given, unused_in_data(inputs.all, plan.identities != Identities()))
    if asked.data.validation not in ("auto", 0) and any(source.validation for source in inputs.sources):
        warn_unused_keys(given, [Unused(["data.validation"], "the dataset's own validation split is used.")])
    _require_vacant(folder)
    _check_ahead(config, inputs)
    _begin(run := Run(config, plan, inputs, folder), base, device)
    return run


def _open_inputs(config: Config, begun: Mapping[str, str] | None) -> Inputs:
    gap, is_site = config.evaluation.min_gap_seconds, config.train.adapt
    is_taught = config.loss.teacher and config.loss.distill
    return open_inputs(config.data, gap, is_site, needs_labels=not is_taught, begun=begun)


def _with_identities(plan: Plan, config: Config, inputs: Inputs, holds_out: bool) -> Plan:
    data = config.data
    assert data.validation != "auto"
    holdout = data.holdout if holds_out and not config.train.arch else 0
    people = draw_identities(
        inputs.sources, data.validation, holdout, data.split_seed, bool(config.loss.teacher)
    )
    if config.train.validate_every and not people.validation:
        raise InputError(
            "Validation needs two people with two images each, and two to train on. Set data.validation=0."
        )
    return plan.model_copy(update={"identities": people})


def _check_ahead(config: Config, inputs: Inputs) -> None:
    """Opens now whatever a later stage will need."""
    if config.loss.teacher:
        open_teacher(config.loss.teacher)
    for dataset in inputs.scored if config.evaluation.rerank else ():
        require_feasible(str(config.evaluation.rerank), len(dataset.query) + len(dataset.gallery))
    starting_network(config, 2, given_start(config))


def given_start(config: Config) -> Path | None:
    """Gives the model or the supernet that the user named for the first weights."""
    if config.train.start_from:
        return Path(config.train.start_from)
    if config.train.inherit is None:
        return None
    start = Path(config.train.inherit)
    start = RunFolder(start).searched_weights() if start.is_dir() else start
    if not start.is_file():
        raise InputError(
            f"There are no weights at {start}. Give a run whose search is done. A derived architecture needs "
            "its weights beside it, unless you remove its `weights` entry."
        )
    return start


def starting_network(config: Config, identities: int, start: Path | None) -> Network:
    """Its classifier is new, so the start may have learnt other people."""
    arch, weights = network_of(config), "none" if start else config.model.weights
    network = new_network(arch, identities, config.init, config.seed, weights=weights)
    if (
        start
        and arch.stem.kind == "torchreid"
        and (source := open_model(start, config.train.from_torchreid)).torchreid
    ):
        assert source.module is not None
        network.trunk.stem.get_submodule("model").load_state_dict(
            {
                key: value
                for key, value in source.module.state_dict().items()
                if not key.startswith("classifier")
            }
        )
    elif start:
        inherit(network, load_model(start)[0], start)
    return network


def _checksums(config: Config) -> dict[str, str]:
    """A model that is gone is missed only by a stage that needs it."""
    sums = {}
    for key, model in {
        "train.start_from": config.train.start_from,
        "loss.teacher": config.loss.teacher and split_teacher(config.loss.teacher)[0],
    }.items():
        if model and os.path.exists(model):
            with locate_model(Path(model)).open("rb") as file:
                sums[key] = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return sums


def _require_vacant(folder: RunFolder) -> None:
    written_first = [folder.record.path, folder.plan_file, *folder.split_files()]
    found = [path for path in (*folder.own_files(), *written_first) if path.exists()]
    if folder.has_record():  # a run that was killed as it began
        found = [path for path in found if path not in written_first]
    if found:
        raise InputError(
            f"{folder} is not a run folder, and its {found[0].name} would be lost. Choose another --out."
        )


def _begin(run: Run, base: str, device: torch.device) -> None:
    folder, inputs = run.folder, run.inputs
    # From the modules, since ONNX Runtime's builds are installed under several names.
    libraries = {
        name: str(import_module(name).__version__) for name in ("torch", "timm", "onnxruntime", "numpy")
    }
    folder.record.write(
        {
            "command": shlex.join([Path(sys.argv[0]).name.replace("__main__.py", "reid-nas"), *sys.argv[1:]]),
            "versions": {"reid-nas": __version__, "python": platform.python_version()} | libraries,
            "hardware": describe_hardware(device),
            "base": base,
            "plugins": plugins.imported,
            "datasets": [describe(dataset) for dataset in inputs.all],
            "fingerprints": fingerprints(inputs),
            "models": _checksums(run.config),
            "warnings": list(inputs.warnings),
        }
    )
    for number, dataset in enumerate((dataset for dataset in inputs.all if dataset.needs_split), 1):
        write_manifest(dataset, folder.split_file(number))
    write_json(folder.plan_file, run.plan.model_dump(mode="json"))
    save_config(run.config, folder.config_file)


def _continue(request: Request, stored: Config, folder: RunFolder, device: torch.device, trains: bool) -> Run:
    """The stored config goes on, whatever its preset has become. The command's own keys must agree."""
    record, searched = folder.read_record(), folder.search.read()
    config = resolve_config(override(stored, _to_lay_over(stored, request, record)), device)
    if not (trains or searched) and config.train.arch:
        raise InputError(_NOTHING_TO_SEARCH)
    may_train_anew = searched and not folder.has_begun_training()
    is_free = may_train_anew and config.train.arch in (None, folder.read_arch())
    free = _MAY_CHANGE + (_AFTER_A_SEARCH if is_free else ())
    bound = {key: value for key, value in flattened(config).items() if not key.startswith(free)}
    changes = differences(flattened(stored), bound)
    if request.preset and "base" in record:
        changes += differences({"--config": record["base"]}, {"--config": request.preset})
    if "models" in record:
        changes += [
            f"{line} (its model has changed)" for line in differences(record["models"], _checksums(stored))
        ]
    require_same(folder, changes)
    if config.train.keep_start and config.train.start_from and not folder.metrics.exists():
        locate_model(Path(config.train.start_from))  # the training ends by moving back towards it
    inputs = _open_inputs(config, record["fingerprints"])
    require_same_data(folder, fingerprints(inputs))
    config = with_validation(config, inputs.sources)
    if searched:
        config = _with_search_recipe(config, stored.recipe("search"))
    plan = folder.read_plan() or _with_identities(
        Plan(identities=Identities()), config, inputs, holds_out=True
    )
    if config.train.validate_every and not plan.identities.validation:
        raise InputError("This run set nobody aside to validate on. Leave train.validate_every at 0.")
    kept = stored.changed(report={"images": config.report.images}) if folder.metrics.exists() else config
    if kept != stored:
        save_config(kept, folder.config_file)
    return Run(config, plan, inputs, folder)


def _to_lay_over(stored: Config, request: Request, record: Record) -> dict[str, Any]:
    """Gives the command's values, less those that the run has settled for itself."""
    values = migrate.continuing(request.values, record)
    values = {key: value for key, value in values.items() if value != "auto" or key in _MAY_CHANGE}
    if not stored.report.images:  # pictures that were left out stay out, until `report --images`
        values.pop("report.images", None)
    if values.get("train.arch") or stored.train.arch:  # nothing is searched, so any search's record stays
        values = {k: v for k, v in values.items() if not k.startswith(("search.", "model.space"))}
        return {"train.widen": 1} | values
    if values.get("model.width", 1) != 1:  # the stored space has its width already
        return {"model.space": request.config(record.get("base", "cpu")).model.space} | values
    return values


def _with_search_recipe(config: Config, recipe: Recipe) -> Config:
    """A search that has ended keeps its recipe when the training's changes."""
    own = config.recipe("search")
    return override(config, {f"search.{key}": value for key, value in recipe if getattr(own, key) != value})


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Lists the keys of `after` that had another value `before`."""
    changed = {key: (before.get(key), new) for key, new in after.items() if before.get(key) != new}
    return [
        f"{key}: another architecture or width"
        if dict in map(type, pair)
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
