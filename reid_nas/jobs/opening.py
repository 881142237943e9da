"""The start of a job that trains: check everything, then begin a run or take up the one that is there."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch

from reid_nas.config import Config, limits_in
from reid_nas.config_files import flattened, save_config
from reid_nas.data.checks import describe
from reid_nas.data.inputs import Inputs, fingerprints, idle_in_data, open_inputs
from reid_nas.data.manifest import write_manifest
from reid_nas.jobs.pinning import pinned, stored_config, trained_space, with_validation
from reid_nas.jobs.planning import plan_of
from reid_nas.jobs.strategy import by_trials, prefers_trials
from reid_nas.models.shapes import CostTarget
from reid_nas.models.trunk import Trunk
from reid_nas.nas.supernet import MEASURES, limits_of
from reid_nas.nas.survey import read_survey
from reid_nas.retrieval.rerank import require_feasible
from reid_nas.run_folder import RunFolder
from reid_nas.runs import claim
from reid_nas.spec.effects import Idle, idle_in_run, name_idle_keys
from reid_nas.spec.plan import Identities, Plan, continued
from reid_nas.system.distributed import joined_processes
from reid_nas.system.errors import InputError
from reid_nas.system.files import write_json
from reid_nas.system.hardware import choose_device, describe_hardware, require_trainable, using_threads
from reid_nas.system.progress import log
from reid_nas.training.runtime import Runtime
from reid_nas.training.trainer import load_teacher
from reid_nas.training.trial import Trial, first_network


@dataclass(frozen=True)
class Request:
    config: Config
    given: Collection[str]
    """The keys that the user set."""
    preset: str
    """The one that stands in where the user named none."""
    trains: bool = True


@contextmanager
def working_in(folder: RunFolder, config: Config) -> Iterator[Runtime]:
    device = choose_device(config.device)
    require_trainable(device)
    with using_threads(config.threads), joined_processes(device) as dist_env, ExitStack() as stack:
        dist_env.on_rank0(lambda: stack.enter_context(folder.locked()))
        yield Runtime(device, dist_env)


def open_run(request: Request, folder: RunFolder, device: torch.device) -> tuple[Plan, Inputs]:
    stored = stored_config(folder)
    config = pinned(request.config, device, stored, request.given)
    opened = cache(partial(open_inputs, config.data, config.evaluation.min_gap_seconds, config.train.adapt))
    # Programs read the supernet's `picks` from `search`, so only `run` may choose trials unasked.
    is_free = request.trains and not stored
    if is_free and prefers_trials(request.config, request.given, device, lambda: opened().sources):
        config = pinned(by_trials(request.config), device, given=request.given)
    if stored:  # a run's own config.yaml repeats what was settled, and asks for nothing new
        settled, asked = flattened(stored), flattened(request.config)
        request = replace(request, given=[key for key in request.given if asked[key] != settled[key]])
    name_idle_keys(
        request.given, idle_in_run(request.config, trained_space(config), device.type, request.trains)
    )
    inputs = opened()
    if request.config.data.validation not in ("auto", 0) and any(
        source.validation for source in inputs.sources
    ):
        name_idle_keys(
            request.given, [Idle(["data.validation"], "the dataset's own validation split is used.")]
        )
    config = with_validation(config, inputs.sources)
    plan = plan_of(config, device, inputs.sources)
    name_idle_keys(request.given, idle_in_data(inputs.all, plan.identities != Identities()))
    if stored is None:
        claim.require_vacant(folder)
        _check_ahead(config, request.given, plan, inputs, folder, device)
        _begin(folder, request, inputs, device)
    else:
        config = claim.continued_config(folder, stored, config, fingerprints(inputs))
        if before := folder.read_plan():
            plan = continued(before, plan, folder.has_begun_training())
        if not folder.has_begun_training():
            _check_ahead(config, request.given, plan, inputs, folder, device)
    if not folder.metrics.exists():
        write_json(folder.plan_file, plan.model_dump(mode="json"))
    if config != stored:
        save_config(config, folder.config_file)
    return plan, inputs


def _check_ahead(
    config: Config,
    given: Collection[str],
    plan: Plan,
    inputs: Inputs,
    folder: RunFolder,
    device: torch.device,
) -> None:
    """Open now whatever a later stage will need."""
    load_teacher(plan.train.loss, device)
    if plan.evaluation.rerank:
        for dataset in inputs.scored:
            require_feasible(plan.evaluation.rerank, len(dataset.query) + len(dataset.gallery))
    if config.train.inherit and not Path(str(plan.start)).is_file():
        raise InputError(f"--inherit: there is no {plan.start}. Give a run whose search is done.")
    if plan.arch:
        start = Path(plan.start) if plan.start else None
        first_network(Trial(plan.arch, plan.train, plan.seed, start, plan.start_torchreid), 2)
        for key, limit in limits_in(config.search).items():
            cost = MEASURES[key](CostTarget(plan.arch, plan.size))
            if cost > limit or f"search.max_{key}" in given:
                log.warning(
                    f"search.max_{key}={limit} binds only a search; this architecture has {cost:,.10g}."
                )
    elif plan.trials:
        read_survey(plan.trials.survey)
        if (space := plan.trials.space).stem.backbone:
            Trunk(space.supernet(space.first()), plan.trials.recipe.weights)
    elif plan.search and not folder.search.exists():
        if plan.search.space.stem.backbone:
            Trunk(plan.search.space, plan.search.recipe.weights)
        if plan.search.recipe.max_latency_ms:
            log.info("Timing each candidate in ONNX Runtime; the table is kept for later runs.")
        limits_of(plan.search.final_space, limits_in(plan.search.recipe), plan.size)


def _begin(folder: RunFolder, request: Request, inputs: Inputs, device: torch.device) -> None:
    folder.record.write(
        {
            "command": claim.command_line(),
            "versions": claim.versions(),
            "hardware": describe_hardware(device),
            "preset": request.preset,
            "datasets": [describe(dataset) for dataset in inputs.all],
            "fingerprints": fingerprints(inputs),
            "warnings": list(inputs.warnings),
        }
    )
    for number, dataset in enumerate((dataset for dataset in inputs.all if dataset.needs_split), 1):
        write_manifest(dataset, folder.split_file(number))
