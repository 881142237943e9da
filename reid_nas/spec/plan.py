"""A config is a request, and a plan is the answer: all that a run will do, with nothing left as `auto`."""

from typing import Any, Literal, TypeVar

from reid_nas.arch import Architecture
from reid_nas.config import (
    AugmentConfig,
    Config,
    EvaluationConfig,
    InitConfig,
    LossConfig,
    StageConfig,
    SupernetConfig,
)
from reid_nas.preprocessing import Size
from reid_nas.spec.budget import augmentation_for
from reid_nas.spec.space import ShapeSpace
from reid_nas.system.parsing import Frozen

PLAN_VERSION = 1
FREE_TO_CHANGE = ("accumulate", "recompute", "compile", "cuda_graph", "checkpoint_seconds")
"""The parts of a recipe that a continued run may set anew, as to outlive a lack of memory."""


class Recipe(StageConfig):
    """All that decides how a network is trained, its length included."""

    validate_every: float
    backbone_lr_ratio: float = 1.0
    layer_decay: float = 1.0
    augment: AugmentConfig
    loss: LossConfig
    init: InitConfig
    weights: str
    precision: Literal["fp32", "bf16", "fp16"]
    compile: bool
    cuda_graph: bool
    checkpoint_seconds: float
    by_camera: bool = False
    """Whether BatchNorm takes each camera's images alone."""

    @property
    def stage(self) -> str:
        """The config section that it comes from, which also names its curves and checkpoints."""
        return "train"


class SupernetRecipe(Recipe, SupernetConfig):
    mc_iter: int
    time_weight: float
    lmda_decay_step: int | None  # type: ignore[assignment]
    """None spreads the decays over the search."""

    @property
    def stage(self) -> str:
        return "search"


class Identities(Frozen):
    """Those with a role of their own, as `<source's number>/<label>`. The rest teach the weights."""

    logits: tuple[str, ...] = ()
    validation: tuple[str, ...] = ()


class SearchPlan(Frozen):
    space: Architecture
    final_space: Architecture
    """The space at the width and in the towers at which its result is trained, and so limited."""
    recipe: SupernetRecipe


class TrialsPlan(Frozen):
    space: ShapeSpace
    limits: dict[str, float]
    """On `params`, `macs`, `latency_ms` and `training_seconds`."""
    minutes: float | None
    trials: int | None
    """None: as many as the minutes buy."""
    trial_steps: int | None
    """None: what suits the minutes, which shows only once a step has been timed."""
    workers: int
    survey: str | None
    recipe: Recipe
    supernet: SupernetRecipe | None


class Plan(Frozen):
    version: int = PLAN_VERSION
    seed: int
    size: Size
    identities: Identities
    search: SearchPlan | None
    trials: TrialsPlan | None
    arch: Architecture | None
    """What is trained, unless a search decides it."""
    start: str | None
    """A model or a supernet that gives the first weights."""
    start_torchreid: str | None = None
    """Its architecture, if it is a torchreid checkpoint."""
    fine_tunes: bool = False
    """Whether it is a finished model, whose features are worth keeping."""
    keep_weights: bool
    """Whether the search's own weights are the first."""
    train: Recipe
    evaluation: EvaluationConfig


def training_recipe(config: Config) -> Recipe:
    """Of a config that `pinned` has settled."""
    own = config.train.model_dump(include=set(StageConfig.model_fields))
    return Recipe.model_validate(own | _shared(config, config.train) | {"by_camera": config.train.adapt})


def supernet_recipe(config: Config) -> SupernetRecipe:
    search = config.search
    own = search.model_dump(include=set(SupernetConfig.model_fields)) | {
        "mc_iter": search.draws,
        "average_draws": search.average_draws or search.mode == "sampled",
        "lmda_decay_step": None if search.lmda_decay_step == "auto" else search.lmda_decay_step,
    }
    untaught = config.loss.model_copy(update={"teacher": None})
    return SupernetRecipe.model_validate(own | _shared(config, search) | {"loss": untaught, "compile": False})


def _shared(config: Config, stage: StageConfig) -> dict[str, Any]:
    return config.model_dump(include={"loss", "init", "precision", "compile", "cuda_graph"}) | {
        "augment": augmentation_for(config.augment, stage),
        "weights": config.model.weights,
        "checkpoint_seconds": config.checkpoint.seconds,
    }


RecipeT = TypeVar("RecipeT", bound=Recipe)


def _continued_recipe(stored: RecipeT, fresh: Recipe) -> RecipeT:
    return stored.model_copy(update={key: getattr(fresh, key) for key in FREE_TO_CHANGE})


def continued(stored: Plan, fresh: Plan, training_has_begun: bool) -> Plan:
    """What has begun keeps its stored plan, whatever a later release would make of the same config."""
    search = stored.search
    if search and fresh.search:
        search = search.model_copy(update={"recipe": _continued_recipe(search.recipe, fresh.search.recipe)})
    trials = stored.trials
    if trials and fresh.trials:
        recipe = _continued_recipe(trials.recipe, fresh.trials.recipe)
        trials = trials.model_copy(update={"workers": fresh.trials.workers, "recipe": recipe})
    train = _continued_recipe(stored.train, fresh.train) if training_has_begun else fresh.train
    return fresh.model_copy(
        update={"identities": stored.identities, "search": search, "trials": trials, "train": train}
    )
