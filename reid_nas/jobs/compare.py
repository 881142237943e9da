"""Compares a searched network with its baselines, by a sweep that trains them all with one recipe."""

from collections.abc import Sequence
from pathlib import Path

import torch

from reid_nas.arch import Architecture
from reid_nas.config import LENGTH_KEYS, Config
from reid_nas.config_files import Overrides, Request, dotted, flattened, override
from reid_nas.data.inputs import Inputs, fingerprints
from reid_nas.data.training_set import TrainingSet
from reid_nas.jobs.context import working_in
from reid_nas.jobs.opening import open_run_inputs, with_identities
from reid_nas.jobs.resolve import precision_for, resolve_config, with_validation_and_distill
from reid_nas.jobs.resuming import require_same_data
from reid_nas.jobs.seeds import rows_of
from reid_nas.jobs.settings import Unused, check_unused_keys, unused_in_training
from reid_nas.jobs.sweep import Setting, run_settings
from reid_nas.models.file import load_model
from reid_nas.nas.baselines import HAND_DESIGNED, Baseline, baselines_of, rank_correlation, verdict
from reid_nas.nas.limits import sampler_of
from reid_nas.report.page import write_page
from reid_nas.results import Comparison, Identities, Plan, Result
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.progress import log
from reid_nas.training.validation import derive_and_recalibrate, validation_scores

_OPTIONAL_BASELINES = ("hand_cut", "pruned", "scaled", "plain", *HAND_DESIGNED)
_SETTLED = (
    "model.",
    "search.",
    "starts.",
    "train.arch",
    "train.widen",
    "train.inherit",
    "train.start_from",
    "train.adapt",
)
_UNUSED = (
    Unused(
        _SETTLED, "that was settled by the search. Override the recipe instead, as in train.minutes=2.", True
    ),
    Unused(("data.holdout", "data.validation"), "the search has drawn its identities."),
    Unused(("data.test_share", "data.split_seed"), "the run has drawn its splits."),
    Unused(("data.height", "data.width"), "each network has its own input size."),
    Unused(("train.from_torchreid", "train.keep_start"), "every network starts afresh."),
)


