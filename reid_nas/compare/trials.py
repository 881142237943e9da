"""Train every entrant from scratch with one recipe and budget. Each trial is kept as soon as it ends."""

import hashlib
import shutil
from pathlib import Path

import torch

from reid_nas.arch import ARCH_FILE
from reid_nas.compare.entrants import Entrant, entrants
from reid_nas.compare.verdict import rank_correlation, verdict
from reid_nas.config.loading import CONFIG_FILE, Overrides, flattened, load_config, override, save_config
from reid_nas.config.schema import Config
from reid_nas.data.store import TrainingSet
from reid_nas.errors import InputError
from reid_nas.model.cost import count_macs, count_params
from reid_nas.model.file import load_model
from reid_nas.model.outline import Piece
from reid_nas.pipeline.fitting import fit
from reid_nas.pipeline.folder import NO_EFFECT_ON_WEIGHTS, SUPERNET_FILE, differences, locked, require_same
from reid_nas.pipeline.inputs import Inputs, fingerprints, open_inputs
from reid_nas.pipeline.resolve import precision_for
from reid_nas.pipeline.scoring import features_of, held_out_map
from reid_nas.pipeline.searching import limits_of, path_of
from reid_nas.report.page import write_page
from reid_nas.results import COMPARISON, SEARCH, Result, read_record, read_result, write_result
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.system.hardware import choose_device, using_threads
from reid_nas.system.progress import log
from reid_nas.system.team import joined_team
from reid_nas.training.site import Site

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
    with using_threads(config.threads), joined_team(device) as team, locked(run, team):
        inputs = team.by_leader(lambda: open_inputs(config.data))
        require_same(run, differences(record["fingerprints"], fingerprints(inputs)))
        field = team.by_leader(lambda: entrants(original, searched["picks"], limits_of(original), random))
        data = TrainingSet.join(inputs.sources, config.data.size)
        estimates = team.by_leader(lambda: _estimates(field, run, original, inputs, device))
        begun = team.by_leader(lambda: _begun_trials(run))
        result: Result = {group: [] for group in _GROUPS}
        for entrant in field:
            # No rival is made to train in a format that is slow for it, or emulated here.
            auto = config.precision == "auto" or (config.precision == "bf16" and "precision" not in overrides)
            site = Site(device, precision_for(device, entrant.arch) if auto else config.precision, team)
            trials = []
            for seed in range(config.seed, config.seed + seeds):
                own = config.changed(seed=seed, train={"arch": entrant.arch})
                folder = begun.get(_key(own), run / "trials" / _key(own))
                trials.append(_trial(entrant, own, inputs, data, site, folder))
            piece = Piece(entrant.arch, config.data.size)
            result[entrant.group].append(
                {"name": entrant.name, "params": count_params(piece), "macs": count_macs(piece)}
                | {key: [trial[key] for trial in trials] for key in ("mAP", "rank1", "epochs")}
                | {"estimate": estimates.get(entrant.name), "picks": entrant.picks}
            )
        result |= {
            "dataset": inputs.scored[0].name,
            "budget": config.train.model_dump(include={"epochs", "steps", "minutes"}, exclude_none=True),
            "rank_correlation": rank_correlation([entry for group in _GROUPS for entry in result[group]]),
            "verdict": verdict(
                result["searched"][0], result["random"], result["plain"] + result["baselines"]
            ),
        }
        result = team.by_leader(lambda: write_result(run / COMPARISON, result))
        team.by_leader(lambda: write_page(run))
    return result


def _estimates(
    field: list[Entrant], run: Path, config: Config, inputs: Inputs, device: torch.device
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
    entrant: Entrant, config: Config, inputs: Inputs, data: TrainingSet, site: Site, folder: Path
) -> Result:
    path, team = folder / "trial.json", site.team
    if done := team.by_leader(lambda: read_result(path)):
        return done
    log.info(f"Training {entrant.name} with seed {config.seed}.")
    folder.mkdir(parents=True, exist_ok=True)
    team.by_leader(lambda: save_config(config, folder / CONFIG_FILE))
    network, length = fit(entrant.arch, config, data, site, folder)
    features = features_of(embedder_of(network, config.data.size, site.device), inputs.scored[0], team)

    def conclude() -> Result:
        scores = features.ranking(config.evaluation.metric, site.device).scores()
        entrant.arch.save(folder / ARCH_FILE)
        trial = write_result(path, {"name": entrant.name, "seed": config.seed} | scores | length)
        shutil.rmtree(folder / "checkpoints")
        return trial

    return team.by_leader(conclude)
