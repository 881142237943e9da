"""The one job behind `run`, `search` and `train`: search, train, score, export and report, each done once."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reid_nas.arch import Architecture
from reid_nas.config import Config
from reid_nas.config_files import Overrides, Request, read_request
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.graphs import timing_graph
from reid_nas.export.latency import latencies_ms
from reid_nas.export.writer import write_onnx
from reid_nas.footage.adaptation import fit_to_site, sample_site, train_on_site, without_held_out
from reid_nas.footage.labelling import TrackLabeller
from reid_nas.jobs.opening import Run, given_start, open_run, starting_network, working_in
from reid_nas.jobs.resolve import network_of
from reid_nas.jobs.settings import Locations, listed
from reid_nas.models.cost import cost_of
from reid_nas.models.file import describe_model, load_model, save_model
from reid_nas.models.network import Network, Site
from reid_nas.nas import search as nas
from reid_nas.report.page import refresh_page
from reid_nas.results import MAP_TOLERANCE, Length, Metrics, Result, Validation
from reid_nas.retrieval.embedder import Embedder, embedder_for, embedder_of
from reid_nas.retrieval.loader import Model
from reid_nas.retrieval.scoring import cameras_used, features_of, query_details, scores_of
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import record_output
from reid_nas.system.progress import log
from reid_nas.training.loop import Checkpoints, TrainingLoop
from reid_nas.training.teacher import MOST_COMPARED, agreement, evenly, open_teacher
from reid_nas.training.trainer import Runtime, Trainer
from reid_nas.training.validation import imprint_classifier, validation_scores

LATENCY_TOLERANCE = 1.1


def run(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Search for a network, train it, score it and export it. The same call continues an unfinished run.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        out: The run folder; by default `runs/<dataset>`.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are only scored.
        overrides: Config values by dotted key, such as `{"train.minutes": 8}`.

    Returns:
        `metrics.json`, with the run's `folder`.
    """
    return run_job(read_request(config, with_places(data, targets, overrides)), out)


