"""What each benchmark runs. A contender is set up once, in a process of its own, and then timed in turns."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from reid_nas.arch import Architecture, load_architecture
from reid_nas.bench import baseline
from reid_nas.config import Config
from reid_nas.config_files import Overrides, load_config
from reid_nas.data.dataset import Dataset, identities, labels_of
from reid_nas.data.inputs import open_dataset
from reid_nas.data.training_set import TrainingSet
from reid_nas.jobs.pinning import pinned, with_validation
from reid_nas.models.cost import count_macs
from reid_nas.models.shapes import CostTarget, reference_path
from reid_nas.nas.architect import Architect
from reid_nas.retrieval.embedder import embedder_of
from reid_nas.retrieval.features import Features, read_features
from reid_nas.retrieval.metrics import rank
from reid_nas.spec.plan import Recipe, SupernetRecipe, supernet_recipe, training_recipe
from reid_nas.system.hardware import choose_device
from reid_nas.training.cuda_graph import PLAIN_STEPS, CudaGraphStep
from reid_nas.training.optimisers import Optimisers
from reid_nas.training.runtime import Runtime
from reid_nas.training.trainer import Trainer
from reid_nas.training.trial import Trial, first_network

BASELINE, OURS = "torchreid", "reid-nas"
_EMBEDDED_IMAGES = 500
_DIMENSIONS, _NOISE = 512, 2.35  # about 75 mAP with Market-1501's labels; our ranking's time depends on that


@dataclass
class Turn:
    work: Callable[[], Any]
    warm_ups: int = PLAIN_STEPS + 1
    """On a GPU, the last of them is recorded."""
    repeats: int = 1
    units: int = 1
    """How many of the thing that is reported one call of `work` does."""
    facts: dict[str, float] = field(default_factory=dict)


@dataclass
class Arena:
    data: str
    features_file: str | None
    overrides: Overrides

    def config(self, preset: str, **changes: Any) -> Config:
        config = load_config(
            preset, {key.replace("__", "."): v for key, v in changes.items()} | dict(self.overrides)
        )
        return with_validation(pinned(config, self.device), [])

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.overrides.get("device", "auto"))

    @cached_property
    def dataset(self) -> Dataset:
        return open_dataset(self.data, load_config("cpu", self.overrides).data)

    @cached_property
    def features(self) -> Features:
        if self.features_file:
            return read_features(Path(self.features_file))
        labels, rng = labels_of(self.dataset.query, self.dataset.gallery, False), np.random.default_rng(0)
        people = rng.standard_normal(
            (1 + max(labels.query_pids.max(), labels.gallery_pids.max()), _DIMENSIONS), np.float32
        )
        query, gallery = (
            people[pids] + _NOISE * rng.standard_normal((len(pids), _DIMENSIONS), np.float32)
            for pids in (labels.query_pids, labels.gallery_pids)
        )
        return Features(query, gallery, labels)

    def trainer(self, config: Config, recipe: Recipe, arch: Any) -> Trainer:
        data, runtime = TrainingSet.join([self.dataset], config.data.size), Runtime(self.device)
        network = first_network(Trial(arch, recipe, config.seed), data.num_identities)[0].to(self.device)
        searches = network.choices and isinstance(recipe, SupernetRecipe)
        gates = Architect(network, cast(SupernetRecipe, recipe), runtime, config.seed) if searches else None
        return Trainer(network, data, recipe, runtime, config.seed, gates)


def _stepping(trainer: Trainer) -> Callable[[], Any]:
    steps = itertools.count()
    return lambda: trainer.take_step(next(steps), progress=0.99, annealed=1.0)


def _torchreid_step(arena: Arena, build: Callable[[int], torch.nn.Module]) -> Turn:
    config, crops = arena.config("osnet_ain"), arena.dataset.train
    model = build(len(identities(crops)))
    facts = {"parameters": float(sum(weight.numel() for weight in model.parameters()))}
    return Turn(baseline.training_step(model, crops, config, config.search, arena.device), facts=facts)


def _dense_step(arena: Arena) -> Turn:
    config = arena.config("osnet_ain")
    return Turn(_stepping(arena.trainer(config, supernet_recipe(config), config.model.space)), repeats=2)


def _osnet_ain_step(arena: Arena) -> Turn:
    # With the search's batch size and optimiser, which the baseline has too.
    config, arch = arena.config("osnet_ain"), load_architecture("osnet_ain", "architectures")
    return Turn(_stepping(arena.trainer(config, supernet_recipe(config), arch)), repeats=2)


def _plain_path(arena: Arena, searching: bool = False) -> tuple[Trainer, Architecture, Config]:
    """The `cpu` preset's residual blocks throughout: alone, or as the path that its supernet always draws."""
    config = arena.config("cpu", search__mode="sampled", search__low_resolution=0)
    space = config.model.space
    assert isinstance(space, Architecture)
    arch = space.derive(reference_path(space))
    trainer = (
        arena.trainer(config, supernet_recipe(config), space)
        if searching
        else arena.trainer(config, training_recipe(config), arch)
    )
    if (choices := trainer.network.choices) is not None:
        choices.logits.data = 100 * choices.indicator(reference_path(space))
    return trainer, arch, config


