"""The search stage: train a supernet, then derive its most probable path within the limits."""

from collections.abc import Callable, Mapping, Sequence

from reid_nas.arch import SKIP, Architecture, Picks, is_moot
from reid_nas.config import limits_in
from reid_nas.data.dataset import Dataset
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.latency import contradicts, discard_table, fresh_latency_ms, latency_ms
from reid_nas.models.cost import count_macs, count_params, training_seconds
from reid_nas.models.derive import derive
from reid_nas.models.file import save_model
from reid_nas.models.network import Network
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.architect import Architect, TimeCost
from reid_nas.nas.limits import CostTable, Limit, Scores, best_within, require_attainable
from reid_nas.preprocessing import Size
from reid_nas.results import SearchResult
from reid_nas.run_folder import RunFolder
from reid_nas.spec.plan import Plan, SearchPlan
from reid_nas.system.progress import log
from reid_nas.training.runtime import Runtime
from reid_nas.training.trial import Trial, cost_of, run_trial
from reid_nas.training.validation import path_of, refresh_statistics, validation_scores

NEAR_TIE = 0.1
MEASURES: dict[str, Callable[[CostTarget], float]] = {
    "params": count_params,
    "macs": count_macs,
    "latency_ms": latency_ms,
}


def limits_of(space: Architecture, wanted: Mapping[str, float], size: Size) -> list[Limit]:
    """Refuses limits that no network meets."""
    limits = [
        Limit(f"search.max_{key}", value, CostTable(space, size, MEASURES[key]))
        for key, value in wanted.items()
    ]
    require_attainable(limits)
    return limits


def time_cost_of(plan: SearchPlan, size: Size) -> TimeCost | None:
    if not (weight := plan.recipe.time_weight):
        return None
    # Early in a search the operations are barely trained, so a skip's saving would always win.
    return TimeCost(weight, CostTable(plan.final_space, size, training_seconds, charge_skips=True))


def derive_within(
    scores: Scores, space: Architecture, wanted: Mapping[str, float], size: Size
) -> tuple[dict[str, str], list[Limit]]:
    """The most probable path within the limits. It is timed whole, and a wrong table is made anew."""
    limits = limits_of(space, wanted, size)
    picks = best_within(scores, limits)
    if "latency_ms" in wanted:
        target = CostTarget(space.derive(picks), size)
        measured, table = fresh_latency_ms(target), limits[-1].table
        expected = [table.measured(picks)]
        # What is left of the reference path after skips is a difference of timings, and so has their error.
        if contradicts(table.base, measured - table.added_by(picks)):
            expected.append(table.predicted(picks))
        if wrong := [ms for ms in expected if contradicts(ms, measured)]:
            discard_table(wrong[0], measured)
            limits = limits_of(space, wanted, size)
            picks = best_within(scores, limits)
    return picks, limits


def search_supernet(plan: Plan, sources: Sequence[Dataset], runtime: Runtime, folder: RunFolder) -> None:
    """Leaves `arch.json`, the supernet, and last of all `search.json`."""
    assert plan.search is not None
    space = plan.search.space
    final_space = plan.search.final_space
    recipe = plan.search.recipe
    seed = plan.seed
    data = TrainingSet.join(sources, plan.size)
    others, validation = data.set_aside(plan.identities.validation)
    seen, held_out = others.set_aside(plan.identities.logits)
    if held_out is None and recipe.objective == "heldout":
        log.warning("No identities can be held out, so the logits learn from the training loss.")
    log.info(
        f"Searching {space.size():,} networks, on {len(seen.pids):,} images of {seen.num_identities} people."
    )
    time, wanted = time_cost_of(plan.search, data.size), limits_in(recipe)
    limits = runtime.dist_env.on_rank0(lambda: limits_of(final_space, wanted, data.size))
    outcome = run_trial(
        Trial(space, recipe, seed),
        seen,
        validation,
        runtime,
        folder,
        lambda supernet: Architect(supernet, recipe, runtime, seed, held_out, time, limits),
    )

    def conclude() -> None:
        supernet, choices = outcome.network, outcome.network.choices
        assert choices is not None
        probabilities = choices.by_name(choices.probabilities(outcome.lmda).tolist())
        picks, bounds = derive_within(
            choices.by_name(choices.logits.tolist()), final_space, wanted, data.size
        )
        arch, ties = final_space.derive(picks), near_ties(probabilities, picks)
        result: SearchResult = {
            **outcome.length,
            **cost_of(arch, data.size),
            "picks": picks,
            "probabilities": probabilities,
            "near_ties": ties,
            "warnings": _warnings(space, picks, ties),
            "limits": {
                limit.key: {
                    "limit": limit.value,
                    "predicted": limit.table.predicted(picks),
                    "measured": limit.table.measured(picks),
                }
                for limit in bounds
            },
        }
        if unseen := validation or held_out:
            result["held_out"] = {
                "identities": unseen.num_identities,
                "supernet_mAP": validation_scores(_mixed(supernet, outcome.lmda, seen, seed), unseen)["mAP"],
                "derived_mAP": validation_scores(path_of(supernet, picks, seen, seed), unseen)["mAP"],
            }
        for warning in result["warnings"]:
            log.warning(warning)
        save_model(supernet, data.size, folder.supernet_file)
        arch.save(folder.arch_file)
        folder.search.write(result)

    runtime.dist_env.on_rank0(conclude)


def _mixed(supernet: Network, lmda: float, data: TrainingSet, seed: int) -> Network:
    """A copy in which every candidate runs, weighted as at the search's end."""
    mixed = derive(supernet, supernet.arch)
    assert mixed.choices is not None
    mixed.choices.logits.data /= lmda
    refresh_statistics(mixed, data, seed)
    return mixed


def near_ties(probabilities: Mapping[str, Mapping[str, float]], picks: Picks) -> list[str]:
    """The choices that matter to the derived network and that another seed might well decide otherwise."""
    ties = []
    for choice, of in probabilities.items():
        first, second, *_ = sorted(of.values(), reverse=True)
        if first - second < NEAR_TIE and not is_moot(choice, picks):
            ties.append(choice)
    return ties


def _warnings(space: Architecture, picks: Picks, ties: Sequence[str]) -> list[str]:
    warnings = []
    operations = [cell.operation[0] for _, cell in space.derive(picks).cells()]
    skips = sum(pick == SKIP for pick in picks.values())
    if 3 * skips > 2 * len(operations) and not space.stem.backbone:
        warnings.append(
            f"The search collapsed to skips: {skips} of {len(operations)} cells do nothing. "
            "Search for longer, lower search.time_weight, or loosen the limits."
        )
    if ties:
        warnings.append(
            f"{len(ties)} of {len(picks)} choices ended in near-ties ({', '.join(ties)}). "
            "Either they matter little, or the search was too short."
        )
    return warnings
