"""Train every entrant from scratch with one recipe and budget. Each trial is kept as soon as it ends."""

import hashlib
import shutil
from pathlib import Path

import torch

from reid_nas.data.inputs import Inputs, fingerprints, open_inputs
from reid_nas.data.training_set import TrainingSet
from reid_nas.jobs.planning import precision_for
from reid_nas.models.cost import count_macs, count_params
from reid_nas.models.file import load_model
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.candidates import Candidate, list_candidates
from reid_nas.nas.supernet import limits_of, path_of
from reid_nas.nas.verdict import rank_correlation, verdict
from reid_nas.report.page import write_page
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.retrieval.scoring import features_of, held_out_map
from reid_nas.runs.folder import NO_EFFECT_ON_WEIGHTS, SUPERNET_FILE, differences, locked, require_same
from reid_nas.runs.results import COMPARISON, SEARCH, Result, read_record, read_result, write_result
from reid_nas.spec.architecture import ARCH_FILE
from reid_nas.spec.config import Config
from reid_nas.spec.loading import CONFIG_FILE, Overrides, flattened, load_config, override, save_config
from reid_nas.system.distributed import joined_processes
from reid_nas.system.errors import InputError
from reid_nas.system.hardware import choose_device, using_threads
from reid_nas.system.progress import log
from reid_nas.training.runtime import Runtime
from reid_nas.training.trial import fit

_GROUPS = ("searched", "random", "plain", "baselines")
_FIXED_BY_THE_RUN = (
    *("model.", "search."),
    *("train.arch", "train.widen", "train.towers", "train.inherit", "train.start_from"),
)
_NOT_THE_RECIPE = (*NO_EFFECT_ON_WEIGHTS, "search.")


def compare(run: Path, random: int, seeds: int, overrides: Overrides) -> Result:
    record, searched = read_record(run), read_result(run / SEARCH)
    if not searched:
        raise InputError(f"{run} has no finished search to compare. Give the --out of `run` or `search`.")
    if fixed := [key for key in overrides if key.startswith(_FIXED_BY_THE_RUN)]:
        raise InputError(
            f"{fixed[0]} was settled by the search. Override the recipe instead, as in train.minutes=2."
        )
    original = load_config(run / CONFIG_FILE)
    config = override(original, overrides)
    device = choose_device(config.device)
    with using_threads(config.threads), joined_processes(device) as dist_env, locked(run, dist_env):
        inputs = dist_env.on_rank0(lambda: open_inputs(config.data))
        require_same(run, differences(record["fingerprints"], fingerprints(inputs)))
        field = dist_env.on_rank0(
            lambda: list_candidates(original, searched["picks"], limits_of(original), random)
        )
        data = TrainingSet.join(inputs.sources, config.data.size)
        estimates = dist_env.on_rank0(lambda: _estimates(field, run, original, inputs, device))
        begun = dist_env.on_rank0(lambda: _begun_trials(run))
        result: Result = {group: [] for group in _GROUPS}
        for candidate in field:
            # No rival is made to train in a format that is slow for it, or emulated here.
            auto = config.precision == "auto" or (config.precision == "bf16" and "precision" not in overrides)
            runtime = Runtime(
                device, precision_for(device, candidate.arch) if auto else config.precision, dist_env
            )
            trials = []
            for seed in range(config.seed, config.seed + seeds):
                own = config.changed(seed=seed, train={"arch": candidate.arch})
                folder = begun.get(_key(own), run / "trials" / _key(own))
                trials.append(_trial(candidate, own, inputs, data, runtime, folder))
            target = CostTarget(candidate.arch, config.data.size)
            result[candidate.group].append(
                {"name": candidate.name, "params": count_params(target), "macs": count_macs(target)}
                | {key: [trial[key] for trial in trials] for key in ("mAP", "rank1", "epochs")}
                | {"estimate": estimates.get(candidate.name), "picks": candidate.picks}
            )
        result |= {
            "dataset": inputs.scored[0].name,
            "budget": config.train.model_dump(include={"epochs", "steps", "minutes"}, exclude_none=True),
            "rank_correlation": rank_correlation([entry for group in _GROUPS for entry in result[group]]),
            "verdict": verdict(
                result["searched"][0], result["random"], result["plain"] + result["baselines"]
            ),
        }
        result = dist_env.on_rank0(lambda: write_result(run / COMPARISON, result))
        dist_env.on_rank0(lambda: write_page(run))
    return result


def _estimates(
    field: list[Candidate], run: Path, config: Config, inputs: Inputs, device: torch.device
) -> dict[str, float]:
    """Each path's mAP on the held-out training identities, with the supernet's weights."""
    data = TrainingSet.join(inputs.sources, config.data.size)
    seen, held_out = data.hold_out(config.data.holdout, config.data.split_seed)
    if held_out is None:
        return {}
    supernet = load_model(run / SUPERNET_FILE)[0].to(device)
    return {
        e.name: held_out_map(path_of(supernet, e.picks, seen, config), held_out) for e in field if e.picks
    }


def _key(config: Config) -> str:
    """Of the network and the recipe, so another budget adds trials and never mixes with these."""
    recipe = {key: value for key, value in flattened(config).items() if not key.startswith(_NOT_THE_RECIPE)}
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]


def _begun_trials(run: Path) -> dict[str, Path]:
    """Found by their configs and not by their folders' names, which a new config key would change."""
    return {_key(load_config(path)): path.parent for path in sorted(run.glob(f"trials/*/{CONFIG_FILE}"))}


def _trial(
    candidate: Candidate, config: Config, inputs: Inputs, data: TrainingSet, runtime: Runtime, folder: Path
) -> Result:
    path, dist_env = folder / "trial.json", runtime.dist_env
    if done := dist_env.on_rank0(lambda: read_result(path)):
        return done
    log.info(f"Training {candidate.name} with seed {config.seed}.")
    folder.mkdir(parents=True, exist_ok=True)
    dist_env.on_rank0(lambda: save_config(config, folder / CONFIG_FILE))
    network, length = fit(candidate.arch, config, data, runtime, folder)
    features = features_of(embedder_of(network, config.data.size, runtime.device), inputs.scored[0], dist_env)

    def conclude() -> Result:
        scores = features.ranking(config.evaluation.metric, runtime.device).scores()
        candidate.arch.save(folder / ARCH_FILE)
        trial = write_result(path, {"name": candidate.name, "seed": config.seed} | scores | length)
        shutil.rmtree(folder / "checkpoints")
        return trial

    return dist_env.on_rank0(conclude)
