"""Jobs for a trained model: score it, embed with it, find someone."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reid_nas.config import Config
from reid_nas.data.checks import (
    concerns,
    readable_images,
    require_scorable,
    without_unreadable,
)
from reid_nas.data.dataset import Crop, Dataset, identities, in_order
from reid_nas.data.inputs import idle_in_data, open_dataset
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.results import Result
from reid_nas.retrieval.embedder import Embedder, signature_of
from reid_nas.retrieval.features import read_features
from reid_nas.retrieval.gallery import write_embeddings
from reid_nas.retrieval.rerank import require_feasible
from reid_nas.retrieval.scoring import cameras_used, features_of, scores_of
from reid_nas.run_folder import RunFolder
from reid_nas.spec.effects import name_idle_keys
from reid_nas.system.distributed import joined_processes
from reid_nas.system.errors import InputError
from reid_nas.system.files import require_writable_file
from reid_nas.system.hardware import choose_device
from reid_nas.system.progress import log

_OF_ITS_OWN_DATA = ("same_camera", "distractors", "skip_unreadable", "labels")


def _is_among(location: Path, roots: Iterable[Path]) -> bool:
    """A dataset is also named by a folder above it."""
    real = location.resolve()
    return any(root.is_relative_to(real) or real.is_relative_to(root) for root in map(Path.resolve, roots))


def _roots(run: RunFolder) -> list[Path]:
    """Of the run's datasets, the sources first."""
    return [Path(dataset["path"]) for dataset in run.read_record()["datasets"]]


def settings_of(run: RunFolder, location: Path) -> dict[str, Any]:
    """The keys by which a run was scored. Those of the data hold only for the run's own datasets."""
    stored = run.read_config()
    if stored is None:
        return {}
    keys = ["test_share", "split_seed"]
    if _is_among(location, [*_roots(run), *run.split_files()]):
        keys += _OF_ITS_OWN_DATA
    return {f"data.{key}": getattr(stored.data, key) for key in keys} | {
        "evaluation.metric": stored.evaluation.metric,
        "evaluation.min_gap_seconds": stored.evaluation.min_gap_seconds,
    }


def _named(crops: Iterable[Crop]) -> set[tuple[str, str, str]]:
    """What identifies images wherever they lie."""
    return {(crop.pid, crop.camid, os.path.basename(crop.path)) for crop in crops}


def _as_split_before(dataset: Dataset, splits: Iterable[Dataset]) -> Dataset:
    """The run's own split, if it is of this data. A new draw could test people whom the model knows."""
    crops = in_order({crop for split in dataset.splits().values() for crop in split})
    for split in splits:
        queries, tested = _named(split.query), identities(split.gallery)
        if queries <= _named(crops):
            asked = {crop for crop in crops if _named([crop]) <= queries}
            return replace(
                dataset,
                train=[crop for crop in crops if crop.pid not in tested],
                query=[crop for crop in crops if crop in asked],
                gallery=[crop for crop in crops if crop.pid in tested and crop not in asked],
            )
    return dataset


def _leaks(dataset: Dataset, splits: Iterable[Dataset]) -> Iterator[str]:
    for split in splits:
        if known := {pid for pid, *_ in _named(split.train) & _named(dataset.query)}:
            yield (
                f"The model was trained on {len(known)} of the tested people, which inflates the scores. "
                f"Give --data {split.root}."
            )


def _departures(
    dataset: Dataset, splits: Sequence[Dataset], run: RunFolder, given: Collection[str]
) -> Iterator[str]:
    """From how the run used its data."""
    if (stored := run.read_config()) is None:
        return
    has_no_split = dataset.needs_split and not any(
        _named(dataset.gallery) & _named([*split.train, *split.gallery]) for split in splits
    )
    if (stored.data.combine_all or has_no_split) and _is_among(
        dataset.root, _roots(run)[: len(stored.data.sources)]
    ):
        yield "The model was trained on all of these people, so the scores mean nothing."
    if stored.data.same_camera and not dataset.same_camera and "data.same_camera" not in given:
        yield "The run was scored with data.same_camera=true. If this is its data in another place, add that."


def evaluate_model(
    embedder: Embedder, location: Path, config: Config, run: RunFolder, given: Collection[str]
) -> Result:
    """`run` is the folder that the model lies in. Its split is used, unless `given` asks for another."""
    device, rerank = choose_device(config.device), config.evaluation.rerank
    dataset, gap = open_dataset(location, config.data), config.evaluation.min_gap_seconds
    splits = [read_manifest(path) for path in run.split_files() if is_manifest(path)]
    name_idle_keys(given, idle_in_data([dataset]))
    if dataset.needs_split and not {"data.test_share", "data.split_seed"}.intersection(given):
        dataset = _as_split_before(dataset, splits)
    doubts = [*concerns(dataset, gap), *_leaks(dataset, splits), *_departures(dataset, splits, run, given)]
    require_scorable(dataset, gap)
    if rerank:
        require_feasible(rerank, len(dataset.query) + len(dataset.gallery))
    dataset = without_unreadable(replace(dataset, train=[]), config.data.skip_unreadable)
    warnings = [f"{dataset.name}: {text}" for text in (*dataset.notes, *doubts)]
    for warning in warnings:
        log.warning(warning)
    with joined_processes(device) as dist_env:
        features = features_of(embedder, dataset, dist_env, gap)
        scores = dist_env.on_rank0(lambda: scores_of(features, config.evaluation.metric, rerank, device)[0])
    return (
        scores
        | cameras_used(embedder, dataset)
        | {"dataset": dataset.name, "generated": dataset.generated, "warnings": warnings}
    )


def evaluate_features(path: Path, config: Config) -> Result:
    features, rerank = read_features(path, config.data.same_camera), config.evaluation.rerank
    if rerank:
        require_feasible(rerank, len(features.query) + len(features.gallery))
    scores, _ = scores_of(features, config.evaluation.metric, rerank, choose_device(config.device))
    return scores | {"dataset": path.stem}


def embed(
    embedder: Embedder, locations: Sequence[Path], out: Path, batch_size: int | None, skip: bool
) -> int:
    if out.suffix.lower() != ".npz":
        raise InputError(f"--out {out}: the name must end in .npz.")
    require_writable_file(out)
    paths = readable_images(locations, skip)
    write_embeddings(out, paths, embedder(paths, batch_size=batch_size), signature_of(embedder))
    return len(paths)