def compare_run(
    run: PathLike,
    *,
    random: int = 5,
    seeds: int = 3,
    without: Sequence[str] = (),
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Train a search's result beside random and hand-designed networks, and judge it by validation.

    Args:
        run: A run folder whose search has ended. Each training is an ordinary run in its `trials`.
        random: How many random networks.
        seeds: How often each network is trained.
        without: Baselines to leave out, such as `pruned` or `osnet`.
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overrides: Changes to the run's recipe, by dotted key, such as `{"train.steps": 1000}`.

    Returns:
        `compare.json`: each network's scores and costs, and the `verdict`. Its `rows` are as from `sweep`.
    """
    if random < 1 or seeds < 1:
        raise InputError("--random and --seeds must be at least 1.")
    without = [without] if isinstance(without, str) else without
    for name in without:
        if name not in _OPTIONAL_BASELINES:
            raise InputError(f"--without takes one of {', '.join(_OPTIONAL_BASELINES)}, and not '{name}'.")
    folder, given = RunFolder(Path(run)), dotted(overrides or {})
    record, stored, search = folder.read_record(), folder.read_config(), folder.search.read()
    if stored and stored.starts.models:
        raise InputError(
            f"{folder} began from your own models, and its metrics.json compares the routes from them. "
            "To compare a taught search with its baselines, make it with `run loss.teacher=MODEL`."
        )
    if not (stored and search):
        raise InputError(f"{folder} has no finished search to compare. Give the --out of `run` or `search`.")
    check_unused_keys(given, _UNUSED)
    applied = {key: value for key, value in given.items() if all(key not in one.keys for one in _UNUSED)}
    # `train --inherit` may have gone on in this folder.
    config = override(stored.changed(train={"arch": None, "inherit": None}), applied)
    plan, searched = folder.read_plan() or Plan(identities=Identities()), folder.read_arch()

    with working_in(folder, flattened(config)) as runtime:
        on_rank0, device = runtime.dist_env.on_rank0, runtime.device
        check_unused_keys(given, unused_in_training(config, searched, device.type))
        config = resolve_config(config, device)
        inputs = on_rank0(lambda: open_run_inputs(config, record["fingerprints"]))
        require_same_data(folder, on_rank0(lambda: fingerprints(inputs)))
        if not inputs.scored:
            raise InputError(f"{folder} has no labelled test split to compare on.")
        recipe = _shared_recipe(config, plan, inputs)

        networks = baselines_of(searched, search, sampler_of(config, plan), random, config.seed, without)
        left_out = _left_out(networks, without)
        networks = [one for one in networks if one.name not in left_out]
        settings = [
            Setting(one.name, _request_for(one.arch, recipe, device, "precision" in given))
            for one in networks
            if one.arch
        ]
        runs = run_settings(settings, seeds, folder.path / "trials", runtime, time_on, keys_to_check=())
        estimates = on_rank0(lambda: _supernet_scores(networks, folder, plan, inputs, config.seed, device))
        comparison = _comparison(networks, runs, estimates, left_out, recipe)
        result = on_rank0(lambda: folder.comparison.write(comparison))
        on_rank0(lambda: write_page(folder, config.report.images))
    return dict(result)


def _shared_recipe(config: Config, plan: Plan, inputs: Inputs) -> Config:
    """Return the run's config without its search. It keeps the search's validation identities out."""
    config = with_validation_and_distill(config, inputs.sources)
    validates = bool(plan.identities.validation)
    if not validates:
        log.warning("The run has no validation identities, so the test split judges. Do not tune by it.")
    elif (
        with_identities(plan, config, inputs, holds_out=False).identities.validation
        != plan.identities.validation
    ):
        log.warning(
            "An earlier release drew other validation identities. "
            "The search trained on some of today's, so scores may be too high."
        )
    usual = Config()
    return config.model_copy(update={"search": usual.search}).changed(
        data={"height": None, "width": None},
        model={"space": usual.model.space, "without": ()},
        train={
            "start_from": None,
            "widen": 1.0,
            "validate_every": (config.train.validate_every or 1.0) if validates else 0.0,
        },
        report={"images": False},  # `report --no-images` on the run would not reach its trials
    )


def _request_for(arch: Architecture, recipe: Config, device: torch.device, keeps_precision: bool) -> Request:
    """Return the request to train one network. It leaves bf16 if that is slow for this network."""
    if recipe.precision == "bf16" and not keeps_precision:
        recipe = recipe.changed(precision=precision_for(device, arch))
    return Request("cpu", flattened(recipe.changed(train={"arch": arch})))


def _left_out(networks: Sequence[Baseline], without: Sequence[str]) -> dict[str, str]:
    """Return the reason for each baseline that is not trained."""
    for name in sorted({*without} - {one.name for one in networks}):
        log.warning(f"--without {name} has no effect: this search has no such baseline.")
    too_costly = "no network of its kind is cheap enough to compare with the searched one"
    reasons = {one.name: too_costly for one in networks if one.arch is None}
    return reasons | {one.name: "it was named in --without" for one in networks if one.name in without}


def _supernet_scores(
    networks: Sequence[Baseline],
    folder: RunFolder,
    plan: Plan,
    inputs: Inputs,
    seed: int,
    device: torch.device,
) -> dict[str, float]:
    """Return each path's mAP with the supernet's weights, on training identities that those have not seen."""
    people = plan.identities.validation or plan.identities.logits
    if not (folder.supernet_file.exists() and people):
        return {}
    supernet, size = load_model(folder.supernet_file)
    seen, unseen = TrainingSet.join(inputs.sources, size).set_aside(people)
    assert unseen is not None
    return {
        one.name: validation_scores(
            derive_and_recalibrate(supernet.to(device), one.picks, seen, seed), unseen
        )["mAP"]
        for one in networks
        if one.picks
    }


def _comparison(
    networks: Sequence[Baseline],
    runs: Sequence[Sequence[Result]],
    estimates: dict[str, float],
    left_out: dict[str, str],
    recipe: Config,
) -> Comparison:
    rows = rows_of([({"network": one.name}, own) for one, own in zip(networks, runs, strict=True)])
    groups: dict[str, list[Result]] = {"searched": [], "random": [], "plain": [], "baselines": []}
    # The report sets these side by side without their timing.
    is_timed_alike = len({run["timing"] for own in runs for run in own}) == 1
    for network, own, row in zip(networks, runs, rows, strict=True):
        by_seed = {
            key: [run[key] for run in own if run[key] is not None]
            for key in ("mAP", "rank1", "epochs", "val_mAP")
        }
        groups[network.group].append(
            {"name": network.name, "params": row["params"], "macs": row["macs"], **by_seed}
            | {"latency_ms": row["latency_ms"] if is_timed_alike else None}
            | {"estimate": estimates.get(network.name), "picks": network.picks}
        )
    return {
        **groups,  # type: ignore[typeddict-item]
        "rows": rows,
        "left_out": left_out,
        "dataset": runs[0][0]["dataset"],
        "budget": recipe.train.model_dump(include=set(LENGTH_KEYS), exclude_none=True),
        "rank_correlation": rank_correlation([entry for entries in groups.values() for entry in entries]),
        "verdict": verdict(groups["searched"][0], groups["random"], groups["plain"] + groups["baselines"]),
    }
