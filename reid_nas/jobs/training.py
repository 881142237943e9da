"""A run's last part: train its network, score it and export it."""

from pathlib import Path

from reid_nas.data.inputs import Inputs
from reid_nas.data.training_set import TrainingSet
from reid_nas.export.latency import confirmed_latency_ms
from reid_nas.export.writer import write_onnx
from reid_nas.footage.adaptation import adapt_to_site
from reid_nas.footage.labelling import TrackLabeller
from reid_nas.models.file import save_model
from reid_nas.models.shapes import CostTarget
from reid_nas.results import Metrics, Result
from reid_nas.retrieval.embedder import Embedder, embedder_of
from reid_nas.retrieval.scoring import cameras_used, features_of, query_details, scores_of
from reid_nas.run_folder import RunFolder
from reid_nas.spec.plan import Plan
from reid_nas.system.progress import log
from reid_nas.training.runtime import Runtime
from reid_nas.training.trial import Trial, cost_of, run_trial

_NOISE = 0.01
"""Of mAP."""


def train_and_export(plan: Plan, inputs: Inputs, runtime: Runtime, folder: RunFolder) -> None:
    once = runtime.dist_env.on_rank0
    arch = plan.arch or once(folder.read_arch)
    once(lambda: arch.save(folder.arch_file))
    # Everyone rejoins for the final training, unless it is to be validated.
    validated = plan.identities.validation if plan.train.validate_every else ()
    data, validation = TrainingSet.join(inputs.sources, arch.input or plan.size).set_aside(validated)
    kind = "people" if data.spans is None else "tracks" if data.num_identities < len(data.pids) else "crops"
    of_whom = "with no labels" if kind == "crops" else f"of {data.num_identities:,} {kind}"
    log.info(f"Training on {len(data.pids):,} images {of_whom}.")

    start = once(folder.searched_weights) if plan.keep_weights else Path(plan.start) if plan.start else None
    trial = Trial(arch, plan.train, plan.seed, start, plan.start_torchreid, plan.fine_tunes)
    if plan.train.by_camera:
        outcome = adapt_to_site(trial, data, validation, runtime, folder)
    else:
        outcome = run_trial(trial, data, validation, runtime, folder, labeller=TrackLabeller())
    network = outcome.network.cpu()
    once(lambda: save_model(network, data.size, folder.model_file))

    datasets = _score(embedder_of(network, data.size, runtime.device), plan, inputs, runtime, folder)
    before = _scores_before(plan, inputs, runtime)

    def conclude() -> None:
        measured = write_onnx(network, data.size, folder.onnx_file)["latency_ms"]
        metrics: Metrics = {
            **cost_of(arch, data.size),
            "latency_ms": confirmed_latency_ms(CostTarget(arch, data.size), measured),
            "datasets": datasets,
            "train": outcome.length,
            "warnings": [*inputs.warnings, *_losses(before, datasets)],
        }
        if outcome.validation:
            metrics["validation"] = outcome.validation
        if before:
            metrics["before"] = before
        if plan.train.by_camera:
            metrics["site"] = vars(network.site) | {"cameras": list(network.site.cameras)}
        folder.metrics.write(next(iter(datasets.values()), {}) | metrics)  # type: ignore[arg-type]

    once(conclude)


def _score(
    embedder: Embedder, plan: Plan, inputs: Inputs, runtime: Runtime, folder: RunFolder | None
) -> Result:
    """By dataset, on rank 0. `folder` gets what the report shows of the first."""
    options, datasets = plan.evaluation, Result()
    for dataset in inputs.scored:
        log.info(f"Scoring {dataset.name}{'' if folder else ' with the model as it was'}.")
        features = features_of(embedder, dataset, runtime.dist_env, options.min_gap_seconds)
        if runtime.dist_env.is_rank0:
            scores, ranking = scores_of(
                features, options.metric, options.rerank if folder else None, runtime.device
            )
            datasets[dataset.name] = (
                scores | cameras_used(embedder, dataset) | {"generated": dataset.generated}
            )
            if folder and dataset is inputs.scored[0]:
                folder.queries.write(query_details(dataset, features, ranking, options.metric))
    return datasets


def _scores_before(plan: Plan, inputs: Inputs, runtime: Runtime) -> Result:
    """Empty unless a model is fine-tuned. A run that has begun can do without that file."""
    if not (plan.fine_tunes and plan.start and runtime.dist_env.on_rank0(Path(plan.start).exists)):
        return {}
    torchreid = plan.start_torchreid
    embedder = Embedder.load(
        plan.start, device=runtime.device.type, torchreid=torchreid, size=plan.size if torchreid else None
    )
    return _score(embedder, plan, inputs, runtime, None)


def _losses(before: Result, after: Result) -> list[str]:
    found = [
        f"{name}: training lowered mAP from {100 * scores['mAP']:.1f} to {100 * after[name]['mAP']:.1f}. "
        "To keep more of what the model knew, lower train.lr or add its old data with --data."
        for name, scores in before.items()
        if after[name]["mAP"] < scores["mAP"] - _NOISE
    ]
    for warning in found:
        log.warning(warning)
    return found
