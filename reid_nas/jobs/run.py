"""The jobs that train: `run`, `search` and `train`, and the steps that every such job takes."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from reid_nas.arch import Architecture
from reid_nas.config_files import Overrides, Request, read_request
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.int8 import is_quantised
from reid_nas.export.writer import export_onnx, write_onnx
from reid_nas.jobs.context import Run, working_in
from reid_nas.jobs.fitting import Fitted, fit, fit_without_labels, initial_weights_path
from reid_nas.jobs.given_models import as_own_model, training_hashes_of, write_kept_graph
from reid_nas.jobs.measuring import Outcome, metrics_of, score_run
from reid_nas.jobs.opening import begin_run
from reid_nas.jobs.resolve import network_of
from reid_nas.jobs.resuming import resume_run
from reid_nas.jobs.settings import Locations, listed
from reid_nas.jobs.short_fits import Choice, choose_route, for_search
from reid_nas.models.file import describe_model, load_model, save_model
from reid_nas.models.network import Network
from reid_nas.nas import search as nas
from reid_nas.report.page import refresh_page
from reid_nas.results import Length, Metrics, Result, SearchResult
from reid_nas.retrieval.loader import Model, open_model_spec, own_model
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike, utf8_name, write_text
from reid_nas.system.outputs import record_output
from reid_nas.system.progress import log
from reid_nas.training.trainer import Runtime
from reid_nas.training.validation import calibration_images


def run(
    data: Locations = (),
    *,
    start_from: Locations = (),
    speedup: float | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Search for a network, train it, score it and export it. The same call continues an unfinished run.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        start_from: Models that you already have. Each is tried as a start, and judged on the first of
            `data`, which may then be bare crops. If nothing beats one within the limits, it is kept.
        speedup: How many times as fast as the first of `start_from` the result must be.
        out: The run folder; by default `runs/<dataset>`.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are only scored.
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overrides: Config values by dotted key, such as `{"train.minutes": 8}`.

    Returns:
        `metrics.json`, with the run's `folder`. With `start_from` it has the `verdict`, the first model's
        figures as `original`, and the routes that were tried as `starts`.
    """
    named: dict[str, Any] = {"starts.models": listed(start_from)} if start_from else {}
    named |= {} if speedup is None else {"search.speedup": speedup}
    request = read_request(config, with_datasets(data, targets, named | dict(overrides or {})))
    if start_from and not request.value("data.sources"):
        raise InputError("--from needs crops of the site where the model will work. Give them with --data.")
    return run_job(request, out, time_on)


