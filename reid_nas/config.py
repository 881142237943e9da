"""Every setting. The defaults are the `cpu` preset; docs/configuration.md is generated from here."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from reid_nas.arch import MAX_SIDE, MAX_TOWERS, Architecture
from reid_nas.spec.space import ShapeSpace, has_open_shape
from reid_nas.system.parsing import Frozen

CONFIG_VERSION = 2
LENGTH_KEYS = ("epochs", "steps", "minutes")
LIMIT_KEYS = ("max_params", "max_macs", "max_latency_ms")

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=10**9)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Locations = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Space = Annotated[
    Annotated[str, Tag("name")]
    | Annotated[Architecture, Tag("of cells")]
    | Annotated[ShapeSpace, Tag("of shapes")],
    Discriminator(
        lambda v: "name" if isinstance(v, str) else "of shapes" if has_open_shape(v) else "of cells"
    ),
]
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
    height: int = _key(128, "Height of the network's input.", ge=1, le=MAX_SIDE)
    width: int = _key(64, "Width of the network's input.", ge=1, le=MAX_SIDE)
    holdout: float = _key(0.1, "Share of training identities that teach a supernet's logits.", ge=0, lt=1)
    validation: Share | Auto = _key(
        "auto",
        "Share of training identities that neither weights nor logits learn from; `auto` is 0.1 from 20 "
        "people up, and 0.2 for trials. A dataset's own validation split takes its place.",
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

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


class ModelConfig(Frozen):
    space: Space = _key(
        "auto",
        "A shipped space's name, a file, or a space itself; `auto` is `cpu`, or for trials, `shapes`.",
    )
    width: Positive = _key(1.0, "Multiplies the widths of the space, or of a named `--arch`.")
    backbone: str | None = _key(None, "A timm model to put in place of the space's backbone.")
    part_branch: bool = _key(True, "With `--backbone`, add a branch of stripes beside the global one.")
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
    flip: float = _key(0.5, "Probability of a mirror image.", ge=0, le=1)
    shift: float = _key(0.0625, "Largest shift, as a share of each side.", ge=0, le=0.4)
    erase: Annotated[float, Field(ge=0, le=1)] | Auto = _key(
        "auto", "Probability of blanking a box; `auto` is 0.2, and up to 0.5 in a longer stage."
    )
    erase_area: float = _key(0.3, "Largest share of the image that the box covers.", ge=0.02, le=1)
    pad: int = _key(
        0, "Pixels of black padding before a random crop, in place of `shift`.", ge=0, le=MAX_SIDE
    )
    brightness: float = _key(0.0, "Largest relative change of brightness.", ge=0, le=1)
    contrast: float = _key(0.0, "Largest relative change of contrast.", ge=0, le=1)
    saturation: float = _key(0.0, "Largest relative change of saturation.", ge=0, le=1)
    tint: float = _key(0.0, "Largest relative change of each colour channel.", ge=0, le=1)


class LossConfig(Frozen):
    label_smooth: bool = _key(True, "Smooth the cross-entropy's labels by 0.1.")
    retrieval: float = _key(1.0, "Weight of the loss that ranks other cameras' matches first.", ge=0)
    triplet: float = _key(0.0, "Weight of the triplet loss, whose margin is 0.3.", ge=0)
    triplet_metric: Literal["cosine", "euclidean"] = _key(
        "cosine",
        "The triplet loss takes `cosine`s of the features, or `euclidean` distances before the BNNeck.",
    )
    balance: float = _key(0.01, "Weight of the switch gates' balance loss.", ge=0)
    teacher: str | None = _key(None, "A trained model to distil while training the derived network.")
    teacher_torchreid: str | None = _key(None, "The teacher's architecture, if it is a torchreid checkpoint.")
    distill: float = _key(1.0, "Weight of the distillation loss.", ge=0)


class StageConfig(Frozen):
    epochs: Count | None = _key(None, "Length in epochs. Of the three lengths, the one set last wins.")
    steps: Count | None = _key(None, "Length in batches.")
    minutes: Positive | None = _key(None, "Length in minutes.")
    batch_size: int = _key(64, "Images in a step, over all processes together.", ge=2, le=65_536)
    instances: Count = _key(4, "Images of each person in a batch; 1 shuffles freely.")
    optimizer: Literal["muon", "adamw", "adam", "amsgrad", "sgd", "rmsprop"] = _key(
        "muon", "`muon` leaves vectors and read-outs to AdamW."
    )
    lr: Positive = _key(0.04, "Peak learning rate.")
    adamw_lr_ratio: Positive = _key(0.15, "With `muon`, AdamW's learning rate as a share of `lr`.")
    backbone_lr_ratio: Positive | Auto = _key(
        1.0,
        "A backbone's learning rate as a share of `lr`; `auto` is 0.5, or 0.1 for a transformer or ConvNeXt.",
    )
    layer_decay: Annotated[float, Field(gt=0, le=1)] | Auto = _key(
        1.0,
        "Each layer of a whole backbone has this share of the next one's rate; "
        "`auto` is 0.85 for those, else 1.",
    )
    frozen: float = _key(
        0.0, "Share of the stage during which a backbone's weights stay as they are.", ge=0, le=1
    )
    weight_decay: float = _key(0.1, "Decoupled with `muon` and `adamw`, and L2 otherwise.", ge=0)
    momentum: float = _key(0.9, "Momentum, or Adam's first beta.", ge=0, lt=1)
    beta2: float = _key(0.999, "Adam's second beta, or RMSprop's alpha.", ge=0, lt=1)
    nesterov: bool = _key(False, "Nesterov momentum for `sgd`.")
    schedule: Literal["linear", "cosine", "step"] = _key("linear", "How the learning rate falls.")
    warmup: float = _key(0.05, "Share of the stage over which the learning rate rises.", ge=0, lt=1)
    milestones: tuple[Count, ...] = _key(
        (), "With `step`, the epochs at which the rate falls.", max_length=10_000
    )
    gamma: Positive = _key(0.1, "With `step`, the factor by which it falls.")
    low_resolution: float = _key(0.65, "Share of the stage at 1/2, then 3/4, of the resolution.", ge=0, le=1)
    validate_every: Annotated[float, Field(ge=0, le=1)] | Auto = _key(
        "auto",
        "Share of the stage between validation scores; 0 for none. `auto` is 0.25 in a search. In training "
        "it is 0.1 if `data.validation` is given or the dataset has such a split, and otherwise 0, so that "
        "everyone is trained on.",
    )
    accumulate: Count = _key(1, "Gradient accumulation: pieces that a batch is passed in, to save memory.")
    recompute: bool = _key(False, "Activation checkpointing: less memory for more time.")

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if sum(getattr(self, key) is not None for key in LENGTH_KEYS) != 1:
            raise ValueError("give its length in one of epochs, steps and minutes")
        return self


class SupernetConfig(StageConfig):
    mode: Literal["dense", "sampled"] = _key("sampled", "Run every candidate, or one drawn path.")
    mc_iter: int | None = _key(None, "Draws on each batch; unset, 1 if dense and 2 if sampled.", ge=1, le=256)
    average_draws: bool = _key(False, "One optimiser step for all draws; always so if sampled.")
    init_lmda: Positive = _key(5.0, "First temperature.")
    min_lmda: Positive = _key(0.5, "Lowest temperature.")
    lmda_decay_step: Count | Literal[-1, "auto"] = _key(
        "auto", "Epochs between decays; -1 for none; `auto` spreads them over the search."
    )
    lmda_decay_rate: float = _key(0.5, "Factor of each decay.", gt=0, le=1)
    fixed_lmda: bool = _key(False, "Keep the first temperature.")
    objective: Literal["train", "heldout"] = _key(
        "heldout", "The logits learn from the training loss, or from retrieval of held-out identities."
    )
    restyle: float = _key(0.0, "How far held-out images are recoloured, as if by new cameras.", ge=0, le=1)
    logits_lr: Positive = _key(0.02, "Learning rate of the logits (Adam, no decay).")
    logits_warmup: float = _key(0.4, "Share of the search under uniform choice.", ge=0, lt=1)
    time_weight: Annotated[float, Field(ge=0)] | Auto = _key(
        "auto",
        "Weight of the log of a path's training time; `auto` is 0.15 on a CPU under `train.minutes`, else 0.",
    )
    max_params: Count | None = _key(None, "Limit on the derived network's parameters.")
    max_macs: int | None = _key(None, "Limit on its multiply-adds for one image.", ge=1, le=10**15)
    max_latency_ms: Positive | None = _key(None, "Limit on its ONNX Runtime latency, one image, one thread.")

    @property
    def draws(self) -> int:
        return self.mc_iter or (2 if self.mode == "sampled" else 1)

    @model_validator(mode="after")
    def _draws_have_a_baseline(self) -> Self:
        if self.mode == "sampled" and self.draws < 2:
            raise ValueError("sampled draws are each other's baseline, so search.mc_iter must be at least 2")
        return self


class SearchConfig(SupernetConfig):
    strategy: Literal["auto", "supernet", "trials"] = _key(
        "auto",
        "With `trials`, candidates are also trained and validated; `auto` takes it for a space of shapes, "
        "and in `run` under a tight latency limit or before a long training.",
    )
    trials: Count | Auto = _key("auto", "How many candidates are trained; `auto` fills the search's length.")
    trial_steps: Count | Auto = _key(
        "auto", "The length of each; `auto` is 1,000, or less in a short search."
    )
    workers: Annotated[int, Field(ge=1, le=1024)] | Auto = _key(
        "auto",
        "Trials at once in each process; `auto` is one for each core, or for each 10 GB of GPU memory.",
    )
    survey: str = _key(
        "shipped", "The measured networks that trials start from: `shipped`, `none`, or a file."
    )
    supernet: bool = _key(True, "Give one of six or more trials to a supernet, which proposes the cells.")


def limits_in(search: SupernetConfig) -> dict[str, float]:
    """By the name of the cost: `params`, `macs` or `latency_ms`."""
    return {key.removeprefix("max_"): limit for key in LIMIT_KEYS if (limit := getattr(search, key))}


class TrainConfig(StageConfig):
    arch: str | Architecture | None = _key(None, "Train this instead of searching; `--arch` sets this.")
    backbone: str | None = _key(None, "Fine-tune this timm model instead; `--backbone` sets this.")
    inherit: str | None = _key(None, "A run whose supernet gives the first weights; `--inherit` sets this.")
    start_from: str | None = _key(None, "A trained model to fine-tune; `--from` sets this.")
    from_torchreid: str | None = _key(
        None, "The architecture of that model, if it is a torchreid checkpoint; `--torchreid` sets this."
    )
    adapt: bool = _key(False, "Fit that model to the cameras of a site with no labels; `adapt` sets this.")
    keep_weights: bool = _key(
        True, "After a search, start from the weights of its supernet or its best trial."
    )
    widen: Positive = _key(1.0, "Multiplies the architecture's widths; training then starts afresh.")
    towers: Annotated[int, Field(ge=1, le=MAX_TOWERS)] | Auto = _key(
        "auto", "Multiplies the towers, and also starts afresh; `auto` follows `minutes` in the `cpu` space."
    )

    @property
    def is_given(self) -> bool:
        """Whether the network is, so that nothing is searched."""
        return bool(self.arch or self.start_from or self.backbone)


class EvaluationConfig(Frozen):
    metric: Literal["cosine", "euclidean"] = _key("cosine", "The distance; `--metric` sets this.")
    min_gap_seconds: Annotated[float, Field(ge=0)] = _key(
        2.0, "Where the data has times, a match from the same camera that is nearer than this does not count."
    )
    rerank: Literal["graph", "k-reciprocal"] | None = _key(
        None, "Also give re-ranked scores; `--rerank` sets this."
    )


class CheckpointConfig(Frozen):
    seconds: float = _key(60.0, "Time between checkpoints.", ge=0)


class ReportConfig(Frozen):
    images: bool = _key(True, "Show pictures of people in the report.")


class Config(Frozen):
    version: int = _key(CONFIG_VERSION, "Version of this format.")
    seed: Seed = _key(0, "Seed of the weights, batches and draws.")
    threads: Annotated[int, Field(ge=1, le=1024)] | Auto = _key("auto", "`auto` respects container limits.")
    device: Literal["auto", "cpu", "cuda", "mps"] = _key("auto", "`auto` takes CUDA where there is one.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _key("auto", "`auto` follows the hardware.")
    compile: bool = _key(False, "Pass the derived network through `torch.compile` for training.")
    cuda_graph: bool = _key(True, "On one GPU, record the training step once and replay it.")
    # Not validated here, which would build each section's validator twice on every start.
    data: DataConfig = DataConfig.model_construct()
    model: ModelConfig = ModelConfig.model_construct()
    init: InitConfig = InitConfig.model_construct()
    augment: AugmentConfig = AugmentConfig.model_construct()
    loss: LossConfig = LossConfig.model_construct()
    search: SearchConfig = SearchConfig.model_construct(minutes=2.0, weight_decay=0.2, low_resolution=1.0)
    train: TrainConfig = TrainConfig.model_construct(minutes=8.0)
    evaluation: EvaluationConfig = EvaluationConfig.model_construct()
    checkpoint: CheckpointConfig = CheckpointConfig.model_construct()
    report: ReportConfig = ReportConfig.model_construct()

    @model_validator(mode="after")
    def _mup_covers_the_recipe(self) -> Self:
        if not self.init.mup:
            return self
        for key in ("method", "output_method"):
            if "orthogonal" in (method := getattr(self.init, key)):
                raise ValueError(f"init.mup does not cover init.{key}={method}; use kaiming or normal")
        for key in ("search", "train"):
            if (optimizer := getattr(self, key).optimizer) not in ("muon", "adamw"):
                raise ValueError(f"init.mup does not cover {key}.optimizer={optimizer}; use muon or adamw")
        return self

    def changed(self, **changes: Any) -> "Config":
        """A copy with trusted new values: `changed(seed=1, train={"lr": 0.1})`."""
        for name, change in changes.items():
            if isinstance(change, dict):
                changes[name] = getattr(self, name).model_copy(update=change)
        return self.model_copy(update=changes)
