"""Score models on a dataset, or embed images with one."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from reid_nas.config import Config, LatencyConfig
from reid_nas.config_files import Overrides, dotted, override
from reid_nas.data.checks import concerns, readable_images, require_scorable, without_unreadable
from reid_nas.data.dataset import Crop, Dataset, identities, in_order
from reid_nas.data.inputs import open_dataset
from reid_nas.data.manifest import is_manifest, read_manifest
from reid_nas.data.training_record import people_trained_on, training_record
from reid_nas.export.int8 import is_quantised
from reid_nas.export.int8_embedder import int8_embedder
from reid_nas.export.latency import Timer
from reid_nas.export.timing_graph import graph_of
from reid_nas.jobs.settings import Locations, check_unused_keys, listed, model_settings, unused_in_data
from reid_nas.preprocessing import InputKind
from reid_nas.results import Result
from reid_nas.retrieval.embedder import embedder_for, signature_of
from reid_nas.retrieval.features import read_features, write_embeddings
from reid_nas.retrieval.input_kind import with_input_found
from reid_nas.retrieval.loader import Model, open_model, open_models, require_input_used
from reid_nas.retrieval.metrics import Ranking
from reid_nas.retrieval.paired import paired_difference, query_gains
from reid_nas.retrieval.rerank import require_feasible
from reid_nas.retrieval.scoring import cameras_used, features_of, scores_of
from reid_nas.run_folder import RunFolder
from reid_nas.system.distributed import DistEnv, joined_processes
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.files import PathLike
from reid_nas.system.hardware import choose_device
from reid_nas.system.outputs import csv_bytes, record_output, require_replaceable, write_output
from reid_nas.system.progress import log

_DATASET_SPECIFIC_KEYS = ("same_camera", "distractors", "skip_unreadable", "labels")


def evaluate(
    model: Locations | None = None,
    data: PathLike | None = None,
    *,
    features: PathLike | None = None,
    metric: str | None = None,
    rerank: str | None = None,
    torchreid: str | None = None,
    input: InputKind | None = None,
    time_on: str | None = None,
    csv: PathLike | None = None,
    overwrite: bool = False,
    overrides: Overrides | None = None,
) -> Result:
    """Score one model or several on a dataset's test split and time them, or score stored features.

    Args:
        model: A run folder, a .safetensors, a torchreid checkpoint or an .onnx; or a list of them, which
            share one split and metric. Those are the first run's, if a model lies in a run folder.
        data: A dataset folder, or a CSV manifest.
        features: An .npz of features and labels, in place of `model` and `data`.
        metric: `cosine` or `euclidean`; by default the run's, or else `cosine`.
        rerank: `graph` or `k-reciprocal`, to add re-ranked scores under `reranked`.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        input: The values that another program's .onnx takes: `normalised`, `centred`, `rgb01`, `rgb255` or
            `bgr255`. By default this is found from the crops.
        time_on: A command that starts Python on the device where the models are to be timed, such as
            `ssh pi python3`. By default they are timed on this machine.
        csv: A file in which to write a row for each model.
        overwrite: Replace a `csv` that this function did not write, or that was edited since.
        overrides: Config values by dotted key, such as `{"latency.batch": 16}`.

    Returns:
        The scores as fractions: `mAP`, its 95% `mAP_interval`, `rank1` and others, with the model's `params`
        and `latency_ms`. `timing` says what was timed. `thresholds` has, for the false match rates `"0.01"`
        and `"0.001"`, the `cosine` and the `true_accept` rate; None where negatives are too few.
        For several models, `models` has one such result for each. All but the first have a `difference`:
        their `mAP` minus the first one's, with its paired 95% `mAP_interval`.
    """
    names = listed(model or [])
    scores_models = names and data and not features
    scores_features = features and not (names or data or torchreid or input or time_on or csv)
    if not (scores_models or scores_features):
        raise InputError("Give either MODEL and --data DIR, or --features F.npz alone.")
    flags = {"evaluation.metric": metric, "evaluation.rerank": rerank}
    overrides = {key: value for key, value in flags.items() if value} | dict(overrides or {})
    with model_settings("evaluate --features" if features else "evaluate", overrides) as settings:
        if data is None:
            return _score_features(Path(features or ""), settings)
        if csv:
            _require_csv_writable(Path(csv), Path(data), overwrite)
        models = open_models(names, torchreid, (settings.data.height, settings.data.width), input)
        require_input_used(models, input)
        stored: dict[str, Any] = {}
        for one in reversed(models):  # so that the first run's settings win
            stored |= _scoring_settings(RunFolder(one.path.parent), Path(data))
        settings = override(settings, stored | overrides)
        dataset, warnings = _test_split(Path(data), models, settings, dotted(overrides))
        about = {"dataset": dataset.name, "generated": dataset.generated, "warnings": warnings}
        tested = [crop.path for crop in (*dataset.query, *dataset.gallery)]
        models = [with_input_found(one, tested) for one in models]
        with joined_processes(choose_device(settings.device)) as dist_env:
            # Timing comes first, so that an unreachable device is reported before the long work.
            timings = dist_env.on_rank0(lambda: _time_models(models, settings.latency, time_on))
            scores = _score_models(models, dataset, settings, dist_env)
            rows = [
                {"model": name, **own, **timing}
                for name, own, timing in zip(names, scores, timings, strict=True)
            ]
            if csv:
                table = csv_bytes([_table_row(row) for row in rows])
                dist_env.on_rank0(lambda: write_output(Path(csv), table, "evaluate"))
    if len(rows) > 1:
        return {"models": rows} | about
    return scores[0] | timings[0] | about


def embed(
    model: PathLike,
    images: Locations,
    out: PathLike,
    *,
    batch_size: int | None = None,
    camera: str | None = None,
    torchreid: str | None = None,
    input: InputKind | None = None,
    overwrite: bool = False,
    overrides: Overrides | None = None,
) -> Result:
    """Store the features of images as a gallery for `query`. `Embedder` gives them as an array instead.

    Args:
        model: A run folder, a .safetensors, a torchreid checkpoint or an .onnx.
        images: Image files, and folders that are searched for them.
        out: The .npz to write, with `paths` and `features`.
        batch_size: Images in one pass; by default what suits the device.
        camera: For an adapted model, the camera that the images come from.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        input: The values that another program's .onnx takes: `normalised`, `centred`, `rgb01`, `rgb255` or
            `bgr255`. By default this is found from the crops.
        overwrite: Replace a file that this function did not write, or that was edited since.
        overrides: Config values by dotted key, such as `{"device": "cpu"}`.

    Returns:
        The file's `path`, and the count of `images`.
    """
    with model_settings("embed", overrides) as settings:
        require_replaceable(Path(out), "embed", overwrite, [".npz"])
        opened = open_model(model, torchreid, (settings.data.height, settings.data.width), input)
        paths = readable_images([*map(Path, listed(images))], settings.data.skip_unreadable)
        embedder = embedder_for(with_input_found(opened, paths), choose_device(settings.device), camera)
        write_embeddings(Path(out), paths, embedder(paths, batch_size=batch_size), signature_of(embedder))
        record_output(Path(out), "embed")
    return {"path": os.fspath(out), "images": len(paths)}


@contextmanager
def _errors_naming(source: Path) -> Iterator[None]:
    """Put the name of the file that some features came from into any error about them."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _score_features(path: Path, config: Config) -> Result:
    features, rerank = read_features(path, config.data.same_camera), config.evaluation.rerank
    device = choose_device(config.device)
    if rerank:
        require_feasible(rerank, len(features.query) + len(features.gallery))
    with _errors_naming(path):
        return scores_of(features, config.evaluation.metric, rerank, device)[0] | {"dataset": path.stem}


