"""What goes into a run's `metrics.json`: scores, latency, and the comparison with the user's own model."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reid_nas.data.dataset import Dataset
from reid_nas.data.training_record import people_trained_on
from reid_nas.data.training_set import FEWEST_COMPARED, person_name
from reid_nas.export.timing_graph import graph_of
from reid_nas.jobs.context import Run
from reid_nas.jobs.given_models import cost_of_model, embedder_as_timed, training_hashes_of
from reid_nas.jobs.short_fits import RouteSelection
from reid_nas.jobs.verdict import verdict
from reid_nas.models.network import Network
from reid_nas.results import MAP_TOLERANCE, Length, Metrics, Result, Validation
from reid_nas.retrieval.embedder import Embedder, embedder_for
from reid_nas.retrieval.loader import Model, open_model, open_model_spec
from reid_nas.retrieval.metrics import Ranking
from reid_nas.retrieval.paired import paired_difference, query_gains
from reid_nas.retrieval.scoring import cameras_used, features_of, query_details, scores_of
from reid_nas.system.progress import log
from reid_nas.training.teacher import MOST_COMPARED, agreement, evenly_spaced
from reid_nas.training.trainer import Runtime

_LOWER_SCORE_ADVICE = "Ask for less speed, or add more crops or a public dataset as another --data."


class Outcome(NamedTuple):
    """A job's resulting model, and how it came about."""

    model: Model
    length: Length
    validation: Validation | None
    selection: RouteSelection | None


class Scores(NamedTuple):
    """Each model's scores, by dataset. Only rank 0 has them."""

    result: Result
    before_training: Result
    """Those of the model that was fine-tuned or adapted."""
    original: Result
    difference: Result | None
    """The result's mAP minus the original's, on the first dataset's people that neither has trained on."""
    learnt: Mapping[str, set[str]]
    """The tested people that one of those two has trained on."""


def score_run(model: Model, run: Run, runtime: Runtime) -> Scores:
    """Score the resulting model and those that it came from. All ranks share the embedding."""
    train, original = run.config.train, run.config.original
    if run.config.latency.int8:  # that file is then the result
        embedder = Embedder.load(run.folder.int8_file)
    else:
        embedder = embedder_for(model, runtime.device)
    result, ranking = _score(embedder, run, runtime, is_result=True)
    before_training, of_original, difference = Result(), Result(), None
    learnt: dict[str, set[str]] = {}
    if train.start_from and runtime.dist_env.on_rank0(Path(train.start_from).exists):
        embedder = embedder_as_timed(open_model(train.start_from, train.from_torchreid), run, runtime.device)
        before_training, _ = _score(embedder, run, runtime, is_result=False)
    if original:
        embedder = embedder_as_timed(open_model_spec(original), run, runtime.device)
        of_original, baseline = _score(embedder, run, runtime, is_result=False)
        if ranking and baseline:
            learnt, first = _people_learnt(run, original), run.inputs.scored[0]
            difference = _difference(ranking, baseline, first, learnt[first.name])
    return Scores(result, before_training, of_original, difference, learnt)


def _score(embedder: Embedder, run: Run, runtime: Runtime, is_result: bool) -> tuple[Result, Ranking | None]:
    """Return each dataset's scores, and the first one's ranking.

    For the run's result, the folder also gets the queries that the report shows.
    """
    options, datasets, first = run.config.evaluation, Result(), None
    for dataset in run.inputs.scored:
        log.info(f"Scoring {dataset.name}{'' if is_result else ' with the model as it was'}.")
        features = features_of(embedder, dataset, runtime.dist_env)
        if runtime.dist_env.is_rank0:
            rerank = options.rerank if is_result else None
            scores, ranking = scores_of(features, options.metric, rerank, runtime.device)
            datasets[dataset.name] = (
                scores | cameras_used(embedder, dataset) | {"generated": dataset.generated}
            )
            first = first or ranking
            if is_result and dataset is run.inputs.scored[0]:
                run.folder.queries.write(query_details(dataset, features, ranking, options.metric))
    return datasets, first


def _people_learnt(run: Run, original: str) -> dict[str, set[str]]:
    """Return each dataset's tested people that the result or the original has trained on."""
    record = run.folder.read_trained_on() + training_hashes_of(original)
    return {one.name: people_trained_on(record, [*one.query, *one.gallery]) for one in run.inputs.scored}


def _inflation_warnings(learnt: Mapping[str, set[str]]) -> list[str]:
    return [
        f"{name}: Your model or the result was trained on {len(people):,} of the tested people, "
        "which inflates the scores. The verdict leaves them out."
        for name, people in learnt.items()
        if people
    ]


def _difference(ranking: Ranking, baseline: Ranking, dataset: Dataset, learnt: set[str]) -> Result | None:
    """Compare two rankings of a dataset, without the people that either model has `learnt`."""
    pids = np.array([crop.pid for crop in dataset.query])[ranking.queries]
    unseen = ~np.isin(pids, list(learnt))
    if (count := len(set(pids[unseen]))) < 2:
        return None
    return {
        **paired_difference(query_gains(ranking, baseline)[unseen], pids[unseen]),
        "people": count,
        "dataset": dataset.name,
        "tracks": dataset.tested_on_tracks,
        "cross_validated": False,
    }


