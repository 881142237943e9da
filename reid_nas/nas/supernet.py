"""The search stage: train a supernet, then derive its most probable path within the limits."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from reid_nas.data.batches import Batches
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.latency import latency_ms
from reid_nas.jobs.planning import scale_up
from reid_nas.models.cost import count_macs, count_params, training_seconds
from reid_nas.models.derive import derive, reestimate_batch_norm
from reid_nas.models.file import save_model
from reid_nas.models.initialise import new_network
from reid_nas.models.network import Network
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.architect import Architect, TimeCost, restyled
from reid_nas.nas.limits import CostTable, Limit, best_within, require_attainable
from reid_nas.retrieval.scoring import held_out_map
from reid_nas.runs.folder import SUPERNET_FILE
from reid_nas.runs.results import SEARCH, Result, write_result
from reid_nas.spec.architecture import ARCH_FILE, SKIP, Architecture, Picks, is_moot
from reid_nas.spec.budget import time_weight_for
from reid_nas.spec.config import Config
from reid_nas.system.progress import log
from reid_nas.training.runtime import Runtime
from reid_nas.training.stage_engine import StageEngine
from reid_nas.training.trainer import Trainer

NEAR_TIE = 0.1
_STATISTICS_BATCH, _STATISTICS_STEPS = 32, 16
MEASURES: dict[str, Callable[[CostTarget], float]] = {
    "max_params": count_params,
    "max_macs": count_macs,
    "max_latency_ms": latency_ms,
}


def final_space(config: Config) -> Architecture:
    """The space at the size at which its result is trained, and so limited."""
    assert isinstance(config.model.space, Architecture)
    return scale_up(config.model.space, config.train)


def limits_of(config: Config) -> list[Limit]:
    """Refuses limits that no network meets."""
    if config.search.max_latency_ms:
        log.info("Timing each candidate in ONNX Runtime; the table is kept for later runs.")
    limits = [
        Limit(f"search.{key}", value, CostTable(final_space(config), config.data.size, measure))
        for key, measure in MEASURES.items()
        if (value := getattr(config.search, key))
    ]
    require_attainable(limits)
    return limits


def time_cost_of(config: Config) -> TimeCost | None:
    if not (weight := time_weight_for(config)):
        return None
    # A young supernet shows only a part of what a cell is worth, so a skip's saving would always win.
    table = CostTable(final_space(config), config.data.size, training_seconds, charge_skips=True)
    return TimeCost(weight, table)


def refresh_statistics(network: Network, data: TrainingSet, seed: int) -> None:
    device, plain = next(network.parameters()).device, restyled(0)
    batches = Batches(data, plain, batch_size=_STATISTICS_BATCH, instances=1, seed=(seed, 3), device=device)
    steps = range(min(len(batches), _STATISTICS_STEPS))
    reestimate_batch_norm(network, (batches.at(step)["img"] for step in steps))


def path_of(supernet: Network, picks: Picks, data: TrainingSet, config: Config) -> Network:
    network = derive(supernet, supernet.arch.derive(picks))
    refresh_statistics(network, data, config.seed)
    return network


def search(
    config: Config, data: TrainingSet, limits: Sequence[Limit], runtime: Runtime, folder: Path
) -> None:
    """Leaves `arch.json`, the supernet, and last of all `search.json`."""
    space, size = config.model.space, config.data.size
    assert isinstance(space, Architecture)
    seen, held_out = data.hold_out(config.data.holdout, config.data.split_seed)
    if held_out is None and config.search.objective == "heldout":
        log.warning("No identities can be held out, so the logits learn from the training loss.")
    sampled = config.search.mode == "sampled"
    supernet = new_network(
        space, seen.num_identities, config.init, config.seed, sampled=sampled, weights=config.model.weights
    ).to(runtime.device)
    architect = Architect(
        supernet, config.search, runtime, config.seed, held_out, time_cost_of(config), limits
    )
    engine = StageEngine(supernet, seen, config, config.search, runtime, architect=architect)
    log.info(
        f"Searching {space.size():,} networks, on {len(seen.pids):,} images of {seen.num_identities} people."
    )
    length = Trainer(engine, folder, config.checkpoint.seconds).run()

    def conclude() -> None:
        choices = supernet.choices
        assert choices is not None
        lmda = engine.lmda
        probabilities = choices.by_name(choices.probabilities(lmda).tolist())
        picks = best_within(choices.by_name(choices.logits.tolist()), limits)
        arch = final_space(config).derive(picks)
        target = CostTarget(arch, size)
        ties = near_ties(probabilities, picks)
        result: Result = length | {
            "picks": picks,
            "probabilities": probabilities,
            "near_ties": ties,
            "warnings": _warnings(space, picks, ties),
            "params": count_params(target),
            "macs": count_macs(target),
            "limits": {
                limit.key: {
                    "limit": limit.value,
                    "predicted": limit.table.predicted(picks),
                    "measured": limit.table.measured(picks),
                }
                for limit in limits
            },
        }
        if held_out is not None:
            result["held_out"] = {
                "identities": held_out.num_identities,
                "supernet_mAP": held_out_map(_mixed(supernet, lmda, seen, config), held_out),
                "derived_mAP": held_out_map(path_of(supernet, picks, seen, config), held_out),
            }
        for warning in result["warnings"]:
            log.warning(warning)
        save_model(supernet, size, folder / SUPERNET_FILE)
        arch.save(folder / ARCH_FILE)
        write_result(folder / SEARCH, result)

    runtime.dist_env.on_rank0(conclude)


def _mixed(supernet: Network, lmda: float, data: TrainingSet, config: Config) -> Network:
    """A copy in which every candidate runs, weighted as at the search's end."""
    mixed = derive(supernet, supernet.arch)
    assert mixed.choices is not None
    mixed.choices.logits.data /= lmda
    refresh_statistics(mixed, data, config.seed)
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