def _score_models(
    models: Sequence[Model], dataset: Dataset, config: Config, dist_env: DistEnv
) -> list[Result]:
    """Score each model, and compare each later one with the first."""
    (first, baseline), *others = (_score_model(model, dataset, config, dist_env) for model in models)
    pids = dataset.labels().query_pids[baseline.queries]
    return [
        first,
        *(
            scores | {"difference": paired_difference(query_gains(own, baseline), pids)}
            for scores, own in others
        ),
    ]


def _score_model(model: Model, dataset: Dataset, config: Config, dist_env: DistEnv) -> tuple[Result, Ranking]:
    device, options = choose_device(config.device), config.evaluation
    gallery = [crop.path for crop in dataset.gallery]  # calibration reads no labels
    embedder = int8_embedder(model, gallery) if config.latency.int8 else embedder_for(model, device)
    features = features_of(embedder, dataset, dist_env)
    with _errors_naming(model.path):
        scores, ranking = dist_env.on_rank0(
            lambda: scores_of(features, options.metric, options.rerank, device)
        )
    return {
        **scores,
        **cameras_used(embedder, dataset),
        "mAP_interval": ranking.map_interval(features.labels.query_pids),
        "params": model.params,
        "size": list(model.size),
        "input": model.input,
        "input_was_found": model.input_was_found,
    }, ranking


