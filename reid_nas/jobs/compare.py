"""Train the searched network and its rivals from scratch, with one recipe. Each trial is kept as it ends."""

import hashlib
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import torch

from reid_nas.arch import Picks
from reid_nas.config import Config
from reid_nas.config_files import Overrides, flattened, keys_given, load_config, override, save_config
from reid_nas.data.inputs import Inputs, fingerprints, open_inputs
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.latency import latency_ms
from reid_nas.footage.labelling import TrackLabeller
from reid_nas.jobs.opening import working_in
from reid_nas.jobs.pinning import precision_for, stored_config
from reid_nas.jobs.planning import plan_of
from reid_nas.models.file import load_model
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.candidates import Candidate, Field, candidates_of_supernet, candidates_of_trials
from reid_nas.nas.verdict import rank_correlation, verdict
from reid_nas.report.page import write_page
from reid_nas.results import Comparison, Result, TrialResult
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.retrieval.scoring import features_of
from reid_nas.run_folder import RunFolder
from reid_nas.runs.claim import NO_EFFECT_ON_WEIGHTS, differences, require_same
from reid_nas.spec.effects import Idle, idle_in_training, name_idle_keys
from reid_nas.spec.plan import Plan, training_recipe
from reid_nas.system.errors import InputError
from reid_nas.system.progress import log
from reid_nas.training.runtime import Runtime
from reid_nas.training.trial import Trial, cost_of, run_trial
from reid_nas.training.validation import path_of, validation_scores

_FIXED_BY_THE_RUN = Idle(
    (
        *("model.", "search.", "train.arch", "train.widen", "train.towers", "train.inherit"),
        *("train.start_from", "train.from_torchreid", "train.backbone", "train.adapt"),
    ),
    "that was settled by the search. Override the recipe instead, as in train.minutes=2.",
    refused=True,
)
_IDLE = (
    Idle(("data.holdout", "data.validation"), "the search has drawn its identities."),
    Idle(("train.keep_weights",), "every network starts afresh."),
    Idle(("data.test_share", "data.split_seed"), "the run has drawn its splits."),
    Idle(("evaluation.rerank", "data.targets"), "`compare` gives the plain scores of the first dataset."),
)
_NOT_THE_RECIPE = (*NO_EFFECT_ON_WEIGHTS, "search.")


def compare(
    folder: RunFolder, random: int, seeds: int, without: Collection[str], overrides: Overrides
) -> Result:
    record, searched, original = folder.read_record(), folder.search.read(), stored_config(folder)
    if not (searched and original):
        raise InputError(f"{folder} has no finished search to compare. Give the --out of `run` or `search`.")
    original = original.changed(train={"arch": None})  # `train --inherit` may have gone on in this folder
    config, given = override(original, overrides), keys_given(None, overrides, "cpu")
    if config.train.validate_every == "auto":
        config = config.changed(train={"validate_every": original.train.validate_every})
    with working_in(folder, config) as runtime:
        once, device = runtime.dist_env.on_rank0, runtime.device
        name_idle_keys(
            given, [_FIXED_BY_THE_RUN, *_IDLE, *idle_in_training(config, folder.read_arch(), device.type)]
        )
        if original.search.strategy == "trials" or folder.read_arch().input:
            name_idle_keys(
                given, [Idle(("data.height", "data.width"), "each network has its own input size.")]
            )
        inputs = once(lambda: open_inputs(config.data, config.evaluation.min_gap_seconds))
        require_same(folder, differences(record["fingerprints"], once(lambda: fingerprints(inputs))))
        plan = once(lambda: folder.read_plan() or plan_of(original, device, inputs.sources))
        if not plan.identities.validation:
            log.warning("The run has no validation identities, so the test split judges. Do not tune by it.")
        candidates, left_out = once(lambda: _candidates(plan, searched["picks"], folder, random))
        for name in sorted({*without} - {one.name for one in candidates} - left_out.keys()):
            log.warning(f"--without {name} has no effect: this search has no such rival.")
        left_out |= {one.name: "it was named in --without" for one in candidates if one.name in without}
        candidates = [one for one in candidates if one.name not in without]
        # Trials were won under the search's own seed, and a repeat of that luck would flatter the winner.
        first_seed = config.seed + (plan.trials is not None and "seed" not in given)
        estimates = once(lambda: _estimates(candidates, plan, inputs, folder, device))
        begun = once(lambda: _begun_trials(folder))
        groups: dict[str, list[Result]] = {"searched": [], "random": [], "plain": [], "baselines": []}
        for candidate in (_as_stored(one, candidates[0], config, begun) for one in candidates):
            # No rival is made to train in a format that is slow for it, or emulated here.
            auto = config.precision == "auto" or (config.precision == "bf16" and "precision" not in given)
            precision = precision_for(device, candidate.arch) if auto else config.precision
            trials = []
            for seed in range(first_seed, first_seed + seeds):
                own = config.changed(seed=seed, train={"arch": candidate.arch})
                place = begun.get(_key(own), folder.trial_folder(_key(own)))
                trials.append(_trial(candidate, own, precision, plan, inputs, runtime, place))
            groups[candidate.group].append(
                once(partial(_entry, candidate, trials, config, estimates.get(candidate.name)))
            )
        result: Comparison = {
            "searched": groups["searched"],
            "random": groups["random"],
            "plain": groups["plain"],
            "baselines": groups["baselines"],
            "left_out": left_out,
            "dataset": inputs.scored[0].name,
            "budget": config.train.model_dump(include={"epochs", "steps", "minutes"}, exclude_none=True),
            "rank_correlation": rank_correlation([entry for entries in groups.values() for entry in entries]),
            "verdict": verdict(
                groups["searched"][0], groups["random"], groups["plain"] + groups["baselines"]
            ),
        }
        result = once(lambda: folder.comparison.write(result))
        once(lambda: write_page(folder, config.report.images))
    return dict(result)


