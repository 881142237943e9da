"""Every setting, at the value that presets build on. docs/configuration.md is generated from here."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from reid_nas.arch import MAX_SIDE, Architecture, Side
from reid_nas.migrate import CONFIG_VERSION
from reid_nas.system.errors import did_you_mean
from reid_nas.system.parsing import Frozen, validate

LENGTH_KEYS = ("epochs", "steps", "minutes")
LIMIT_KEYS = ("max_params", "max_macs", "max_latency_ms")

Stage = Literal["search", "train"]
Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=10**9)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Locations = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v or ())]
InitMethod = Literal[
    "kaiming",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "scaled_normal",
    "single_residual_scaled_normal",
    "orthogonal",
    "scaled_orthogonal",
    "xavier_uniform",
    "xavier_normal",
    "wang_init",
    "small_init",
]


def _key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class DataConfig(Frozen):
    sources: Locations = _key((), "Datasets joined for training; `--data` sets this.")
    targets: Locations = _key((), "Datasets that are only scored; `--target` sets this.")
    height: Side | None = _key(None, "Height of the network's input. Unset, it is searched, or the model's.")
    width: Side | None = _key(None, "Width of the network's input, likewise.")
    holdout: Share = _key(0.1, "Share of training identities that are held out for `search.objective`.")
    validation: Share | Auto = _key(
        "auto",
        "Share of training identities that score a search's finalists; `auto` is 0.1 from 20 people up. "
        "A dataset's own validation split takes its place.",
    )
    test_share: float = _key(0.3, "Share of people tested, where the data has no split.", gt=0, lt=1)
    split_seed: Seed = _key(0, "Seed of the splits; apart from `seed`, so that runs stay comparable.")
    labels: Literal["people", "camera"] = _key(
        "people", "An identity means one person everywhere, or as a track does, only within its `camera`."
    )
    same_camera: bool = _key(False, "Count matches from the query's own camera.")
    skip_unreadable: bool = _key(False, "Leave out unreadable images instead of stopping.")
    distractors: bool = _key(False, "Add Market-1501's `images` folder to the gallery.")
    combine_all: bool = _key(False, "Also train on the sources' query and gallery images.")

    def size_or(self, usual: tuple[int, int]) -> tuple[int, int]:
        return self.height or usual[0], self.width or usual[1]


class ModelConfig(Frozen):
    space: Architecture | str = _key("mobile", "A shipped space's name, a file, or a space itself.")
    without: Names = _key(
        (),
        "Candidates to leave out of the space, such as `switch`. `attention` and `norm` mean all of a kind.",
    )
    width: Positive = _key(1.0, "Multiplies the widths of a space or an `--arch` that has no backbone.")
    backbone: str | None = _key(None, "The timm model or OSNet to start from; `--backbone` sets this.")
    weights: str = _key("hub", "The backbone's weights: `hub` (timm's download), `none`, or a file.")


class InitConfig(Frozen):
    method: InitMethod = _key("kaiming", "Initialiser of ordinary layers.")
    output_method: InitMethod = _key("kaiming", "Initialiser of the projections that write into a residual.")
    std: Positive = _key(0.02, "Deviation of `normal` and its scaled forms.")
    branch_scale: float = _key(
        0.2, "First scale of a cell's branch. At 1, a young branch loses to a skip.", ge=0
    )
    mup: bool = _key(False, "Scale initialisation and learning rates with the width, as µP does.")
    mup_scale: Positive = _key(1.0, "With µP, multiplies the initial weights.")
    mup_base_width: Count = _key(32, "With µP, the stem width at which nothing is rescaled.")


class AugmentConfig(Frozen):
    flip: Fraction = _key(0.5, "Probability of a mirror image.")
    shift: float = _key(0.0625, "Largest shift, as a share of each side.", ge=0, le=0.4)
    warp: Fraction = _key(0.0, "Probability of a small zoom, stretch and tilt, as a detector's boxes have.")
    erase: Fraction = _key(0.2, "Probability of blanking a box. Longer trainings want more.")
    erase_area: float = _key(0.3, "Largest share of the image that the box covers.", ge=0.02, le=1)
    pad: int = _key(
        0, "Pixels of black padding before a random crop, in place of `shift`.", ge=0, le=MAX_SIDE
    )
    cameras: Fraction = _key(
        0.0, "Probability of a made-up camera: another gamma, contrast, brightness and colour cast."
    )
    brightness: Fraction = _key(0.0, "Largest relative change of brightness.")
    contrast: Fraction = _key(0.0, "Largest relative change of contrast.")
    saturation: Fraction = _key(0.0, "Largest relative change of saturation.")
    tint: Fraction = _key(0.0, "Largest relative change of each colour channel.")


class LossConfig(Frozen):
    label_smooth: bool = _key(True, "Smooth the cross-entropy's labels by 0.1.")
    retrieval: float = _key(1.0, "Weight of the contrastive loss on matches from other cameras.", ge=0)
    triplet: float = _key(0.0, "Weight of the triplet loss, whose margin is 0.3.", ge=0)
    triplet_metric: Literal["cosine", "euclidean"] = _key(
        "cosine",
        "The triplet loss takes `cosine`s of the features, or `euclidean` distances before the BNNeck.",
    )
    extra: dict[str, Annotated[float, Field(ge=0)]] = _key(
        {}, "The weight of each loss from `register_loss`, by its name. One that is not listed has 1."
    )
    balance: float = _key(0.01, "Weight of the switch gates' balance loss.", ge=0)
    teacher: str | None = _key(
        None, "A model that teaches. `#NAME` after it gives its --input or --torchreid."
    )
    distill: Annotated[float, Field(ge=0)] | Auto = _key(
        "auto", "The teacher's weight; `auto` is 0.5 if all the crops are bare, and otherwise 0.3."
    )


class Length(Frozen):
    epochs: Count | None = _key(None, "Length in epochs. Of the three lengths, the one set last wins.")
    steps: Count | None = _key(None, "Length in batches.")
    minutes: Positive | None = _key(None, "Length in minutes.")

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if sum(getattr(self, key) is not None for key in LENGTH_KEYS) != 1:
            raise ValueError("give its length in one of epochs, steps and minutes")
        return self


class Recipe(Length):
    """How the weights learn: the batches, the optimiser and the schedule."""

    batch_size: int = _key(64, "Images in a step, over all processes together.", ge=2, le=65_536)
    instances: Count = _key(4, "Images of each person in a batch; 1 shuffles freely.")
    optimizer: Literal["muon", "adamw", "adam", "amsgrad", "sgd", "rmsprop"] = _key(
        "muon", "`muon` leaves vectors and read-outs to AdamW."
    )
    lr: Positive = _key(0.04, "Peak learning rate.")
    adamw_lr_ratio: Positive = _key(0.25, "With `muon`, AdamW's learning rate as a share of `lr`.")
    backbone_lr_ratio: Positive | Auto = _key(
        "auto",
        "A backbone's learning rate as a share of `lr`; `auto` is 0.5, or 0.1 for a transformer or ConvNeXt.",
    )
    layer_decay: Annotated[float, Field(gt=0, le=1)] | Auto = _key(
        "auto",
        "Each layer of a whole backbone has this share of the next one's rate; "
        "`auto` is 0.85 for a transformer or ConvNeXt, else 1.",
    )
    frozen: Fraction = _key(0.0, "Share of the training during which a backbone's weights stay as they are.")
    frozen_stem: Fraction = _key(
        1.0, "The same for its layers down to a quarter of the image's size, which cost much of a step."
    )
    weight_decay: float = _key(0.1, "Decoupled with `muon` and `adamw`, and L2 otherwise.", ge=0)
    keep_norms: bool = _key(
        True, "With `muon`, each pretrained block's matrices keep their norms. Decay would shrink them away."
    )
    momentum: Share = _key(0.9, "Momentum, or Adam's first beta.")
    beta2: Share = _key(0.999, "Adam's second beta, or RMSprop's alpha.")
    nesterov: bool = _key(False, "Nesterov momentum for `sgd`.")
    schedule: Literal["linear", "cosine", "step"] = _key("linear", "How the learning rate falls.")
    warmup: Share = _key(0.05, "Share of the training over which the learning rate rises.")
    milestones: tuple[Count, ...] = _key(
        (), "With `step`, the epochs at which the rate falls.", max_length=10_000
    )
    gamma: Positive = _key(0.1, "With `step`, the factor by which it falls.")
    low_resolution: Fraction = _key(0.0, "Share of the training at 1/2, then 3/4, of the resolution.")
    validate_every: Fraction | Auto = _key(
        "auto",
        "Share of the training between validation scores; 0 for none. `auto` is 0.1 if `data.validation` "
        "is a number or the dataset has such a split, and otherwise 0, so that everyone is trained on.",
    )
    accumulate: Count = _key(1, "Gradient accumulation: micro-batches that a batch is passed in.")
    recompute: bool = _key(False, "Activation checkpointing: less memory for more time.")


class TrainConfig(Recipe):
    arch: Architecture | str | None = _key(None, "Train this instead of searching; `--arch` sets this.")
    inherit: str | None = _key(None, "A search whose weights are the first; `--inherit` sets this.")
    start_from: str | None = _key(None, "A trained model to fine-tune; `--from` sets this.")
    from_torchreid: str | None = _key(
        None, "That model's architecture, where its weights fit several; `--torchreid` sets this."
    )
    keep_start: Share = _key(0.0, "After fine-tuning, the weights move back to that model's by this share.")
    adapt: bool = _key(False, "Fit that model to the cameras of a site with no labels; `adapt` sets this.")
    fold_stem: bool = _key(
        False, "After the warm-up, fix a frozen stem's BatchNorm statistics too, and fold them in for speed."
    )
    refit_projection: bool = _key(
        False, "After training, refit the head's linear layer by discriminant analysis."
    )
    widen: Positive = _key(1.0, "Multiplies the architecture's widths; training then starts afresh.")


class SearchConfig(Length):
    """The search follows `train`'s recipe, any key of which may be given here too, for the search alone."""

    model_config = ConfigDict(extra="allow")

    mode: Literal["dense", "sampled"] = _key(
        "dense", "`dense` mixes each cell's candidates by Gumbel-softmax, and `sampled` runs one drawn path."
    )
    mc_iter: int | None = _key(
        None, "Monte Carlo draws on each batch; unset, 1 if dense and 2 if sampled.", ge=1, le=256
    )
    init_lmda: Positive = _key(2.0, "First temperature.")
    min_lmda: Positive = _key(0.25, "Lowest temperature.")
    lmda_decay_step: Count | Literal[-1] | None = _key(
        None, "Epochs between decays; -1 for none. Unset, they are spread over the search."
    )
    lmda_decay_rate: float = _key(0.5, "Factor of each decay.", gt=0, le=1)
    objective: Literal["train", "heldout", "unseen"] = _key(
        "train",
        "The logits learn from the training loss, from retrieval of held-out people, or from that retrieval "
        "through made-up cameras that differ more than any in training.",
    )
    logits_lr: Positive = _key(0.03, "Learning rate of the logits (Adam, no decay).")
    logits_warmup: Share = _key(0.0, "Share of the search in which the logits stay as they began.")
    max_params: Count | None = _key(None, "Limit on the derived network's parameters.")
    max_macs: int | None = _key(None, "Limit on its multiply-adds for one image.", ge=1, le=10**15)
    max_latency_ms: Positive | None = _key(None, "Limit on its latency, as the `latency` keys define it.")
    max_cost: Annotated[float, Field(ge=1)] | Auto | None = _key(
        "auto",
        "Limit on its estimated work, as a multiple of the hand-cut network's, so that the training can "
        "afford it. `auto` is 1.25 for ten minutes, 4.4 for 100 epochs and 4.6 for an hour.",
    )
    latency_weight: float = _key(
        0.2, "What a candidate adds to the logits' loss, for each hand-cut network's worth of latency.", ge=0
    )
    speedup: Positive | None = _key(
        None, "How many times as fast it must be as the first `--from`, or the teacher; `--speedup` sets it."
    )

    @property
    def draws(self) -> int:
        return self.mc_iter or (2 if self.mode == "sampled" else 1)

    @property
    def limits(self) -> dict[str, float]:
        """The limits that are set, by the name of the cost: `params`, `macs` or `latency_ms`."""
        return {key.removeprefix("max_"): limit for key in LIMIT_KEYS if (limit := getattr(self, key))}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.mode == "sampled" and self.draws < 2:
            raise ValueError("sampled draws are each other's baseline, so search.mc_iter must be at least 2")
        for key in (self.model_extra or {}).keys() - Recipe.model_fields.keys():
            known = [f"search.{name}" for name in (*SearchConfig.model_fields, *Recipe.model_fields)]
            raise ValueError(f"unknown key 'search.{key}'; {did_you_mean(f'search.{key}', known)}")
        return self