def _time_models(models: Sequence[Model], setting: LatencyConfig, time_on: str | None) -> list[Result]:
    """Return each model's `latency_ms` and `timing`. A network that ONNX cannot express has no latency."""
    graphs = {}
    for place, model in enumerate(models):
        try:
            graphs[place] = graph_of(model)
        except RuntimeError as error:
            log.warning(f"{model.path} cannot be exported, so it is not timed ({first_line(error)}).")
    timer = Timer(setting, time_on).checked()
    latencies = dict(zip(graphs, timer.latencies_ms([*graphs.values()]), strict=True))
    return [
        {
            "latency_ms": latencies.get(place),
            "timing": timer.description | ({"precision": "int8"} if is_quantised(model.graph) else {}),
        }
        for place, model in enumerate(models)
    ]


def _require_csv_writable(path: Path, data: Path, overwrite: bool) -> None:
    if path.resolve() == data.resolve():
        raise InputError(f"--csv {path} is the data itself. Choose another name.")
    require_replaceable(path, "evaluate", overwrite, [".csv"])


def _table_row(row: Result) -> Result:
    """Flatten one model's result into a row of the CSV table."""
    (low, high), (height, width) = row["mAP_interval"], row["size"]
    cells = {key: row[key] for key in ("model", "rank1", "mAP")} | {"mAP_low": low, "mAP_high": high}
    if "reranked" in row:
        cells |= {f"reranked_{key}": row["reranked"][key] for key in ("rank1", "mAP")}
    cells |= {key: row[key] for key in ("latency_ms", "params")} | {"height": height, "width": width}
    difference = row.get("difference")
    values = [difference["mAP"], *difference["mAP_interval"]] if difference else [None] * 3
    cells |= dict(zip(("difference", "difference_low", "difference_high"), values, strict=True))
    return cells | {"input": row["input"]} | {f"latency_{key}": value for key, value in row["timing"].items()}


def _test_split(
    location: Path, models: Sequence[Model], config: Config, given: Collection[str]
) -> tuple[Dataset, list[str]]:
    """Open the test data, and return it with any warnings about it.

    If the data has no split of its own, a run's stored split is used, unless the `given` keys ask for
    another.
    """
    dataset = open_dataset(location, config.data, config.evaluation.min_gap_seconds)
    runs = [RunFolder(model.path.parent) for model in models]
    splits = [[read_manifest(path) for path in run.split_files() if is_manifest(path)] for run in runs]
    check_unused_keys(given, unused_in_data([dataset]))
    if dataset.needs_split and not {"data.test_share", "data.split_seed"}.intersection(given):
        dataset = _with_stored_split(dataset, [split for own in splits for split in own])
    risks = concerns(dataset)
    for model, run, own in zip(models, runs, splits, strict=True):
        found = (*_leak_warnings(dataset, own, run), *_protocol_warnings(dataset, own, run, given))
        risks += [f"{model.path}: {text}" if len(models) > 1 else text for text in found]
    require_scorable(dataset)
    if config.evaluation.rerank:
        require_feasible(config.evaluation.rerank, len(dataset.query) + len(dataset.gallery))
    dataset = without_unreadable(replace(dataset, train=[]), config.data.skip_unreadable)
    warnings = [f"{dataset.name}: {text}" for text in (*dataset.notes, *risks)]
    for warning in warnings:
        log.warning(warning)
    return dataset, warnings


