"""A whole job: check everything, search, train, score, export and report. Each part is done once."""

from pathlib import Path

from reid_nas.data.inputs import Inputs, open_inputs
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.writer import write_onnx
from reid_nas.jobs.planning import resolved
from reid_nas.models.backbone import backbone_pieces
from reid_nas.models.cost import count_macs, count_params
from reid_nas.models.file import MODEL_FILE, save_model
from reid_nas.models.network import Network
from reid_nas.models.shapes import CostTarget
from reid_nas.nas.limits import Limit
from reid_nas.nas.supernet import MEASURES, final_space, limits_of, search
from reid_nas.report.page import REPORT_FILE, write_page
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.retrieval.rerank import require_feasible
from reid_nas.retrieval.scoring import features_of, query_details, scores_of
from reid_nas.runs.folder import ONNX_FILE, claim, locked, stored_config
from reid_nas.runs.results import METRICS, QUERIES, SEARCH, Result, read_result, write_result
from reid_nas.spec.architecture import ARCH_FILE, Architecture, load_architecture
from reid_nas.spec.config import Config
from reid_nas.spec.loading import CONFIG_FILE
from reid_nas.system.distributed import joined_processes
from reid_nas.system.errors import InputError
from reid_nas.system.hardware import choose_device, describe_hardware, using_threads
from reid_nas.system.progress import log
from reid_nas.training.runtime import Runtime
from reid_nas.training.trial import first_network, fit, load_teacher, weights_source


def run_job(config: Config, folder: Path, *, stop_after_search: bool = False) -> Result:
    """Returns `search.json` or `metrics.json`, whichever the job ends with."""
    device = choose_device(config.device)
    goal = folder / (SEARCH if stop_after_search else METRICS)
    if stop_after_search and (config.train.arch or config.train.start_from):
        raise InputError(
            "This config names an architecture to train, so there is nothing to search. Use train."
        )
    with using_threads(config.threads), joined_processes(device) as dist_env, locked(folder, dist_env):
        config = resolved(config, device, dist_env.on_rank0(lambda: stored_config(folder)))
        runtime = Runtime(device, config.precision, dist_env)
        inputs = dist_env.on_rank0(lambda: open_inputs(config.data))
        searched, done = dist_env.on_rank0(lambda: ((folder / SEARCH).exists(), goal.exists()))
        searches = config.train.arch is None and not searched
        limits = (
            [] if done else dist_env.on_rank0(lambda: _check_ahead(config, inputs, runtime, folder, searches))
        )
        dist_env.on_rank0(lambda: claim(folder, config, inputs, describe_hardware(device)))
        if done:
            log.info(f"{folder} is already finished.")
        else:
            data = TrainingSet.join(inputs.sources, config.data.size)
            if searches:
                search(config, data, limits, runtime, folder)
            if not stop_after_search:
                _train(config, inputs, data, runtime, folder)
        dist_env.on_rank0(lambda: _report(folder, goal))
        return dist_env.on_rank0(lambda: read_result(goal))


def _report(folder: Path, result: Path) -> None:
    page, sources = folder / REPORT_FILE, (result, folder / CONFIG_FILE)
    if not page.exists() or page.stat().st_mtime < max(source.stat().st_mtime for source in sources):
        write_page(folder)


def _check_ahead(
    config: Config, inputs: Inputs, runtime: Runtime, folder: Path, searches: bool
) -> list[Limit]:
    """Open now whatever a later stage will need."""
    load_teacher(config, runtime.device)
    if config.evaluation.rerank:
        require_feasible(config.evaluation.rerank, max(len(d.query) + len(d.gallery) for d in inputs.scored))
    source = weights_source(config, folder)
    if isinstance(config.train.arch, Architecture):
        first_network(config.train.arch, 2, config, source)
        _warn_of_broken_limits(config.train.arch, config)
    elif searches and final_space(config).stem.backbone:
        backbone_pieces(final_space(config), config.model.weights)
    return limits_of(config) if searches else []


def _warn_of_broken_limits(arch: Architecture, config: Config) -> None:
    for key, measure in MEASURES.items():
        limit = getattr(config.search, key)
        if limit and (cost := measure(CostTarget(arch, config.data.size))) > limit:
            log.warning(f"search.{key}={limit} binds only a search; this architecture has {cost:,.10g}.")


def _train(config: Config, inputs: Inputs, data: TrainingSet, runtime: Runtime, folder: Path) -> None:
    dist_env, size, given = runtime.dist_env, config.data.size, config.train.arch
    if isinstance(given, Architecture):
        dist_env.on_rank0(lambda: given.save(folder / ARCH_FILE))
    arch = dist_env.on_rank0(lambda: load_architecture(str(folder / ARCH_FILE), "architectures"))
    log.info(f"Training on {len(data.pids):,} images of {data.num_identities} people.")
    network, length = fit(arch, config, data, runtime, folder, weights_source(config, folder))
    dist_env.on_rank0(lambda: save_model(network, size, folder / MODEL_FILE))
    datasets = _score(network, config, inputs, runtime, folder)

    def conclude() -> None:
        target = CostTarget(arch, size)
        latency = write_onnx(network, size, folder / ONNX_FILE)["latency_ms"]
        facts = {"params": count_params(target), "macs": count_macs(target), "latency_ms": latency}
        first = datasets[inputs.scored[0].name]
        write_result(folder / METRICS, first | facts | {"datasets": datasets, "train": length})

    dist_env.on_rank0(conclude)


def _score(network: Network, config: Config, inputs: Inputs, runtime: Runtime, folder: Path) -> Result:
    embedder = embedder_of(network, config.data.size, runtime.device)
    metric, rerank = config.evaluation.metric, config.evaluation.rerank
    datasets: Result = {}
    for dataset in inputs.scored:
        log.info(f"Scoring {dataset.name}.")
        features = features_of(embedder, dataset, runtime.dist_env)
        if runtime.dist_env.is_rank0:
            scores, ranking = scores_of(features, metric, rerank, runtime.device)
            datasets[dataset.name] = scores | {"generated": dataset.generated}
            if dataset is inputs.scored[0]:
                write_result(folder / QUERIES, query_details(dataset, features, ranking, metric))
    return datasets