class StartsConfig(Frozen):
    """The user's own models, and how `run --from` compares the routes from them."""

    models: Locations = _key(
        (), "Models to improve on; `run --from` sets this. Each may end in `#NAME`, as `loss.teacher` may."
    )
    share: Positive = _key(0.8, "The length of all the short fits together, as a share of the training's.")
    people: int = _key(
        100,
        "People on whom the short fits are scored. Where a drawn test split would have fewer, none is drawn.",
        ge=2,
    )
    shared_keys: Names = _key(
        (), "Keys that also hold for a fine-tuned start, in place of its own recipe. Those you set are added."
    )


class EvaluationConfig(Frozen):
    metric: Literal["cosine", "euclidean"] = _key("cosine", "The distance; `--metric` sets this.")
    min_gap_seconds: float = _key(
        2.0,
        "Where the data has times, a match from the same camera that is nearer than this does not count.",
        ge=0,
    )
    rerank: Literal["graph", "k-reciprocal"] | None = _key(
        None, "Also give re-ranked scores; `--rerank` sets this."
    )


class LatencyConfig(Frozen):
    """What is timed. Every latency and every limit on it is for one call on this batch."""

    batch: int = _key(1, "Images in one timed call, such as the people in a frame.", ge=1, le=1024)
    threads: int = _key(1, "Threads that the runtime may use for that call.", ge=1, le=1024)
    runtime: str = _key(
        "onnxruntime",
        "`onnxruntime` on the CPU, `onnxruntime:` and a provider such as `cuda`, `tensorrt` or `coreml`, "
        "or `openvino`.",
        pattern=r"^(onnxruntime|openvino)(:[A-Za-z0-9_.]+)?$",
    )
    int8: bool = _key(False, "Time and score networks in 8 bits, and leave such a file too.")


