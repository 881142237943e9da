"""The search: train a supernet, then time and score its most promising paths, and choose the best."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
from safetensors.torch import save
from torch import Tensor

from reid_nas.arch import SKIP, Architecture, ArchSample, size_name
from reid_nas.config import Config
from reid_nas.data.augmentation import through_unseen_cameras
from reid_nas.data.dataset import Dataset
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.int8_embedder import int8_embedder
from reid_nas.export.latency import Timer
from reid_nas.models.batch_norm import read_statistics
from reid_nas.models.choices import Choices
from reid_nas.models.file import load_model, save_model
from reid_nas.models.initialise import new_network
from reid_nas.models.network import Network, inherit
from reid_nas.nas.candidates import Candidates, candidates_at_the_limits, distinct, pareto_candidates
from reid_nas.nas.limits import PathTimer, reported_limits, sampler_of
from reid_nas.nas.sampler import ConstrainedSampler
from reid_nas.results import (
    HAND_CUT,
    Length,
    Plan,
    Result,
    ScoredPath,
    SearchResult,
    Validation,
    best_scored,
)
from reid_nas.retrieval.embedder import Embedder
from reid_nas.retrieval.loader import own_model
from reid_nas.run_folder import RunFolder
from reid_nas.system.files import write_bytes
from reid_nas.system.progress import Progress, log
from reid_nas.training.architect import Architect
from reid_nas.training.checkpoints import Checkpoints
from reid_nas.training.teacher import Teacher
from reid_nas.training.trainer import Runtime, Trainer
from reid_nas.training.validation import derive_and_recalibrate, imprint_classifier, validation_scores

NEAR_TIE = 0.1
_SCORED_IMAGES = 1500


def search(
    config: Config,
    plan: Plan,
    sources: Sequence[Dataset],
    runtime: Runtime,
    timer: Timer,
    folder: RunFolder,
    start: Path | None,
) -> SearchResult:
    """Search the config's space, and return what was found. The folder stores it too, for a continuation.

    Args:
        start: A model whose weights the supernet begins with, in place of the backbone's.
    """
    space, dist_env = config.model.space, runtime.dist_env
    assert isinstance(space, Architecture)
    sampler = sampler_of(config, plan)
    everyone = TrainingSet.join(sources, sampler.largest_input())
    others, validation = everyone.set_aside(plan.identities.validation)
    data, held_out = others.set_aside(plan.identities.logits)
    if config.search.objective == "train":
        held_out = None
    elif held_out is None:
        log.warning("No identities can be held out, so the logits learn from the training loss.")
    if validation and config.search.objective == "unseen":
        # The candidates are scored through the same kind of cameras that trained the logits.
        validation = through_unseen_cameras(validation.first_people(_SCORED_IMAGES), config.seed)
    log.info(f"Searching {space.count_paths():,} networks on {len(data.pids):,} images.")

    needs_weights = not (start or dist_env.on_rank0(Checkpoints(folder, "search").exist))
    supernet = new_network(
        space,
        data.num_identities,
        config.init,
        config.seed,
        sampled=config.search.mode == "sampled",
        weights=config.model.weights if needs_weights else "none",
    )
    if start:
        inherit(supernet, load_model(start)[0], start)
    choices = cast(Choices, supernet.to(runtime.device).choices)
    if start and not data.has_no_labels:
        imprint_classifier(supernet, data)
    weight = config.search.latency_weight
    architect = Architect(
        choices,
        sampler.best_within if choices.sampled else sampler.largest_within,
        [weight * cost for cost in sampler.added_costs()] if weight else None,
        dist_env,
    )
    trainer = Trainer(supernet, data, config, runtime, held_out=held_out, architect=architect)
    scorer = PathScorer(supernet, data, validation, trainer.teacher, config.seed, config.latency.int8)

    def validate() -> Validation:
        return cast(Validation, scorer.score(sampler.largest_within(choices.scores()))[0])

    length = trainer.fit(folder, validate if validation else None)
    return dist_env.on_rank0(
        lambda: _conclude(config, scorer, sampler, timer, trainer.engine.lmda, length, folder)
    )


@dataclass
class PathScorer:
    """Scores paths with the supernet's weights, on people whom it has not trained on."""

    supernet: Network
    data: TrainingSet
    validation: TrainingSet | None
    teacher: Teacher | None
    seed: int
    in_int8: bool
    scores: dict[str, Validation | None] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """By candidate, the BatchNorm statistics that it was scored with."""

    def score(self, path: ArchSample) -> tuple[Validation | None, Tensor]:
        network = derive_and_recalibrate(self.supernet, path, self.data, self.seed)
        if self.validation is None:
            return None, read_statistics(network)
        scored: Network | Embedder = network
        if self.in_int8:
            model = own_model(Path("candidate"), network, network.arch.size)
            scored = int8_embedder(model, [self.data.crops[row].path for row in self.data.rows])
        scores = validation_scores(scored, self.validation, _SCORED_IMAGES, self.teacher)
        return scores, read_statistics(network)

    def score_all(self, candidates: Candidates) -> None:
        """Score those candidates that have no score yet."""
        names = [name for name in candidates if name not in self.scores]
        with Progress("score") as progress:
            for done, name in enumerate(names, 1):
                self.scores[name], self.statistics[name] = self.score(candidates[name])
                progress.update(done / len(names))

    def mean_ap(self, name: str) -> float | None:
        return scores["mAP"] if (scores := self.scores[name]) else None


