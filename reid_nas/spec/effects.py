"""Which keys take effect where. A key that a user gave either does, or is named.

It is a warning where the result is still the right one, and an error where it is not what was asked for.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reid_nas.arch import SWITCH, Architecture
from reid_nas.config import LENGTH_KEYS, LIMIT_KEYS, Config, SearchConfig, StageConfig, SupernetConfig
from reid_nas.spec.budget import FEWEST_TRIALS_FOR_A_SUPERNET
from reid_nas.spec.space import ShapeSpace
from reid_nas.system.errors import InputError

log = logging.getLogger("reid_nas")

_OPENING_DATA = ("data.test_share", "data.split_seed", "data.same_camera", "data.distractors", "data.labels")
_READING_IMAGES = ("threads", "data.skip_unreadable")
_INPUT_SIZE = ("data.height", "data.width")
_EMBEDDING = ("device", *_READING_IMAGES, *_INPUT_SIZE)
KEYS_OF_COMMAND = {
    "evaluate": (
        *_EMBEDDING,
        *_OPENING_DATA,
        "evaluation.metric",
        "evaluation.rerank",
        "evaluation.min_gap_seconds",
    ),
    "evaluate --features": (
        "threads",
        "device",
        "data.same_camera",
        "evaluation.metric",
        "evaluation.rerank",
    ),
    "embed": _EMBEDDING,
    "query": (*_EMBEDDING, "evaluation.metric"),
    "link": (*_EMBEDDING, "data.labels"),
    "export": ("threads", *_INPUT_SIZE),
    "export --int8": (*_READING_IMAGES, *_INPUT_SIZE, *_OPENING_DATA),
    "data": ("threads", *_OPENING_DATA),
}
"""For the commands that train nothing."""


class Idle(NamedTuple):
    keys: Sequence[str]
    """Whole keys, or sections with their dot."""
    reason: str
    refused: bool = False


def name_idle_keys(given: Iterable[str], idle: Iterable[Idle]) -> None:
    left = list(given)
    for keys, reason, refused in sorted(idle, key=lambda one: not one.refused):
        sections = tuple(key for key in keys if key.endswith("."))
        if found := [key for key in left if key in keys or key.startswith(sections)]:
            message = f"{', '.join(found)} {'has' if len(found) == 1 else 'have'} no effect: {reason}"
            if refused:
                raise InputError(message)
            log.warning(message)
            left = [key for key in left if key not in found]


def idle_in_command(command: str, given: Iterable[str]) -> Iterator[Idle]:
    """A key of a sister command is a slip that does no harm. Any other asks for what cannot be had here."""
    own, known = KEYS_OF_COMMAND[command], {key for keys in KEYS_OF_COMMAND.values() for key in keys}
    reason = f"`{command}` reads only {', '.join(own)}."
    yield Idle([key for key in given if key not in known], reason, refused=True)
    yield Idle([key for key in known if key not in own], reason)


def idle_in_training(config: Config, arch: Architecture | ShapeSpace, device: str) -> Iterator[Idle]:
    """`arch` is the space or the architecture that is trained."""
    loss, init = config.loss, config.init
    yield from _idle_in_stage("train", config.train)
    if loss.teacher is None:
        yield Idle(["loss.distill", "loss.teacher_torchreid"], "no loss.teacher is given.")
    if not any(SWITCH in cell.operation for stage in arch.stages for cell in stage.cells):
        yield Idle(["loss.balance"], "the network has no switch.")
    if not init.mup:
        yield Idle(["init.mup_scale", "init.mup_base_width"], "init.mup is false.")
    if not {init.method, init.output_method} & {"normal", "scaled_normal", "single_residual_scaled_normal"}:
        yield Idle(["init.std"], "only the `normal` initialisers and their scaled forms read it.")
    if not arch.stem.backbone:
        reason = (
            "the network has no backbone, so it would train from scratch. "
            "Use --backbone, or --config pretrained."
        )
        asked = config.model.backbone or config.model.weights not in ("hub", "none")
        yield Idle(["model.backbone", "model.weights"], reason, refused=bool(asked))
        yield Idle(_in_both_stages("backbone_lr_ratio", "frozen"), "the network has no backbone.")
    if "timm" not in (arch.stem.kind if isinstance(arch, ShapeSpace) else [arch.stem.kind]):
        yield Idle(_in_both_stages("layer_decay"), "the network has no whole timm model.")
    if not config.train.backbone:
        yield Idle(["model.part_branch"], "no --backbone is given.")
    if not loss.triplet:
        yield Idle(["loss.triplet_metric"], "loss.triplet is 0.")
    if config.augment.pad:
        yield Idle(["augment.shift"], "augment.pad takes its place.")
    if config.augment.erase == 0:
        yield Idle(["augment.erase_area"], "augment.erase is 0.")
    if device != "cuda":
        yield Idle(["cuda_graph"], "this run is not on a CUDA device.")


def _in_both_stages(*keys: str) -> list[str]:
    return [f"{stage}.{key}" for stage in ("search", "train") for key in keys]


def idle_in_run(config: Config, arch: Architecture | ShapeSpace, device: str, trains: bool) -> Iterator[Idle]:
    """Of `run` and `train`, or with `trains` false, of `search`."""
    train, search = config.train, config.search
    if train.is_given:
        limits = [f"search.{key}" for key in LIMIT_KEYS]
        others = [f"search.{key}" for key in SearchConfig.model_fields if f"search.{key}" not in limits]
        yield Idle([*others, "model.space", "data.holdout", "train.keep_weights"], "nothing is searched.")
        if train.validate_every == 0:
            yield Idle(["data.validation"], "train.validate_every is 0, so everyone is trained on.")
    elif isinstance(arch, ShapeSpace):
        yield from _idle_in_trials(config)
    else:
        of_trials = SearchConfig.model_fields.keys() - {*SupernetConfig.model_fields, "strategy"}
        yield Idle([f"search.{key}" for key in of_trials], "search.strategy is not `trials`.")
        yield from _idle_in_supernet(config)
        if train.widen != 1 or train.towers not in (1, "auto"):
            yield Idle(["train.keep_weights"], "a network with more width or towers starts afresh.")
    if train.start_from or train.inherit:
        drawn = ["init.method", "init.output_method", "init.std", "init.branch_scale", "init.mup_scale"]
        yield Idle([*drawn, "model.weights"], "the first weights come from the given model.")
    if train.adapt:
        reason = "`adapt` normalises each camera's share of a whole batch. Lower train.batch_size instead."
        yield Idle(["train.accumulate"], reason, refused=train.accumulate > 1)
    if not train.start_from:
        reason = "there is no model to start from. Use --from, or `adapt`."
        yield Idle(["train.adapt"], reason, refused=train.adapt)
        yield Idle(["train.from_torchreid"], reason, refused=bool(train.from_torchreid))
    if not trains:
        sizing = ("minutes", "widen", "towers") if search.time_weight == "auto" else ("widen", "towers")
        later = [f"train.{key}" for key in type(train).model_fields if key not in sizing]
        later += ["loss.teacher", "loss.teacher_torchreid", "loss.distill"]
        if isinstance(arch, ShapeSpace):  # trials follow the training's recipe
            later = ["train.steps", "train.epochs", "train.validate_every", "train.keep_weights"]
        later += ["evaluation.", "compile"]
        yield Idle(later, "`search` stops before the training. They are kept in config.yaml for it.")
    yield from idle_in_training(config, arch, device)


def _idle_in_trials(config: Config) -> Iterator[Idle]:
    search = config.search
    resized = config.train.widen != 1 or config.train.towers not in (1, "auto")
    yield Idle(
        ["train.widen", "train.towers"], "trials choose the size. List it in the space.", refused=resized
    )
    yield Idle(["search.time_weight"], "trials are bounded by limits instead.")
    if "auto" not in (search.trials, search.trial_steps):
        yield Idle(
            [f"search.{key}" for key in LENGTH_KEYS], "search.trials and search.trial_steps set the length."
        )
    if search.supernet and (search.trials == "auto" or search.trials >= FEWEST_TRIALS_FOR_A_SUPERNET):
        yield from _idle_in_supernet(config)
    else:
        shared = (*LENGTH_KEYS, *LIMIT_KEYS)
        own = [f"search.{key}" for key in SupernetConfig.model_fields if key not in shared]
        yield Idle([*own, "data.holdout"], "no supernet is trained, and trials follow the `train` keys.")


def _idle_in_supernet(config: Config) -> Iterator[Idle]:
    search = config.search
    yield from _idle_in_stage("search", search)
    if search.fixed_lmda or search.lmda_decay_step == -1:
        decay = ["search.min_lmda", "search.lmda_decay_rate", *["search.lmda_decay_step"] * search.fixed_lmda]
        yield Idle(decay, "the temperature is fixed.")
    if search.mode == "sampled" or search.draws == 1:
        yield Idle(["search.average_draws"], "only several dense draws can have a step each.")
    if search.objective == "train" or config.data.holdout == 0:
        yield Idle(["search.restyle"], "the logits do not learn from held-out identities.")


def _idle_in_stage(name: str, stage: StageConfig) -> Iterator[Idle]:
    if stage.schedule != "step":
        yield Idle([f"{name}.gamma", f"{name}.milestones"], f"{name}.schedule is not `step`.")
    elif not stage.milestones:
        yield Idle([f"{name}.gamma"], f"{name}.milestones is empty.")
    uses = {
        "adamw_lr_ratio": stage.optimizer == "muon",
        "nesterov": stage.optimizer == "sgd" and stage.momentum > 0,
        "beta2": stage.optimizer != "sgd",
    }
    yield Idle([f"{name}.{key}" for key in uses if not uses[key]], f"{name}.optimizer is {stage.optimizer}.")