def search(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Search for a network, and stop once `arch.json` is written.

    Args:
        data: Dataset folders or CSV manifests, joined for training. With none, generated pedestrians.
        out: The run folder; by default `runs/<dataset>`. `run` goes on from there.
        config: A preset's name or a YAML file; by default the preset that suits the hardware.
        targets: Datasets that are checked now, and scored once the result is trained.
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overrides: Config values by dotted key, such as `{"search.max_latency_ms": 0.5}`.

    Returns:
        `search.json`, with the run's `folder`.
    """
    return run_job(read_request(config, with_datasets(data, targets, overrides)), out, time_on, trains=False)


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
    time_on: str | None = None,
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
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overrides: Config values by dotted key, such as `{"train.epochs": 20}`.

    Returns:
        `metrics.json`, with the run's `folder`.
    """
    flags = {"train.arch": arch or inherit, "train.inherit": inherit, "train.start_from": start_from}
    flags |= {"train.from_torchreid": torchreid, "model.backbone": backbone}
    named = {key: os.fspath(value) for key, value in flags.items() if value}
    request = read_request(config, with_datasets(data, targets, named | dict(overrides or {})))
    if request.values.get("model.backbone") and not request.value("train.arch"):
        request.values["train.arch"] = "backbone"
    elif not (request.value("train.arch") or request.value("train.start_from")):
        raise InputError(
            "train needs --arch (an arch.json, or a name such as hand_cut), --backbone (a timm model) "
            "or --from (a trained model)."
        )
    return run_job(request, out, time_on)


def with_datasets(data: Locations, targets: Locations, overrides: Overrides | None) -> dict[str, Any]:
    places = {"data.sources": listed(data), "data.targets": listed(targets)}
    return {key: value for key, value in places.items() if value} | dict(overrides or {})


def folder_for(request: Request, out: PathLike | None) -> RunFolder:
    """Return the run's folder, which is named after its first dataset unless `out` is given."""
    sources = listed(request.values.get("data.sources") or ())
    name = Path(os.path.abspath(sources[0])).name if sources else "demo"
    return RunFolder(Path(out).expanduser() if out else Path("runs", utf8_name(name.removesuffix(".csv"))))


def run_job(
    request: Request,
    out: PathLike | None,
    time_on: str | None = None,
    trains: bool = True,
    keys_to_check: Collection[str] | None = None,
) -> Result:
    """Begin or continue the job that the request asks for, and return its `metrics.json`.

    Args:
        trains: If false, stop after the search, and return `search.json`.
        keys_to_check: The keys to name if they have no effect. By default, all that depart from the preset.
    """
    folder = folder_for(request, out)
    with working_in(folder, request.values) as runtime:

        def open_run() -> tuple[Run, Metrics | SearchResult | None]:
            if stored := folder.read_config(warns=True):
                run = resume_run(request, stored, folder, runtime.device, time_on, trains)
                return run, _finished_metrics(folder) if trains else run.searched
            return begin_run(request, folder, runtime.device, time_on, trains, keys_to_check), None

        run, stored_result = runtime.dist_env.on_rank0(open_run)
        if stored_result:
            log.info(f"{folder} is already finished.")
            result = stored_result
        elif not trains:
            result = _search(run, runtime)
        elif run.config.starts.models:
            result = _run_from_models(run, runtime)
        elif run.config.train.adapt:
            result = _adapt(run, runtime)
        elif run.config.train.arch:
            result = _train(run, runtime)
        else:
            result = _search_and_train(run, runtime)
        runtime.dist_env.on_rank0(lambda: refresh_page(folder))
    return {**result, "folder": str(folder)}


def _search(run: Run, runtime: Runtime) -> SearchResult:
    start = None if run.has_search_checkpoint else initial_weights_path(run.config)
    return nas.search(run.config, run.plan, run.inputs.sources, runtime, run.timer, run.folder, start)


def _search_and_train(run: Run, runtime: Runtime) -> Metrics:
    found = run.searched or _search(run, runtime)
    return _finish(_fit_winner(found, run, runtime, run.holds_out_validation), run, runtime)


def _fit_winner(found: SearchResult, run: Run, runtime: Runtime, validates: bool) -> Fitted:
    arch, weights = runtime.dist_env.on_rank0(lambda: _winner(found, run))
    return fit(replace(run, config=run.config.changed(train={"arch": arch})), runtime, weights, validates)


def _run_from_models(run: Run, runtime: Runtime) -> Metrics:
    """Compare the routes from the user's models by short fits, and then follow the best."""
    choice, route_run = choose_route(run, runtime)
    route, validates = choice.route, run.holds_out_validation
    if route.kind == "kept":
        return _keep(choice, run, runtime)
    if route.kind == "fine-tuned":
        fitted = fit(route_run, runtime, _weights_to_begin_with(route_run), validates)
        return _finish(fitted, run, runtime, choice)
    found = run.searched or _search(
        runtime.dist_env.on_rank0(lambda: for_search(route_run, route, validates)), runtime
    )
    return _finish(_fit_winner(found, route_run, runtime, validates), run, runtime, choice)


def _train(run: Run, runtime: Runtime) -> Metrics:
    runtime.dist_env.on_rank0(lambda: _save_arch(network_of(run.config), run.folder))
    return _finish(fit(run, runtime, _weights_to_begin_with(run), run.holds_out_validation), run, runtime)


def _adapt(run: Run, runtime: Runtime) -> Metrics:
    return _finish(fit_without_labels(run, runtime, _weights_to_begin_with(run)), run, runtime)


def _weights_to_begin_with(run: Run) -> Path | None:
    """Return the user's initial weights. A training that has a checkpoint no longer needs that file."""
    return None if run.has_train_checkpoint else initial_weights_path(run.config)


def _winner(found: SearchResult, run: Run) -> tuple[Architecture, Path | None]:
    """Return the network that a search chose, and the file of the weights that it goes on from.

    A network that is wider than its supernet, or has more towers, has none, and starts afresh.
    """
    arch, weights = run.folder.read_arch(), run.folder.searched_weights(found)
    if run.has_train_checkpoint or run.config.train.widen != 1:
        return arch, None
    return arch, weights if describe_model(weights)[0].towers == arch.towers else None


def _finish(fitted: Fitted, run: Run, runtime: Runtime, choice: Choice | None = None) -> Metrics:
    """Save, export, score and time the trained network."""
    network = fitted.network.cpu()
    network.levels = run.inputs.levels
    model = own_model(run.folder.model_file, network, network.arch.size)
    return _export_and_measure(Outcome(model, fitted.length, fitted.validation, choice), run, runtime)


def _keep(choice: Choice, run: Run, runtime: Runtime) -> Metrics:
    """Make one of the user's models the run's result, unchanged."""
    kept = run.config.starts.models[choice.route.model or 0]
    runtime.dist_env.on_rank0(lambda: write_text(run.folder.trained_on_file, training_hashes_of(kept)))
    untrained: Length = {"steps": 0, "epochs": 0.0, "seconds": 0.0}
    return _export_and_measure(
        Outcome(as_own_model(open_model_spec(kept)), untrained, None, choice), run, runtime
    )


def _export_and_measure(outcome: Outcome, run: Run, runtime: Runtime) -> Metrics:
    """Write the result's files, and then score and time it. `metrics.json` is written last."""
    runtime.dist_env.on_rank0(lambda: _save_and_export(outcome.model, run))
    scores = score_run(outcome.model, run, runtime)
    return runtime.dist_env.on_rank0(
        lambda: run.folder.metrics.write(metrics_of(outcome, scores, run, runtime))
    )


def _save_and_export(model: Model, run: Run) -> None:
    folder, size = run.folder, model.size
    if isinstance(network := model.module, Network):
        save_model(network, folder.model_file)
        _save_arch(network.arch, folder)
        write_onnx(network, size, folder.onnx_file)
    else:  # an ONNX file that is kept
        write_kept_graph(model, folder.onnx_file)
    if run.config.latency.int8 and is_quantised(model.graph):
        write_kept_graph(model, folder.int8_file)
    elif run.config.latency.int8:
        crops = calibration_images(TrainingSet.join(run.inputs.sources, size), size)
        # This file is scored as the result, so any loss shows. A refusal would leave the run unfinished.
        export_onnx(model, folder.int8_file, model.input, crops, least_cosine=-1)


def _finished_metrics(folder: RunFolder) -> Metrics | None:
    """Return a finished run's metrics, and write its `model.onnx` or `arch.json` again if deleted."""
    if (metrics := folder.metrics.read()) is None:
        return None
    if not folder.model_file.exists():
        if not metrics["train"]["steps"] and "starts" in metrics:  # it kept the user's ONNX file
            return metrics if folder.onnx_file.exists() else None
        if folder.checkpoint_files("train")[0].exists():
            return None
        raise InputError(f"{folder} has lost its model and its checkpoints. Train again with another --out.")
    if not (folder.onnx_file.exists() and folder.arch_file.exists()):
        network, size = load_model(folder.model_file)
        _save_arch(network.arch, folder)
        write_onnx(network, size, folder.onnx_file)
    return metrics


def _save_arch(arch: Architecture, folder: RunFolder) -> None:
    arch.save(folder.arch_file)
    record_output(folder.arch_file, "export")  # so that `export` may replace it without --overwrite