def _candidates(plan: Plan, picks: Picks, folder: RunFolder, random: int) -> Field:
    if plan.trials:
        searched = folder.read_arch()
        searched = searched.model_copy(update={"input": searched.input or plan.size})
        return candidates_of_trials(plan.trials, searched, plan.seed, random)
    assert plan.search is not None
    return candidates_of_supernet(plan.search, plan.size, plan.seed, picks, random)


def _entry(
    candidate: Candidate, trials: Sequence[TrialResult], config: Config, estimate: float | None
) -> Result:
    size = candidate.arch.input or config.data.size
    return {
        "name": candidate.name,
        **cost_of(candidate.arch, size),
        "latency_ms": latency_ms(CostTarget(candidate.arch, size)),
        "mAP": [trial["mAP"] for trial in trials],
        "rank1": [trial["rank1"] for trial in trials],
        "val_mAP": [trial["validation"]["mAP"] for trial in trials if "validation" in trial],
        "epochs": [trial["epochs"] for trial in trials],
        "estimate": estimate,
        "picks": candidate.picks,
    }


def _estimates(
    candidates: Sequence[Candidate], plan: Plan, inputs: Inputs, folder: RunFolder, device: torch.device
) -> dict[str, float]:
    """Each path's mAP with the supernet's weights, on training identities that those have not seen."""
    if plan.trials:
        return {}
    others, validation = TrainingSet.join(inputs.sources, plan.size).set_aside(plan.identities.validation)
    seen, held_out = others.set_aside(plan.identities.logits)
    if (unseen := validation or held_out) is None:
        return {}
    supernet = load_model(folder.supernet_file)[0].to(device)
    return {
        one.name: validation_scores(path_of(supernet, one.picks, seen, plan.seed), unseen)["mAP"]
        for one in candidates
        if one.picks
    }


def _key(config: Config) -> str:
    """Of the network and the recipe, so another budget adds trials and never mixes with these."""
    recipe = {key: value for key, value in flattened(config).items() if not key.startswith(_NOT_THE_RECIPE)}
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]


def _begun_trials(folder: RunFolder) -> dict[str, RunFolder]:
    """Found by their configs and not by their folders' names, which a new config key would change."""
    return {
        _key(load_config(one.config_file)): one for one in folder.trial_folders() if one.config_file.exists()
    }


def _as_stored(
    rival: Candidate, searched: Candidate, config: Config, begun: dict[str, RunFolder]
) -> Candidate:
    """Version 1 gave the hand-designed rivals one tower's features. Its trials are not dropped unasked."""
    earlier = rival.arch.model_copy(update={"head": searched.arch.head})
    if earlier == rival.arch or (stored := begun.get(_key(config.changed(train={"arch": earlier})))) is None:
        return rival
    log.warning(f"{rival.name} has fewer features than the searched network. Delete {stored} to mend that.")
    return replace(rival, arch=earlier)


def _trial(
    candidate: Candidate,
    config: Config,
    precision: str,
    plan: Plan,
    inputs: Inputs,
    runtime: Runtime,
    folder: RunFolder,
) -> TrialResult:
    once = runtime.dist_env.on_rank0
    if done := once(folder.trial.read):
        return done
    log.info(f"Training {candidate.name} with seed {config.seed}.")
    folder.path.mkdir(parents=True, exist_ok=True)
    once(lambda: save_config(config, folder.config_file))
    data, validation = TrainingSet.join(inputs.sources, candidate.arch.input or config.data.size).set_aside(
        plan.identities.validation
    )
    trial = Trial(candidate.arch, training_recipe(config.changed(precision=precision)), config.seed)
    outcome = run_trial(trial, data, validation, runtime, folder, labeller=TrackLabeller())
    features = features_of(
        embedder_of(outcome.network, data.size, runtime.device),
        inputs.scored[0],
        runtime.dist_env,
        config.evaluation.min_gap_seconds,
    )

    def conclude() -> TrialResult:
        scores = features.ranking(config.evaluation.metric, runtime.device).scores()
        result: TrialResult = {"name": candidate.name, "seed": config.seed, **outcome.length}
        result["mAP"], result["rank1"] = scores["mAP"], scores["rank1"]
        if outcome.validation:
            result["validation"] = outcome.validation
        candidate.arch.save(folder.arch_file)
        result = folder.trial.write(result)
        shutil.rmtree(folder.checkpoints)
        return result

    return once(conclude)