def _overlaps_any(location: Path, roots: Iterable[Path]) -> bool:
    """Say whether a location is one of these datasets, or lies above or inside one."""
    real = location.resolve()
    return any(root.is_relative_to(real) or real.is_relative_to(root) for root in map(Path.resolve, roots))


def _dataset_roots(run: RunFolder) -> list[Path]:
    """Return the locations of a run's datasets, with the sources first."""
    return [Path(dataset["path"]) for dataset in run.read_record()["datasets"]]


def _scoring_settings(run: RunFolder, location: Path) -> dict[str, Any]:
    """Return the settings that a run was scored with. The dataset-specific ones apply only to its data."""
    stored = run.read_config()
    if stored is None:
        return {}
    keys = ["test_share", "split_seed"]
    if _overlaps_any(location, [*_dataset_roots(run), *run.split_files()]):
        keys += _DATASET_SPECIFIC_KEYS
    return {f"data.{key}": getattr(stored.data, key) for key in keys} | {
        "evaluation.metric": stored.evaluation.metric,
        "evaluation.min_gap_seconds": stored.evaluation.min_gap_seconds,
    }


def _image_keys(crops: Iterable[Crop]) -> set[tuple[str, str, str]]:
    """Identify images by their labels and file names, which stay the same when a dataset is moved."""
    return {(crop.pid, crop.camid, os.path.basename(crop.path)) for crop in crops}


def _with_stored_split(dataset: Dataset, splits: Iterable[Dataset]) -> Dataset:
    """Apply the first stored split that is of this data. A new draw could test people seen in training."""
    crops = in_order({crop for split in dataset.splits().values() for crop in split})
    for split in splits:
        queries, tested = _image_keys(split.query), identities(split.gallery)
        if queries <= _image_keys(crops):
            query_crops = {crop for crop in crops if _image_keys([crop]) <= queries}
            return replace(
                dataset,
                train=[crop for crop in crops if crop.pid not in tested],
                query=[crop for crop in crops if crop in query_crops],
                gallery=[crop for crop in crops if crop.pid in tested and crop not in query_crops],
            )
    return dataset


def _leak_warnings(dataset: Dataset, splits: Sequence[Dataset], run: RunFolder) -> Iterator[str]:
    """Yield a warning if the run trained on people who are now tested.

    Images are matched by content, which survives new names and labels. They are also matched by name, which
    survives re-encoding. Names are all that is left if the data of a run from an earlier release has moved,
    because such a run stored its splits but no hashes.
    """
    tested, queries = identities(dataset.query), _image_keys(dataset.query)
    crops = (crop for crop in (*dataset.query, *dataset.gallery) if crop.pid in tested)
    by_content = people_trained_on(run.read_trained_on() or training_record(splits), crops)
    by_name = {pid for split in splits for pid, *_ in _image_keys(split.train) & queries}
    if count := max(len(by_content), len(by_name)):
        own = max(splits, key=lambda split: len(_image_keys(split.train) & queries), default=None)
        remedy = f"Give --data {own.root}." if own else "Score it on other people."
        yield f"The model was trained on {count} of the tested people, which inflates the scores. {remedy}"


def _protocol_warnings(
    dataset: Dataset, splits: Sequence[Dataset], run: RunFolder, given: Collection[str]
) -> Iterator[str]:
    """Yield a warning for each way in which this test conflicts with how the run used the same data."""
    if (stored := run.read_config()) is None:
        return
    has_no_split = dataset.needs_split and not any(
        _image_keys(dataset.gallery) & _image_keys([*split.train, *split.gallery]) for split in splits
    )
    is_source = _overlaps_any(dataset.root, _dataset_roots(run)[: len(stored.data.sources)])
    if is_source and (stored.data.combine_all or has_no_split):
        yield "The model was trained on all of these people, so the scores mean nothing."
    if stored.data.same_camera and not dataset.same_camera and "data.same_camera" not in given:
        yield "The run was scored with data.same_camera=true. If this is its data in another place, add that."