def metrics_of(outcome: Outcome, scores: Scores, run: Run, runtime: Runtime) -> Metrics:
    """Time the run's ONNX file, and gather everything that was measured."""
    model, selection, config = outcome.model, outcome.selection, run.config
    original = open_model_spec(config.original) if config.original else None
    file = run.folder.int8_file if config.latency.int8 else run.folder.onnx_file
    graphs = [file.read_bytes(), *([graph_of(original)] if original else [])]
    latency, *of_original = run.timer.latencies_ms(graphs)
    difference = scores.difference or (selection.difference if selection else None)
    shortfalls = [
        *map_regression_warnings(scores, difference, run, model.size),
        *latency_warnings(run, latency, *of_original),
    ]
    warnings = [*_inflation_warnings(scores.learnt), *shortfalls]
    for warning in warnings:
        log.warning(warning)
    metrics: Metrics = {
        **cost_of_model(model),
        "latency_ms": latency,
        "timing": run.timer.description,
        "datasets": scores.result,
        "train": outcome.length,
        "warnings": [*run.inputs.warnings, *warnings],
        "shortfalls": shortfalls,
    }
    if outcome.validation:
        metrics["validation"] = outcome.validation
    if scores.before_training:
        metrics["before"] = scores.before_training
    if selection:
        metrics["starts"] = selection.starts
    if original:
        metrics["original"] = _first(scores.original) | {
            "latency_ms": of_original[0],
            "datasets": scores.original,
        }
        metrics["speedup"] = of_original[0] / latency
        metrics["agreement"] = _agreement(model, original, run, runtime)
        metrics["asked"] = config.search.model_dump(include={"speedup", "max_latency_ms"})
        metrics["difference"] = difference
        metrics["verdict"] = verdict(metrics, selection, run.inputs.sources)
    if run.job == "adapt" and isinstance(network := model.module, Network):
        metrics["site"] = vars(network.site) | {"cameras": list(network.site.cameras)}
    return _first(scores.result) | metrics  # type: ignore[return-value]


def _first(by_dataset: Result) -> Result:
    return next(iter(by_dataset.values()), {})


def _agreement(model: Model, original: Model, run: Run, runtime: Runtime) -> float | None:
    """Return how closely a model follows the original's ranking of crops that it did not train on."""
    crops = []
    if run.inputs.scored:
        crops = list(dict.fromkeys([*run.inputs.scored[0].query, *run.inputs.scored[0].gallery]))
    elif run.holds_out_validation:
        held_out = set(run.plan.identities.validation)
        for number, source in enumerate(run.inputs.sources):
            crops += [crop for crop in source.train if person_name(number, crop.pid) in held_out]
    if len(crops) < FEWEST_COMPARED:
        return None
    paths = [crops[row].path for row in evenly_spaced(len(crops), MOST_COMPARED)]
    features = (embedder_as_timed(one, run, runtime.device)(paths) for one in (model, original))
    return agreement(*features).scores()["mAP"]


def latency_warnings(run: Run, latency: float, original_latency: float | None = None) -> list[str]:
    """Return a warning for each limit on latency that the exported model misses."""
    search, found = run.config.search, []
    if search.max_latency_ms and latency > search.max_latency_ms:
        found.append(
            f"The limit was missed: the exported model takes {latency:.3f} ms, against "
            f"search.max_latency_ms={search.max_latency_ms}. Take a faster network with `reid-nas derive`."
        )
    if search.speedup and original_latency and original_latency / latency < search.speedup:
        found.append(
            f"The speed-up of {search.speedup:g} was missed: the exported model is "
            f"{original_latency / latency:.2f} times as fast as the original."
        )
    return found


def map_regression_warnings(
    scores: Scores, difference: Result | None, run: Run, size: tuple[int, int]
) -> list[str]:
    """Return a warning for each dataset on which the result scores below the model that it came from."""
    remedy = "To keep more of what the model knew, lower train.lr or add its old data with --data."
    if run.config.data.height or run.config.data.width:
        remedy = (
            f"It now has an input of {size[0]}x{size[1]}. A model loses much at another size than its own, "
            "so leave out data.height and data.width, or train for longer."
        )
    if not scores.before_training:
        remedy = (
            _LOWER_SCORE_ADVICE
            if run.config.search.speedup or run.config.search.limits
            else "Give it more labelled people."
        )
    losses = {
        name: f"mAP fell from {100 * before['mAP']:.1f} to {100 * after:.1f}"
        for name, before in (scores.before_training or scores.original).items()
        if (after := scores.result[name]["mAP"]) < before["mAP"] - MAP_TOLERANCE
    }
    # The difference leaves out the people that the original had learnt, so it decides against that model.
    if difference and not scores.before_training:
        losses.pop(name := difference["dataset"], None)
        if (gain := difference["mAP"]) < -MAP_TOLERANCE:
            losses[name] = f"mAP fell by {-100 * gain:.1f} on held-out people"
    return [f"{name}: {loss}. {remedy}" for name, loss in losses.items()]
