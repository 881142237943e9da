"""Finds the keys that a user gave and that would have no effect.

Such a key gives a warning where the result is still the right one, and otherwise an error.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from reid_nas.arch import SWITCH, Architecture
from reid_nas.config import LENGTH_KEYS, Config, LatencyConfig, Stage
from reid_nas.config_files import Overrides, dotted, load_config
from reid_nas.data.dataset import Dataset
from reid_nas.data.inputs import Inputs
from reid_nas.jobs.resolve import judging_sources
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.hardware import using_threads
from reid_nas.system.progress import log

Locations = PathLike | Sequence[PathLike]

_OPENING_DATA = ("data.test_share", "data.split_seed", "data.same_camera", "data.distractors", "data.labels")
_READING_IMAGES = ("threads", "data.skip_unreadable")
_INPUT_SIZE = ("data.height", "data.width")
_EMBEDDING = ("device", *_READING_IMAGES, *_INPUT_SIZE)
_RANKING = ("evaluation.metric", "evaluation.rerank")
TIMING_KEYS = tuple(f"latency.{key}" for key in LatencyConfig.model_fields)
KEYS_OF_COMMAND = {
    "evaluate": (*_EMBEDDING, *_OPENING_DATA, *_RANKING, "evaluation.min_gap_seconds", *TIMING_KEYS),
    "evaluate --features": ("threads", "device", "data.same_camera", *_RANKING),
    "embed": _EMBEDDING,
    "query": (*_EMBEDDING, "evaluation.metric"),
    "link": (*_EMBEDDING, "data.labels"),
    "export": ("threads", *_INPUT_SIZE, *TIMING_KEYS),
    "export --int8": (*_READING_IMAGES, *_INPUT_SIZE, *_OPENING_DATA, *TIMING_KEYS),
    "data": ("threads", *_OPENING_DATA, "evaluation.min_gap_seconds"),
}
"""The keys that each command reads, for the commands that train nothing."""


class Unused(NamedTuple):
    """Keys that have no effect, and why."""

    keys: Sequence[str]
    """Whole keys, or sections with their dot."""
    reason: str
    refused: bool = False
    """Whether giving one is an error."""


def listed(locations: Locations) -> list[str]:
    """Return one path or several as a list of strings."""
    return [
        os.fspath(one) for one in ([locations] if isinstance(locations, str | os.PathLike) else locations)
    ]


def check_unused_keys(given: Iterable[str], unused: Iterable[Unused]) -> None:
    """Warn of each given key that has no effect, or refuse it, with the first reason that applies."""
    left = list(given)
    for keys, reason, refused in sorted(unused, key=lambda one: not one.refused):
        sections = tuple(key for key in keys if key.endswith("."))
        if found := [key for key in left if key in keys or key.startswith(sections)]:
            message = f"{', '.join(found)} {'has' if len(found) == 1 else 'have'} no effect: {reason}"
            if refused:
                raise InputError(message)
            log.warning(message)
            left = [key for key in left if key not in found]


@contextmanager
def model_settings(command: str, overrides: Overrides | None) -> Iterator[Config]:
    """Yield the config of a job that trains nothing, with its thread count in force.

    A key that another such command reads gives a warning. Any other key is refused.
    """
    settings, given, own = load_config("cpu", overrides), dotted(overrides or {}), KEYS_OF_COMMAND[command]
    known = {key for keys in KEYS_OF_COMMAND.values() for key in keys}
    reason = f"`{command}` reads only {', '.join(own)}."
    check_unused_keys(
        given, [Unused([*given.keys() - known], reason, refused=True), Unused([*known - {*own}], reason)]
    )
    with using_threads(settings.threads):
        yield settings


def unused_in_data(datasets: Sequence[Dataset], draws_identities: bool = False) -> Iterator[Unused]:
    """Yield the keys that these datasets give no use."""
    if not any(dataset.needs_split for dataset in datasets):
        keys = ["data.test_share"] + ([] if draws_identities else ["data.split_seed"])
        yield Unused(keys, "the data has a split of its own.")
    if not any((dataset.root / "images").is_dir() for dataset in datasets):
        yield Unused(["data.distractors"], "the data has no folder 'images'.")
    if all(crop.seconds is None for dataset in datasets for crop in dataset.crops):
        yield Unused(["evaluation.min_gap_seconds"], "the images have no times.")


def unused_in_splits(asked: Config, inputs: Inputs, draws_identities: bool) -> Iterator[Unused]:
    """Yield the keys that a run's datasets give no use."""
    has_folds = bool(asked.starts.models)
    if has_folds and not inputs.sources[0].query:
        reason = "no test split is drawn from so few people. To keep one, lower starts.people."
        yield Unused(["data.test_share"], reason)
    yield from unused_in_data(inputs.all, draws_identities or has_folds)
    has_own = any(source.validation for source in judging_sources(asked, inputs.sources))
    if has_own and asked.data.validation not in ("auto", 0):
        yield Unused(["data.validation"], "the dataset's own validation split is used.")