def _sampled_draw(arena: Arena) -> Turn:
    trainer, _, config = _plain_path(arena, searching=True)
    return Turn(_stepping(trainer), repeats=3, units=config.search.draws)


def _cpu_step(arena: Arena, threads: int | None = None) -> Turn:
    torch.set_num_threads(threads or torch.get_num_threads())
    trainer, arch, config = _plain_path(arena)
    # Two operations a multiply-add, and two more products of the same size in the backward pass.
    operations = 6.0 * count_macs(CostTarget(arch, config.data.size)) * len(trainer.batches.at(0)["pid"])
    return Turn(_stepping(trainer), repeats=6, facts={"operations": operations})


def _cpu_batch(arena: Arena) -> Turn:
    trainer, steps = _plain_path(arena)[0], itertools.count()
    batches = trainer.batches
    if trainer.is_recorded:  # and its augmentation with it
        recorded = CudaGraphStep(Optimisers([]), None, arena.device)
        augment = partial(batches.realised, scale=1)
        return Turn(lambda: recorded(augment, batches.drawn(next(steps)), None, 0, False), repeats=50)
    return Turn(lambda: batches.at(next(steps)), repeats=50)


def _peak(arena: Arena, convolve: bool) -> Turn:
    autocast = Runtime(arena.device).autocast(arena.config("cpu").precision)
    maps, kernel = (
        torch.randn(shape, device=arena.device).contiguous(memory_format=torch.channels_last)
        for shape in ((64, 128, 16, 8), (128, 128, 3, 3))
    )
    matrix = torch.randn(1024, 1024, device=arena.device)
    work = autocast(lambda: torch.conv2d(maps, kernel, padding=1) if convolve else matrix @ matrix)  # type: ignore[operator]
    return Turn(
        work, repeats=10, facts={"operations": 2.0 * (maps.numel() * 128 * 9 if convolve else 1024**3)}
    )


def _embedding(arena: Arena, ours: bool) -> Turn:
    crops, size = arena.dataset.gallery[:_EMBEDDED_IMAGES], arena.config("osnet_ain").data.size
    model, facts = baseline.build("osnet_x0_25", 1), {"images": float(len(crops))}
    if not ours:
        return Turn(baseline.embedding(model, crops, size, arena.device), 1, facts=facts)
    embedder = embedder_of(model, size, arena.device)
    return Turn(lambda: embedder([crop.path for crop in crops]), 1, facts=facts)


def _ranking(arena: Arena, ours: bool) -> Turn:
    matrix, labels = baseline.distances(arena.features.query, arena.features.gallery), arena.features.labels
    if ours:
        return Turn(lambda: rank([matrix], labels).scores()["mAP"], 0)
    return Turn(lambda: baseline.mean_average_precision(matrix, labels), 0)


def _reranking(arena: Arena, method: str | None) -> Turn:
    """Each is scored by our ranking, which takes a small part of the time."""
    features = arena.features
    if method:
        return Turn(lambda: features.ranking("cosine", arena.device, method).scores()["mAP"], 0)
    return Turn(
        lambda: rank([baseline.reranked(features.query, features.gallery)], features.labels).scores()["mAP"],
        0,
    )


CASES: dict[str, dict[str, Callable[[Arena], Turn]]] = {
    "search": {
        BASELINE: lambda arena: _torchreid_step(arena, baseline.supernet),
        OURS: _dense_step,
        "sampled draw": _sampled_draw,
        "its path's step": _cpu_step,
    },
    "train": {
        BASELINE: lambda arena: _torchreid_step(
            arena, lambda classes: baseline.build("osnet_ain_x1_0", classes)
        ),
        OURS: _osnet_ain_step,
        "cpu preset": _cpu_step,
        "cpu preset, one thread": lambda arena: _cpu_step(arena, threads=1),
        "cpu preset, data alone": _cpu_batch,
        "convolution": lambda arena: _peak(arena, convolve=True),
        "matrix product": lambda arena: _peak(arena, convolve=False),
    },
    "embed": {BASELINE: lambda arena: _embedding(arena, False), OURS: lambda arena: _embedding(arena, True)},
    "evaluate": {BASELINE: lambda arena: _ranking(arena, False), OURS: lambda arena: _ranking(arena, True)},
    "rerank": {
        BASELINE: lambda arena: _reranking(arena, None),
        OURS: lambda arena: _reranking(arena, "graph"),
        "reid-nas, k-reciprocal": lambda arena: _reranking(arena, "k-reciprocal"),
    },
}