def _conclude(
    config: Config,
    scorer: PathScorer,
    sampler: ConstrainedSampler,
    timer: Timer,
    lmda: float,
    length: Length,
    folder: RunFolder,
) -> SearchResult:
    """Choose among the candidates, and store them with the supernet. `search.json` is written last."""
    choices, space = cast(Choices, scorer.supernet.choices), sampler.space
    time, rng = PathTimer(config, sampler, timer), np.random.default_rng(config.seed)
    at_the_limits = candidates_at_the_limits(sampler, choices, lmda, length["steps"], time, rng)
    scorer.score_all(candidates := distinct(at_the_limits, space))
    best = candidates[max(candidates, key=lambda name: scorer.mean_ap(name) or 0)]
    candidates = distinct(candidates | pareto_candidates(sampler, best, choices.scores(lmda)), space)
    scorer.score_all(candidates)

    save_model(scorer.supernet, folder.supernet_file)
    write_bytes(folder.statistics_file, save(scorer.statistics))
    paths = [
        _store_candidate(name, path, latency, scorer.scores[name], sampler, folder, config.train.widen == 1)
        for (name, path), latency in zip(candidates.items(), time(list(candidates.values())), strict=True)
    ]
    limits = reported_limits(sampler)
    best_within = best_scored(paths, limits)
    winner = best_within or min(paths, key=lambda path: path["latency_ms"])
    picks, probabilities = candidates[winner["name"]], choices.by_name(choices.probabilities(lmda).tolist())
    by_hand = space.derive(at_the_limits[HAND_CUT]) if HAND_CUT in at_the_limits else None
    result: SearchResult = {
        **length,
        "params": winner["params"],
        "macs": winner["macs"],
        "latency_ms": winner["latency_ms"],
        "timing": timer.description,
        "val_mAP": winner["val_mAP"],
        "winner": winner["name"],
        "hand_cut": next((name for name, path in candidates.items() if space.derive(path) == by_hand), None),
        "picks": dict(picks),
        "probabilities": probabilities,
        "near_ties": [
            choice
            for choice, of in choices.learnt_probabilities(lmda).items()
            if _is_near_tie(of) and not space.is_inactive(choice, picks)
        ],
        "warnings": list(_warnings(space, picks, meets_limits=best_within is not None)),
        "limits": {
            f"search.max_{key}": {"limit": limit, "measured": cast(Result, winner)[key]}
            for key, limit in limits.items()
        },
        "paths": paths,
    }
    if time.speedup_limit:
        result["speedup_limit_ms"] = time.speedup_limit
    for warning in result["warnings"]:
        log.warning(warning)
    space.derive(picks).save(folder.arch_file)
    return folder.search.write(result)


def _store_candidate(
    name: str,
    path: ArchSample,
    latency: float,
    scores: Validation | None,
    sampler: ConstrainedSampler,
    folder: RunFolder,
    has_weights: bool,
) -> ScoredPath:
    """Write a candidate's architecture, and return its entry in `search.json`."""
    arch, file, costs = sampler.space.derive(path), folder.finalists / f"{name}.json", sampler.costs(path)
    arch.save(file, **({"weights": f"../{folder.supernet_file.name}"} if has_weights else {}))
    return {
        "name": name,
        "arch": file.relative_to(folder.path).as_posix(),
        "weights": folder.supernet_file.name,
        "input": size_name(arch.size),
        "latency_ms": latency,
        "params": int(costs["params"]),
        "macs": int(costs["macs"]),
        "val_mAP": scores["mAP"] if scores else None,
        "val_rank1": scores["rank1"] if scores else None,
    }


def _is_near_tie(probabilities: Mapping[str, float]) -> bool:
    first, second, *_ = sorted(probabilities.values(), reverse=True)
    return first - second < NEAR_TIE


def _warnings(space: Architecture, picks: ArchSample, meets_limits: bool) -> Iterator[str]:
    skips, cells = sum(pick == SKIP for pick in picks.values()), len(list(space.cells()))
    if 3 * skips > 2 * cells and not space.stem.has_backbone:
        yield (
            f"The search collapsed to skips: {skips} of {cells} cells do nothing. "
            "Search for longer, or loosen the limits."
        )
    if not meets_limits:
        yield "When they were timed, no candidate was within the limits, so the fastest is taken."
