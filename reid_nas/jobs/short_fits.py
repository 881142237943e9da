"""Choosing among the routes from a user's models, by short fits that are scored on the site's people.

Starts share no weights, so each is trained a little with a fold of the people left out, and scored on them.
"""

import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reid_nas.config import Config
from reid_nas.data.training_record import people_trained_on
from reid_nas.data.training_set import is_bare
from reid_nas.jobs.context import Run
from reid_nas.jobs.fitting import fit, weights_to_begin_with
from reid_nas.jobs.folds import Fold, open_folds, stored_array, with_pseudo_labels
from reid_nas.jobs.given_models import as_own_model, embedder_as_timed, training_hashes_of
from reid_nas.jobs.routes import route_config
from reid_nas.models.file import save_model
from reid_nas.models.network import Network
from reid_nas.results import Identities, Result, Route
from reid_nas.retrieval.embedder import Embedder, embed_crops
from reid_nas.retrieval.features import Features
from reid_nas.retrieval.loader import open_model_spec, own_model
from reid_nas.retrieval.metrics import Ranking
from reid_nas.retrieval.paired import Difference, paired_difference, query_gains
from reid_nas.run_folder import RunFolder
from reid_nas.system.progress import log
from reid_nas.training.checkpoints import Checkpoints
from reid_nas.training.trainer import Runtime


class RouteSelection(NamedTuple):
    """The route that won, and the evidence."""

    route: Route
    starts: list[Result]
    """A row for each route, for `metrics.json`."""
    difference: Result | None
    """Its short fits' mAP minus the first model's, if people could be held out from both."""


def choose_route(run: Run, runtime: Runtime) -> tuple[RouteSelection, Run]:
    """Compare the run's routes. Return the selection, and the run as the chosen route goes on with it.

    The folder keeps the features of each short fit, so a continued run makes the same choice at once.
    """
    routes, folds, num_given = run.plan.routes, run.plan.folds, len(run.config.starts.models)
    site, trained = run.inputs.sources[0], list(range(num_given, len(routes)))
    # With bare crops and nothing to train, there is nothing to score.
    tests = open_folds(run, runtime) if trained or not is_bare(site) else []
    scorer = _RouteScorer(run, runtime, tests, {number: [] for number in range(len(routes))})
    for number in range(num_given):
        scorer.rank_with_given_model(number)
    best = max(range(num_given), key=scorer.mean_ap)

    kept = [number for number in range(num_given) if routes[number].is_within_limits]
    if trained:
        run = with_pseudo_labels(run, runtime, teacher=best)
    needs_cross_validation = not (run.inputs.scored or is_bare(site))
    if trained and (len(kept + trained) > 1 or needs_cross_validation):
        for fold in range(len(folds)):
            share = run.config.starts.share / len(folds) / len(trained)
            for number in trained:
                scorer.fit_and_rank(number, fold, _run_for_route(run, routes[number], best, runtime), share)
            leader = max(trained, key=scorer.mean_ap)  # clearly worse routes are dropped
            trained = [n for n in trained if n == leader or scorer.gain(n, leader)["mAP_interval"][1] >= 0]

    # Pseudo-labels favour a shrunk copy of their model, so a new network wins unless it was dropped above.
    if is_bare(site):
        trained = [number for number in trained if routes[number].kind == "new"] or trained
    chosen = max(kept + trained, key=scorer.mean_ap)  # a tie keeps the given model
    log.info(f"Chosen: {routes[chosen].name}.")
    selection = RouteSelection(routes[chosen], scorer.rows(chosen), scorer.difference(chosen))
    return selection, run if chosen < num_given else _run_for_route(run, routes[chosen], best, runtime)


def _holding_out(run: Run, fold: int) -> Run:
    """Return the run with this fold as its validation identities."""
    people = run.plan.folds[fold]
    logits = tuple(name for name in run.plan.identities.logits if name not in people)
    identities = Identities(logits=logits, validation=people)
    return replace(run, plan=run.plan.model_copy(update={"identities": identities}))


def _run_for_route(run: Run, route: Route, best: int, runtime: Runtime) -> Run:
    """Return the run with a route's config and limits."""
    plan = (route.plan or run.plan).model_copy(
        update={"identities": run.plan.identities, "folds": run.plan.folds}
    )
    config = route_config(run.config, route, run.plan.routes, best, runtime.device)
    return replace(run, config=config, plan=plan)


def run_for_search(run: Run, route: Route, holds_out_validation: bool) -> Run:
    """Return the chosen route's run as its search needs it.

    The search scores its candidates on the first fold, unless the run holds out validation identities. The
    result inherits the supernet's weights, so the search must then leave out those very people.
    """
    config = run.config
    if route.kind == "shrunk" and (model := open_model_spec(str(config.loss.teacher))).torchreid:
        network, file = as_own_model(model).module, run.folder.short_fits / "start.safetensors"
        assert isinstance(network, Network)
        save_model(network, file)  # a supernet inherits only from our own files
        config = config.changed(train={"inherit": str(file)})
    return replace(run if holds_out_validation else _holding_out(run, fold=0), config=config)


