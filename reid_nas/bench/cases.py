"""Define what each benchmark runs. A contender is set up once in its own process, and then timed."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reid_nas.bench import baseline
from reid_nas.config import Config
from reid_nas.config_files import Overrides, load_config
from reid_nas.data.dataset import Dataset, identities, labels_of
from reid_nas.data.inputs import open_dataset
from reid_nas.data.training_set import TrainingSet
from reid_nas.jobs.resolve import network_of, resolve_config
from reid_nas.models.initialise import new_network
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.retrieval.features import Features, read_features
from reid_nas.retrieval.metrics import rank
from reid_nas.system.hardware import autocast, choose_device
from reid_nas.system.torchreid_parts import losses, optim
from reid_nas.training.cuda_graph import WARM_UP_STEPS
from reid_nas.training.trainer import Runtime, Trainer

TORCHREID, TIMM, OURS = "torchreid", "timm, hand_cut", "reid-nas"
HAND_CUT, UNFROZEN = f"{OURS}, hand_cut", f"{OURS}, hand_cut, nothing frozen"
_EMBEDDED_IMAGES = 500
# Generated features score about 75 mAP with Market-1501's labels. Our ranking's time depends on the score.
_DIMENSIONS, _NOISE = 512, 2.35


@dataclass
class Workload:
    """Holds what a contender does in a turn, which is `repeats` calls of `work`."""

    work: Callable[[], Any]
    warm_ups: int = WARM_UP_STEPS + 1
    """Untimed calls before the first turn. On a GPU, the last of them records the CUDA graph."""
    repeats: int = 1
    facts: dict[str, float] = field(default_factory=dict)


@dataclass
class Setup:
    """Holds the data and the settings that all contenders share."""

    data: str
    features_file: Path | None
    overrides: Overrides

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.overrides.get("device", "auto"))

    @cached_property
    def dataset(self) -> Dataset:
        return open_dataset(self.data, load_config("cpu", self.overrides).data)

    @cached_property
    def features(self) -> Features:
        if self.features_file:
            return read_features(self.features_file)
        labels, rng = labels_of(self.dataset.query, self.dataset.gallery, False), np.random.default_rng(0)
        count = 1 + max(labels.query_pids.max(), labels.gallery_pids.max())
        people = rng.standard_normal((count, _DIMENSIONS), np.float32)
        query, gallery = (
            people[pids] + _NOISE * rng.standard_normal((len(pids), _DIMENSIONS), np.float32)
            for pids in (labels.query_pids, labels.gallery_pids)
        )
        return Features(query, gallery, labels)

    def osnet_ain(self, searches: bool = True) -> Config:
        """Return the config of OSNet-AIN's search, or of its result trained by the same recipe."""
        config = load_config("osnet_ain", {"data.height": 256, "data.width": 128, **self.overrides})
        derived = config.changed(train=dict(config.recipe("search"), arch="osnet_ain"))
        return resolve_config(config if searches else derived, self.device)

    def hand_cut(self, **recipe: Any) -> Config:
        """Return the config of `hand_cut`, with the recipe for pretrained weights. Random ones are timed."""
        config = load_config("cpu", {**self.overrides, "model.weights": "hub"})
        return resolve_config(config.changed(train={"arch": "hand_cut", **recipe}), self.device)


def _our_step(setup: Setup, config: Config, repeats: int) -> Workload:
    arch, steps = network_of(config), itertools.count()
    data = TrainingSet.join([setup.dataset], arch.size)
    network = new_network(arch, data.num_identities, config.init, 0, sampled=config.search.mode == "sampled")
    trainer = Trainer(network.to(setup.device), data, config, Runtime(setup.device))
    return Workload(lambda: trainer.take_step(next(steps), progress=0.99, annealed=1.0), repeats=repeats)


def _torchreid_step(setup: Setup, build: Callable[[int], torch.nn.Module]) -> Workload:
    config, crops, device = setup.osnet_ain(), setup.dataset.train, setup.device
    recipe, classes = config.recipe("search"), len(identities(crops))
    augment = ["random_flip", "color_jitter"]
    model = build(classes).to(device)
    optimiser = optim.build_optimizer(model, "sgd", lr=recipe.lr)
    criterion = losses.CrossEntropyLoss(classes, use_gpu=device.type == "cuda")
    batches = baseline.batches(crops, network_of(config).size, recipe.batch_size, augment, device)
    return Workload(lambda: baseline.training_step(model, optimiser, criterion, next(batches), nullcontext()))


def _timm_step(setup: Setup) -> Workload:
    """Set up a plain PyTorch step. It uses our precision, since that takes only one line there."""
    config, crops, device = setup.hand_cut(), setup.dataset.train, setup.device
    arch, context = network_of(config), autocast(device, config.precision)
    model = baseline.timm_model(arch, len(identities(crops))).to(device)
    optimiser = torch.optim.AdamW(model.parameters())
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    batches = baseline.batches(crops, arch.size, config.train.batch_size, ["random_flip"], device)
    return Workload(
        lambda: baseline.training_step(model, optimiser, criterion, next(batches), context), repeats=5
    )


def _embedding(setup: Setup, ours: bool) -> Workload:
    crops, size = setup.dataset.gallery[:_EMBEDDED_IMAGES], network_of(setup.osnet_ain()).size
    model, facts = baseline.torchreid_model("osnet_x0_25", 1), {"images": float(len(crops))}
    if not ours:
        return Workload(baseline.embedding(model, crops, size, setup.device), 1, facts=facts)
    embedder = embedder_of(model, size, setup.device)
    return Workload(lambda: embedder([crop.path for crop in crops]), 1, facts=facts)


def _ranking(setup: Setup, ours: bool) -> Workload:
    matrix, labels = baseline.distances(setup.features.query, setup.features.gallery), setup.features.labels
    if ours:
        return Workload(lambda: rank([matrix], labels).scores()["mAP"], 0)
    return Workload(lambda: baseline.mean_average_precision(matrix, labels), 0)


def _reranking(setup: Setup, method: str | None) -> Workload:
    """Set up our `method`, or torchreid's for None. Our ranking scores both, in a small part of the time."""
    features = setup.features
    if method:
        return Workload(lambda: features.ranking("cosine", setup.device, method).scores()["mAP"], 0)
    return Workload(
        lambda: rank([baseline.reranked(features.query, features.gallery)], features.labels).scores()["mAP"],
        0,
    )


CASES: dict[str, dict[str, Callable[[Setup], Workload]]] = {
    "search": {
        TORCHREID: partial(_torchreid_step, build=baseline.supernet),
        OURS: lambda setup: _our_step(setup, setup.osnet_ain(), repeats=2),
    },
    "train": {
        TORCHREID: partial(_torchreid_step, build=partial(baseline.torchreid_model, "osnet_ain_x1_0")),
        OURS: lambda setup: _our_step(setup, setup.osnet_ain(searches=False), repeats=2),
        TIMM: _timm_step,
        HAND_CUT: lambda setup: _our_step(setup, setup.hand_cut(), repeats=5),
        UNFROZEN: lambda setup: _our_step(setup, setup.hand_cut(frozen_stem=0.0), repeats=5),
    },
    "embed": {TORCHREID: partial(_embedding, ours=False), OURS: partial(_embedding, ours=True)},
    "evaluate": {TORCHREID: partial(_ranking, ours=False), OURS: partial(_ranking, ours=True)},
    "rerank": {
        TORCHREID: partial(_reranking, method=None),
        OURS: partial(_reranking, method="graph"),
        f"{OURS}, k-reciprocal": partial(_reranking, method="k-reciprocal"),
    },
}