def search(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Search for a network, and stop once `arch.json` is written.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        out: The run folder; by default `runs/<dataset>`. `run` goes on from there.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are checked now, and scored once the result is trained.
        overrides: Config values by dotted key, such as `{"search.max_latency_ms": 0.5}`.

    Returns:
        `search.json`, with the run's `folder`.
    """
    return run_job(read_request(config, with_places(data, targets, overrides)), out, trains=False)


def train(
    data: Locations = (),
    *,
    arch: PathLike | None = None,
    inherit: PathLike | None = None,
    start_from: PathLike | None = None,
    torchreid: str | None = None,
    backbone: str | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Train one network with no search, then score and export it.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        arch: An `arch.json`, a run folder that has one, or a shipped name such as `osnet`.
        inherit: A run whose supernet gives the first weights, and by default the architecture.
        start_from: A trained model to fine-tune, in place of `arch`.
        torchreid: The architecture's name, where the weights of `start_from` fit several.
        backbone: The name of a timm model to fine-tune, in place of `arch`.
        out: The run folder; by default `runs/<dataset>`.
        config: A preset's name or a YAML file; by default `finetune`, `backbone`, or what suits the hardware.
        targets: Datasets that are only scored.
        overrides: Config values by dotted key, such as `{"train.epochs": 20}`.

    Returns:
        `metrics.json`, with the run's `folder`.
    """
    flags = {"train.arch": arch or inherit, "train.inherit": inherit, "train.start_from": start_from}
    flags |= {"train.from_torchreid": torchreid, "model.backbone": backbone}
    named = {key: os.fspath(value) for key, value in flags.items() if value}
    request = read_request(config, with_places(data, targets, named | dict(overrides or {})))
    settings = request.config()
    if settings.model.backbone and not settings.train.arch:
        request.values["train.arch"] = "backbone"
    elif not (settings.train.arch or settings.train.start_from):
        raise InputError(
            "train needs --arch (an arch.json, or a name such as hand_cut), --backbone (a timm model) "
            "or --from (a trained model)."
        )
    return run_job(request, out)


def with_places(data: Locations, targets: Locations, overrides: Overrides | None) -> dict[str, Any]:
    places = {"data.sources": listed(data), "data.targets": listed(targets)}
    return {key: value for key, value in places.items() if value} | dict(overrides or {})


def folder_for(config: Config, out: PathLike | None) -> RunFolder:
    name = Path(os.path.abspath(config.data.sources[0])).name if config.data.sources else "demo"
    return RunFolder(Path(out) if out else Path("runs", name.removesuffix(".csv")))


def run_job(
    request: Request, out: PathLike | None, trains: bool = True, given: Collection[str] | None = None
) -> Result:
    """Returns `metrics.json`, or `search.json` if the job ends there."""
    asked = request.config()
    folder = folder_for(asked, out)
    with working_in(folder, asked) as runtime:
        on_rank0 = runtime.dist_env.on_rank0
        run = on_rank0(lambda: open_run(request, folder, runtime.device, trains, given))
        if on_rank0(lambda: _is_finished(folder) if trains else folder.search.read()):
            log.info(f"{folder} is already finished.")
        else:
            if run.config.train.arch is None and not on_rank0(folder.search.read):
                everyone = TrainingSet.join(run.inputs.sources, network_of(run.config).size)
                start = None if on_rank0(Checkpoints(folder, "search").exist) else given_start(run.config)
                nas.search(run.config, run.plan, everyone, runtime, folder, start)
            if trains:
                _train_and_export(run, runtime)
        on_rank0(lambda: refresh_page(folder))
        return dict(on_rank0((folder.metrics if trains else folder.search).read) or {}) | {
            "folder": str(folder)
        }


def _is_finished(folder: RunFolder) -> bool:
    """Also writes again what was deleted, from the model or from the last checkpoint."""
    if not folder.metrics.exists():
        return False
    if not folder.model_file.exists():
        if folder.checkpoint_files("train")[0].exists():
            return False
        raise InputError(f"{folder} has lost its model and its checkpoints. Train again with another --out.")
    if not (folder.onnx_file.exists() and folder.arch_file.exists()):
        network, size = load_model(folder.model_file)
        _save_arch(network.arch, folder)
        write_onnx(network, size, folder.onnx_file)
    return True


def _save_arch(arch: Architecture, folder: RunFolder) -> None:
    arch.save(folder.arch_file)
    record_output(folder.arch_file, "export")  # which may write it again, as it may the run's model.onnx


def fit(
    config: Config, run: Run, runtime: Runtime, folder: RunFolder, start: Path | None, validates: bool
) -> tuple[Network, Length, Validation | None]:
    """Trains `config`'s architecture, going on from any checkpoint in `folder`."""
    everyone = TrainingSet.join(run.inputs.sources, network_of(config).size)
    data, validation = everyone.set_aside(run.plan.identities.validation if validates else ())
    if config.train.adapt:
        data = without_held_out(site := sample_site(data))
    kind = "people" if data.spans is None else "tracks" if data.num_identities < len(data.pids) else "crops"
    of_whom = "with no labels" if kind == "crops" else f"of {data.num_identities:,} {kind}"
    log.info(f"Training on {len(data.pids):,} images {of_whom}.")
    runtime.dist_env.wait_for_all()  # each machine has decoded the images for itself
    if runtime.dist_env.on_rank0(Checkpoints(folder, "train").exist):
        config, start = config.changed(model={"weights": "none"}), None
    network = starting_network(config, data.num_identities, start).to(runtime.device)
    # In `adapt`, and for bare crops, the labeller does it.
    if start and not (config.train.adapt and data.spans is not None) and not data.has_no_labels:
        imprint_classifier(network, data)
    trainer = (
        None if config.train.adapt else Trainer(network, data, config, runtime, labeller=TrackLabeller())
    )
    teacher = trainer.teacher if trainer else None
    validate = (lambda: validation_scores(network, validation, teacher=teacher)) if validation else None
    if trainer:
        length = TrainingLoop(trainer, folder, validate).run()
    else:
        length = train_on_site(network, data, config, runtime, folder)
    if config.train.keep_start and config.train.start_from:
        _move_towards(network, starting_network(config, 0, given_start(config)), config.train.keep_start)
    if config.train.adapt:
        network = _fitted_to_site(network, site, config, runtime, trained=length["steps"] > 0)
    return network.eval(), length, runtime.dist_env.on_rank0(validate) if validate else None


@torch.no_grad()
def _move_towards(network: Network, start: Network, share: float) -> None:
    """Weights between a model's and its fine-tuning's keep what each knows (Wortsman et al., 2022)."""
    own = network.state_dict()
    for key, value in start.state_dict().items():
        if value.is_floating_point():
            own[key].lerp_(value.to(own[key]), share)


def _fitted_to_site(
    network: Network, data: TrainingSet, config: Config, runtime: Runtime, trained: bool
) -> Network:
    """Rank 0 decides for all. The model that it began with is scored as it was, if it is still there."""

    def fitted() -> tuple[Site, dict[str, torch.Tensor]]:
        start, path = None, given_start(config)
        if path and path.exists():
            start = starting_network(config, 0, path).to(runtime.device).eval()
        chosen = fit_to_site(network, start, data, trained)
        return chosen.site, {key: value.cpu() for key, value in chosen.state_dict().items()}

    network.site, state = runtime.dist_env.on_rank0(fitted)
    network.load_state_dict(state, strict=False)  # the start has no classifier
    return network


def _searched_weights(run: Run) -> Path | None:
    """A network that is wider than its supernet, or has more towers, starts afresh."""
    weights, towers = run.folder.searched_weights(), run.folder.read_arch().towers
    return weights if run.config.train.widen == 1 and describe_model(weights)[0].towers == towers else None


def _train_and_export(run: Run, runtime: Runtime) -> None:
    config, folder, on_rank0 = run.config, run.folder, runtime.dist_env.on_rank0
    arch = network_of(config) if config.train.arch else on_rank0(folder.read_arch)
    start = None
    if not on_rank0(Checkpoints(folder, "train").exist):
        start = given_start(config) if config.train.arch else on_rank0(lambda: _searched_weights(run))
    on_rank0(lambda: _save_arch(arch, folder))
    # Everyone rejoins for the final training, unless it is to be validated or nothing else can judge it.
    validates = bool(config.train.validate_every or (config.loss.teacher and not run.inputs.scored))
    network, length, validation = fit(
        config.changed(train={"arch": arch}), run, runtime, folder, start, validates
    )
    on_rank0(lambda: save_model(network.cpu(), folder.model_file))
    embedder = embedder_of(network, arch.size, runtime.device)
    datasets, before = _score(embedder, run, runtime, is_result=True), _scores_before(run, runtime)
    original = open_teacher(config.loss.teacher) if config.loss.teacher else None
    originals = _score(embedder_for(original, runtime.device), run, runtime, False) if original else {}

    def conclude() -> None:
        latency = write_onnx(network, arch.size, folder.onnx_file)["latency_ms"]
        metrics: Metrics = {
            **cost_of(arch),
            "latency_ms": latency,
            "datasets": datasets,
            "train": length,
            "warnings": [*run.inputs.warnings, *_losses(before, datasets), *_lateness(run, latency)],
        }
        if validation:
            metrics["validation"] = validation
        if original:
            metrics.update(_against_original(original, originals, embedder, run, runtime))
        if before:
            metrics["before"] = before
        if config.train.adapt:
            metrics["site"] = vars(network.site) | {"cameras": list(network.site.cameras)}
        folder.metrics.write(next(iter(datasets.values()), {}) | metrics)  # type: ignore[arg-type]

    on_rank0(conclude)


def _score(embedder: Embedder, run: Run, runtime: Runtime, is_result: bool) -> Result:
    """Scores each dataset, on rank 0. Of the run's result, the folder also gets what the report shows."""
    options, datasets = run.config.evaluation, Result()
    for dataset in run.inputs.scored:
        log.info(f"Scoring {dataset.name}{'' if is_result else ' with the model as it was'}.")
        features = features_of(embedder, dataset, runtime.dist_env, options.min_gap_seconds)
        if runtime.dist_env.is_rank0:
            scores, ranking = scores_of(
                features, options.metric, options.rerank if is_result else None, runtime.device
            )
            datasets[dataset.name] = (
                scores | cameras_used(embedder, dataset) | {"generated": dataset.generated}
            )
            if is_result and dataset is run.inputs.scored[0]:
                run.folder.queries.write(query_details(dataset, features, ranking, options.metric))
    return datasets


def _scores_before(run: Run, runtime: Runtime) -> Result:
    """Scores a model that was fine-tuned, at its own input size. A run that has begun can do without it."""
    train = run.config.train
    if not (train.start_from and runtime.dist_env.on_rank0(Path(train.start_from).exists)):
        return {}
    embedder = Embedder.load(train.start_from, device=runtime.device.type, torchreid=train.from_torchreid)
    return _score(embedder, run, runtime, is_result=False)


def _against_original(original: Model, scores: Result, embedder: Embedder, run: Run, runtime: Runtime) -> Any:
    """Times the two in turns, and compares their rankings of crops that were not trained on."""
    graph = original.graph if original.module is None else timing_graph(original.module, original.size)
    latency, originals = latencies_ms([run.folder.onnx_file.read_bytes(), graph])
    if run.inputs.scored:
        crops = list(dict.fromkeys([*run.inputs.scored[0].query, *run.inputs.scored[0].gallery]))
    else:
        aside = TrainingSet.join(run.inputs.sources, embedder.size).set_aside(run.plan.identities.validation)[
            1
        ]
        crops = [aside.crops[row] for row in aside.rows] if aside else []
    paths = [crops[row].path for row in evenly(np.arange(len(crops)), MOST_COMPARED)]
    features = (one(paths) for one in (embedder, embedder_for(original, runtime.device)))
    return {
        "latency_ms": latency,
        "original": next(iter(scores.values()), {}) | {"latency_ms": originals, "datasets": scores},
        "speedup": originals / latency,
        "agreement": agreement(*features)["mAP"] if paths else None,
        "asked": run.config.search.model_dump(include={"speedup", "max_latency_ms"}),
    }


def _lateness(run: Run, latency: float) -> list[str]:
    limit = run.config.search.max_latency_ms
    if not limit or latency <= LATENCY_TOLERANCE * limit:
        return []
    log.warning(
        warning := f"The exported model takes {latency:.3f} ms, against search.max_latency_ms={limit}."
    )
    return [warning]


def _losses(before: Result, after: Result) -> list[str]:
    found = [
        f"{name}: training lowered mAP from {100 * scores['mAP']:.1f} to {100 * after[name]['mAP']:.1f}. "
        "To keep more of what the model knew, lower train.lr or add its old data with --data."
        for name, scores in before.items()
        if after[name]["mAP"] < scores["mAP"] - MAP_TOLERANCE
    ]
    for warning in found:
        log.warning(warning)
    return found