@dataclass
class _RouteScorer:
    """Ranks each fold with each route's model. Routes and folds go by their numbers in the plan."""

    run: Run
    runtime: Runtime
    folds: list[Fold]
    rankings: dict[int, list[Ranking]]

    def rank_with_given_model(self, number: int) -> None:
        embedder = embedder_as_timed(
            open_model_spec(self.run.config.starts.models[number]), self.run, self.runtime.device
        )
        for fold in range(len(self.folds)):
            self._rank_fold(number, fold, embedder)

    def fit_and_rank(self, number: int, fold: int, run: Run, share: float) -> None:
        """Train a route for this share of the training's length, without the fold, and rank the fold."""
        route, file = self.run.plan.routes[number], self._file(number, fold)
        folder, embedder = RunFolder(file.with_suffix("")), None
        if not self.runtime.dist_env.on_rank0(file.exists):
            log.info(f"Trying {route.name}, on fold {fold + 1} of {len(self.folds)}.")
            folder.path.mkdir(parents=True, exist_ok=True)
            short = replace(
                _holding_out(run, fold),
                config=_short_fit_config(run, share).changed(train={"arch": route.arch}),
                folder=folder,
                has_train_checkpoint=self.runtime.dist_env.on_rank0(Checkpoints(folder, "train").exist),
            )
            network = fit(short, self.runtime, weights_to_begin_with(short), validates=True).network
            embedder = embedder_as_timed(
                own_model(file, network, network.arch.size), self.run, self.runtime.device
            )
        self._rank_fold(number, fold, embedder)
        self.runtime.dist_env.on_rank0(lambda: shutil.rmtree(folder.path, ignore_errors=True))

    def _file(self, number: int, fold: int) -> Path:
        return self.run.folder.short_fits / f"route-{number}-fold-{fold}.npy"

    def _rank_fold(self, number: int, fold: int, embedder: Embedder | None) -> None:
        crops, queries, gallery, labels = self.folds[fold]

        def embedded() -> np.ndarray:
            assert embedder is not None
            return embed_crops(embedder, [crop.path for crop in crops], [crop.camid for crop in crops])

        def ranked() -> Ranking:
            features = stored_array(self._file(number, fold), embedded)
            test = Features(features[queries], features[gallery], labels)
            return test.ranking(self.run.config.evaluation.metric)

        self.rankings[number].append(self.runtime.dist_env.on_rank0(ranked))

    def mean_ap(self, number: int) -> float:
        """Return a route's mAP over the folds that it has ranked, or 0 if there are none."""
        precisions = [ranking.average_precision for ranking in self.rankings[number]]
        return float(np.concatenate(precisions).mean()) if precisions else 0.0

    def gain(self, number: int, baseline: int) -> Difference:
        """Return a route's lead over another, on the folds that it has ranked."""
        ranked = list(zip(self.rankings[number], self.rankings[baseline], self.folds, strict=False))
        gains = [query_gains(own, theirs) for own, theirs, _ in ranked]
        # Each fold numbers its people from 0, so they are interleaved to keep them apart.
        pids = [
            len(ranked) * fold.labels.query_pids[own.queries] + n for n, (own, _, fold) in enumerate(ranked)
        ]
        return paired_difference(np.concatenate(gains), np.concatenate(pids))

    def people_scored(self, number: int) -> int:
        return sum(map(len, self.run.plan.folds[: len(self.rankings[number])]))

    def rows(self, chosen: int) -> list[Result]:
        return [
            {
                "name": route.name,
                "kind": route.kind,
                "score": self.mean_ap(number) if self.rankings[number] else None,
                "held_out": self.people_scored(number),
                "latency_ms": route.latency_ms,
                "within_limits": route.is_within_limits,
                "chosen": number == chosen,
            }
            for number, route in enumerate(self.run.plan.routes)
        ]

    def difference(self, chosen: int) -> Result | None:
        """Return the chosen route's lead over the first model, unless a given model had learnt the folds."""
        site, models = self.run.inputs.sources[0], self.run.config.starts.models
        crops = [crop for fold in self.folds for crop in fold.crops]
        if (
            is_bare(site)
            or not self.rankings[chosen]
            or people_trained_on("".join(map(training_hashes_of, models)), crops)
        ):
            return None
        return {
            **self.gain(chosen, 0),
            "people": self.people_scored(chosen),
            "dataset": site.name,
            "tracks": site.tracks,
            "cross_validated": True,
        }


def _short_fit_config(run: Run, share: float) -> Config:
    """Return the run's config with a share of its training's length, and no validation on the way."""
    train, length = run.config.train, dict[str, float | None](epochs=None, validate_every=0.0)
    if train.minutes:
        return run.config.changed(train=length | {"minutes": share * train.minutes})
    images = sum(len(source.train) for source in run.inputs.sources)
    steps = train.steps or (train.epochs or 0) * images / train.batch_size
    return run.config.changed(train=length | {"steps": math.ceil(share * steps)})