def unused_in_training(config: Config, arch: Architecture, device: str) -> Iterator[Unused]:
    """Yield the keys that have no effect on training `arch`, which may be a space."""
    loss, init, stem = config.loss, config.init, arch.stem
    uses_std = {init.method, init.output_method} & {
        "normal",
        "scaled_normal",
        "single_residual_scaled_normal",
    }
    rules = [
        (not config.original, ["loss.distill"], "no loss.teacher is given."),
        (
            all(SWITCH not in cell.operation for _, cell in arch.cells()),
            ["loss.balance"],
            "there is no switch.",
        ),
        (not loss.triplet, ["loss.triplet_metric"], "loss.triplet is 0."),
        (not init.mup, ["init.mup_scale", "init.mup_base_width"], "init.mup is false."),
        (not uses_std, ["init.std"], "only the `normal` initialisers and their scaled forms read it."),
        (
            not stem.has_backbone,
            ["model.weights", *_of_both("backbone_lr_ratio", "frozen")],
            "there is no backbone.",
        ),
        (stem.has_backbone, ["init.branch_scale"], "a branch in a backbone begins at 0."),
        (
            not stem.has_blocks,
            _of_both("frozen_stem", "keep_norms"),
            "the network is not made of pretrained blocks.",
        ),
        (not stem.has_blocks or not config.train.frozen_stem, ["train.fold_stem"], "no stem is frozen."),
        (config.starts_at_random, ["train.frozen_stem"], "random weights are never frozen."),
        (not stem.has_own_stages, _of_both("layer_decay"), "the network has no whole timm model."),
        (
            config.train.adapt or not any(head.ends_in_projection for head in arch.heads),
            ["train.refit_projection"],
            "`adapt` refits nothing." if config.train.adapt else "no head ends in a linear layer.",
        ),
        (config.augment.pad, ["augment.shift"], "augment.pad takes its place."),
        (not config.augment.erase, ["augment.erase_area"], "augment.erase is 0."),
        (device != "cuda", ["cuda_graph"], "this run is not on a CUDA device."),
    ]
    yield from (Unused(keys, reason) for applies, keys, reason in rules if applies)
    yield from _unused_in_recipe("train", config)
    if not stem.has_backbone and config.model.weights not in ("hub", "none"):
        yield Unused(["model.weights"], "the network has no backbone, and trains from scratch.", refused=True)


def _of_both(*keys: str) -> list[str]:
    return [f"{stage}.{key}" for stage in ("search", "train") for key in keys]


def _unused_in_recipe(stage: Stage, config: Config) -> Iterator[Unused]:
    recipe = config.recipe(stage)
    if recipe.schedule != "step":
        yield Unused([f"{stage}.gamma", f"{stage}.milestones"], f"{stage}.schedule is not `step`.")
    elif not recipe.milestones:
        yield Unused([f"{stage}.gamma"], f"{stage}.milestones is empty.")
    uses = {
        "adamw_lr_ratio": recipe.optimizer == "muon",
        "keep_norms": recipe.optimizer == "muon",
        "nesterov": recipe.optimizer == "sgd" and recipe.momentum > 0,
        "beta2": recipe.optimizer != "sgd",
    }
    yield Unused([f"{stage}.{key}" for key in uses if not uses[key]], f"the optimizer is {recipe.optimizer}.")


def unused_in_run(config: Config, arch: Architecture, device: str, trains: bool) -> Iterator[Unused]:
    """Yield the keys that have no effect on `run` or `train`, or with `trains` false, on `search`."""
    train, search = config.train, config.search
    if train.arch:
        yield Unused(["search.", "model.space", "model.without", "data.holdout"], "nothing is searched.")
        if train.validate_every == 0:
            yield Unused(["data.validation"], "train.validate_every is 0, so everyone is trained on.")
    else:
        yield from _unused_in_recipe("search", config)
        if search.lmda_decay_step == -1:
            yield Unused(["search.min_lmda", "search.lmda_decay_rate"], "the temperature is fixed.")
        if search.objective == "train":
            yield Unused(["data.holdout"], "search.objective is `train`.")
    if train.start_from or train.inherit:
        drawn = ["init.method", "init.output_method", "init.std", "init.branch_scale", "init.mup_scale"]
        yield Unused([*drawn, "model.weights"], "the first weights come from the given model.")
    if train.adapt and train.accumulate > 1:
        reason = "`adapt` normalises each camera's share of a whole batch. Lower train.batch_size instead."
        yield Unused(["train.accumulate"], reason, refused=True)
    if config.starts.models:
        yield Unused(["loss.teacher"], "the models of --from teach. Give it as one of them.", refused=True)
    else:
        yield Unused(["starts."], "there is no model to improve on. Use `run --from`.")
    if not train.start_from:
        keys = ["train.adapt", "train.from_torchreid"] + ["train.keep_start"] * (not config.starts.models)
        yield Unused(keys, "there is no model to start from. Use --from, or `adapt`.", refused=train.adapt)
    if not trains:
        later = [] if search.max_cost else [*LENGTH_KEYS[:2]]  # the training's length sets the cost limit
        later += ["schedule", "milestones", "gamma", "low_resolution", "validate_every", "refit_projection"]
        keys = [*(f"train.{key}" for key in later), "evaluation.", "compile"]
        yield Unused(keys, "`search` stops before the training. They are kept in config.yaml for it.")
    yield from unused_in_training(config, arch, device)
