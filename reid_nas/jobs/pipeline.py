"""The steps of every job that trains: open the run, search, fit, export and measure."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from reid_nas.arch import Architecture
from reid_nas.config_files import Request
from reid_nas.export.int8 import is_quantised
from reid_nas.export.int8_embedder import calibration_images
from reid_nas.export.writer import export_onnx, write_onnx
from reid_nas.jobs.context import Run, working_in
from reid_nas.jobs.fitting import Fitted, fit, fit_without_labels, initial_weights_path, weights_to_begin_with
from reid_nas.jobs.given_models import as_own_model, training_hashes_of, write_kept_graph
from reid_nas.jobs.measuring import Outcome, metrics_of, score_run
from reid_nas.jobs.opening import begin_run
from reid_nas.jobs.resolve import network_of
from reid_nas.jobs.resuming import resume_run
from reid_nas.jobs.settings import listed
from reid_nas.jobs.short_fits import RouteSelection, choose_route, run_for_search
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
    selection, route_run = choose_route(run, runtime)
    route, validates = selection.route, run.holds_out_validation
    if route.kind == "kept":
        return _keep(selection, run, runtime)
    if route.kind == "fine-tuned":
        fitted = fit(route_run, runtime, weights_to_begin_with(route_run), validates)
        return _finish(fitted, run, runtime, selection)
    found = run.searched or _search(
        runtime.dist_env.on_rank0(lambda: run_for_search(route_run, route, validates)), runtime
    )
    return _finish(_fit_winner(found, route_run, runtime, validates), run, runtime, selection)


def _train(run: Run, runtime: Runtime) -> Metrics:
    runtime.dist_env.on_rank0(lambda: _save_arch(network_of(run.config), run.folder))
    return _finish(fit(run, runtime, weights_to_begin_with(run), run.holds_out_validation), run, runtime)


def _adapt(run: Run, runtime: Runtime) -> Metrics:
    return _finish(fit_without_labels(run, runtime, weights_to_begin_with(run)), run, runtime)


def _winner(found: SearchResult, run: Run) -> tuple[Architecture, Path | None]:
    """Return the network that a search chose, and the file of the weights that it goes on from.

    A network that is wider than its supernet, or has more towers, has none, and starts afresh.
    """
    arch, weights = run.folder.read_arch(), run.folder.searched_weights(found)
    if run.has_train_checkpoint or run.config.train.widen != 1:
        return arch, None
    return arch, weights if describe_model(weights)[0].towers == arch.towers else None


def _finish(fitted: Fitted, run: Run, runtime: Runtime, selection: RouteSelection | None = None) -> Metrics:
    """Save, export, score and time the trained network."""
    network = fitted.network.cpu()
    network.levels = run.inputs.levels
    model = own_model(run.folder.model_file, network, network.arch.size)
    return _export_and_measure(Outcome(model, fitted.length, fitted.validation, selection), run, runtime)


def _keep(selection: RouteSelection, run: Run, runtime: Runtime) -> Metrics:
    """Make one of the user's models the run's result, unchanged."""
    kept = run.config.starts.models[selection.route.model or 0]
    runtime.dist_env.on_rank0(lambda: write_text(run.folder.trained_on_file, training_hashes_of(kept)))
    untrained: Length = {"steps": 0, "epochs": 0.0, "seconds": 0.0}
    return _export_and_measure(
        Outcome(as_own_model(open_model_spec(kept)), untrained, None, selection), run, runtime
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
        crops = calibration_images(run.inputs.training_paths, model)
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