class CheckpointConfig(Frozen):
    seconds: float = _key(60.0, "Time between checkpoints.", ge=0)


class ReportConfig(Frozen):
    images: bool = _key(True, "Show pictures of people in the report.")


class Hardware(Frozen):
    """The keys that are needed before the preset is known."""

    threads: Annotated[int, Field(ge=1, le=1024)] | Auto = _key("auto", "`auto` respects container limits.")
    device: Literal["auto", "cpu", "cuda", "mps"] = _key("auto", "`auto` takes CUDA where there is one.")


class Config(Hardware):
    version: int = _key(CONFIG_VERSION, "Version of this format.")
    seed: Seed = _key(0, "Seed of the weights, batches and draws.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _key("auto", "`auto` follows the hardware.")
    compile: bool = _key(False, "Pass the derived network through `torch.compile` for training.")
    cuda_graph: bool = _key(True, "On one GPU, record the training step once and replay it.")
    # Not validated here, which would build each section's validator twice on every start.
    data: DataConfig = DataConfig.model_construct()
    model: ModelConfig = ModelConfig.model_construct()
    init: InitConfig = InitConfig.model_construct()
    augment: AugmentConfig = AugmentConfig.model_construct()
    loss: LossConfig = LossConfig.model_construct()
    search: SearchConfig = SearchConfig.model_construct(minutes=1.2)
    train: TrainConfig = TrainConfig.model_construct(minutes=8.5)
    starts: StartsConfig = StartsConfig.model_construct()
    evaluation: EvaluationConfig = EvaluationConfig.model_construct()
    latency: LatencyConfig = LatencyConfig.model_construct()
    checkpoint: CheckpointConfig = CheckpointConfig.model_construct()
    report: ReportConfig = ReportConfig.model_construct()

    @property
    def starts_at_random(self) -> bool:
        return self.model.weights == "none" and not (self.train.inherit or self.train.start_from)

    @property
    def original(self) -> str | None:
        """The user's model that the result is measured against: the first given one, or the teacher."""
        return next(iter(self.starts.models), self.loss.teacher)

    def recipe(self, stage: Stage) -> Recipe:
        """Return a stage's recipe. The search begins the training, so its rate stays at the peak."""
        recipe = self.train.model_dump(include=set(Recipe.model_fields))
        if stage == "search":
            recipe |= {"schedule": "step", "milestones": (), "low_resolution": 0, "validate_every": 0}
            recipe |= self.search.model_dump(include=set(Recipe.model_fields))
        return validate(Recipe, recipe, f"The {stage} recipe")

    @model_validator(mode="after")
    def _mup_covers_the_recipe(self) -> Self:
        optimizers = {"train": self.train.optimizer, "search": self.recipe("search").optimizer}
        for key in ("method", "output_method") if self.init.mup else ():
            if "orthogonal" in (method := getattr(self.init, key)):
                raise ValueError(f"init.mup does not cover init.{key}={method}; use kaiming or normal")
        for stage, optimizer in optimizers.items():
            if self.init.mup and optimizer not in ("muon", "adamw"):
                raise ValueError(f"init.mup does not cover {stage}.optimizer={optimizer}; use muon or adamw")
        return self

    def changed(self, **changes: Any) -> "Config":
        """Return a copy with trusted new values: `changed(seed=1, train={"lr": 0.1})`."""
        for name, change in changes.items():
            if isinstance(change, dict):
                changes[name] = getattr(self, name).model_copy(update=change)
        return self.model_copy(update=changes)
