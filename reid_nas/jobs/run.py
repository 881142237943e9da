"""A whole job: search, train, score, export and report. Each part is done once."""

from pathlib import Path

from reid_nas.data.inputs import Inputs
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.latency import confirmed_latency_ms
from reid_nas.export.writer import write_onnx
from reid_nas.footage.labelling import TrackLabeller
from reid_nas.jobs.opening import Request, open_run, working_in
from reid_nas.models.file import load_model, save_model
from reid_nas.models.network import Network
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.supernet import search_supernet
from reid_nas.nas.trials import search_trials
from reid_nas.report.page import refresh_page
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.retrieval.scoring import features_of, query_details, scores_of
from reid_nas.runs.folder import RunFolder
from reid_nas.runs.results import Metrics, Result
from reid_nas.spec.plan import Plan
from reid_nas.system.errors import InputError
from reid_nas.system.progress import log
from reid_nas.training.runtime import Runtime
from reid_nas.training.trial import Trial, cost_of, run_trial


def run_job(request: Request, folder: RunFolder) -> Result:
    """Returns `metrics.json`, or `search.json` if the job ends there."""
    if not request.trains and (request.config.train.arch or request.config.train.start_from):
        raise InputError(
            "This config names an architecture to train, so there is nothing to search. Use train."
        )
    goal = folder.metrics if request.trains else folder.search
    with working_in(folder, request.config) as runtime:
        once = runtime.dist_env.on_rank0
        plan, inputs = once(lambda: open_run(request, folder, runtime.device))
        if once(lambda: _is_finished(folder) if request.trains else goal.exists()):
            log.info(f"{folder} is already finished.")
        else:
            if plan.arch is None and not once(folder.search.exists):
                (search_trials if plan.trials else search_supernet)(plan, inputs.sources, runtime, folder)
            if request.trains:
                _train(plan, inputs, runtime, folder)
        once(lambda: refresh_page(folder))
        return dict(once(goal.read) or {})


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
        network.arch.save(folder.arch_file)
        write_onnx(network, size, folder.onnx_file)
    return True


def _train(plan: Plan, inputs: Inputs, runtime: Runtime, folder: RunFolder) -> None:
    once = runtime.dist_env.on_rank0
    arch = plan.arch or once(folder.read_arch)
    once(lambda: arch.save(folder.arch_file))
    # Everyone rejoins for the final training, unless it is to be validated.
    validated = plan.identities.validation if plan.train.validate_every else ()
    data, validation = TrainingSet.join(inputs.sources, arch.input or plan.size).set_aside(validated)
    log.info(f"Training on {len(data.pids):,} images of {data.num_identities} people.")
    start = once(folder.searched_weights) if plan.keep_weights else Path(plan.start) if plan.start else None
    outcome = run_trial(
        Trial(arch, plan.train, plan.seed, start), data, validation, runtime, folder, labeller=TrackLabeller()
    )
    network = outcome.network.cpu()
    once(lambda: save_model(network, data.size, folder.model_file))
    datasets = _score(network, plan, inputs, runtime, folder)

    def conclude() -> None:
        measured = write_onnx(network, data.size, folder.onnx_file)["latency_ms"]
        metrics: Metrics = {
            **cost_of(arch, data.size),
            "latency_ms": confirmed_latency_ms(CostTarget(arch, data.size), measured),
            "datasets": datasets,
            "train": outcome.length,
            "warnings": list(inputs.warnings),
        }
        if outcome.validation:
            metrics["validation"] = outcome.validation
        folder.metrics.write(datasets[inputs.scored[0].name] | metrics)

    once(conclude)


def _score(network: Network, plan: Plan, inputs: Inputs, runtime: Runtime, folder: RunFolder) -> Result:
    embedder = embedder_of(network, network.arch.input or plan.size, runtime.device)
    metric, rerank = plan.evaluation.metric, plan.evaluation.rerank
    datasets: Result = {}
    for dataset in inputs.scored:
        log.info(f"Scoring {dataset.name}.")
        features = features_of(embedder, dataset, runtime.dist_env)
        if runtime.dist_env.is_rank0:
            scores, ranking = scores_of(features, metric, rerank, runtime.device)
            datasets[dataset.name] = scores | {"generated": dataset.generated}
            if dataset is inputs.scored[0]:
                folder.queries.write(query_details(dataset, features, ranking, metric))
    return datasets
