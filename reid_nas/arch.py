"""An architecture as data.

One type describes a search space and its result: every choice lists its candidates by name, and a
result is a space with one candidate left in each.
"""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from reid_nas.system.errors import InputError, did_you_mean
from reid_nas.system.files import shipped_configs, write_json
from reid_nas.system.parsing import Frozen, read_mapping, require_version, validate

ARCH_VERSION = 2
ARCH_FILE = "arch.json"
MAX_CELLS = 256
MAX_CHANNELS = 16_384
MAX_SIDE = 2048
MAX_TOWERS = 16
CELL_CHOICES = ("operation", "attention", "inner", "outer")
STEM_CHOICE = "stem.norm"
SKIP, SWITCH = "skip", "switch"

T = TypeVar("T")
Shelf = Literal["architectures", "spaces"]
Picks = Mapping[str, str]
"""The candidate taken in each choice: one path through a space."""


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("a candidate is listed twice")
    return names


Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
Channels = Annotated[int, Field(ge=1, le=MAX_CHANNELS)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Cut = Annotated[int, Field(ge=0, le=64)]
StemKind = Literal["patch", "conv", "backbone", "timm", "torchreid"]
Norm = Literal["batch", "instance"]
Candidates = Annotated[
    tuple[T, ...],
    Field(min_length=1, max_length=32),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(_distinct),
]


class CellSpec(Frozen):
    """relu(outer(shortcut(x) + p * inner(attention(operation(x)))))"""

    operation: Candidates[Name] = ("residual",)
    attention: Candidates[Literal["none", "channel", "self_attention"]] = ("none",)
    inner: Candidates[Norm] = ("batch",)
    outer: Candidates[Literal["none", "instance"]] = ("none",)
    experts: tuple[Name, ...] = Field(default=("residual", "inverted_residual"), min_length=2, max_length=32)

    @model_validator(mode="after")
    def _experts_are_plain_operations(self) -> Self:
        if {SKIP, SWITCH} & set(self.experts):
            raise ValueError("an expert cannot be 'skip' or 'switch'")
        return self

    def narrowed(self, **picks: str) -> "CellSpec":
        return self.model_copy(update={part: (candidate,) for part, candidate in picks.items()})


class StemSpec(Frozen):
    """`patch`: a 4x4 convolution of stride 4. `conv`: 7x7 of stride 2, then a max-pool.

    `timm` and `torchreid`: a whole model of that library. `backbone`: the start of a timm model whose
    stages are the entries of ours.
    """

    kind: StemKind = "patch"
    channels: Channels = 32
    norm: Candidates[Norm] = ("batch",)
    # A bare name: timm would fetch code and configs for one with a prefix such as `hf-hub:`.
    backbone: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$")] | None = None
    cut: Cut = 0
    """With `timm`, how many of its last stages or transformer blocks are left out."""
    last_stride: Literal[1, 2] = 2
    """With `timm`, 1 undoes its last halving of the maps."""

    @property
    def is_whole_model(self) -> bool:
        return self.kind in ("timm", "torchreid")


class StageSpec(Frozen):
    """`entry` comes before the cells: a strided 3x3 `conv`, OSNet's 1x1 and `pool`, or a backbone stage."""

    channels: Channels
    entry: Literal["none", "conv", "pool", "backbone"] = "none"
    stride: Literal[1, 2] = 2
    cells: tuple[CellSpec, ...] = Field(min_length=1, max_length=MAX_CELLS)


class HeadSpec(Frozen):
    """An optional 1x1 convolution, pooling, an optional linear layer, and a BatchNorm neck."""

    channels: Channels | None = None
    pool: Literal["mean", "max"] = "mean"
    """Along each row. A stripe is the mean of its rows."""
    stripes: int = Field(default=1, ge=1, le=16)
    features: Channels | None = None
    relu: bool = False
    groups: int = Field(default=1, ge=1, le=64)
    """In training, the features fall into this many groups, and each must name the person alone."""
    scale: bool = False
    """Whether the neck learns a scale for each feature."""


class ExtraHead(HeadSpec):
    earlier: bool = False
    """Whether it reads the stage before the last."""


class Architecture(Frozen):
    version: int = ARCH_VERSION
    stem: StemSpec = StemSpec()
    stages: tuple[StageSpec, ...] = Field(min_length=1, max_length=8)
    head: HeadSpec = HeadSpec()
    towers: int = Field(default=1, ge=1, le=MAX_TOWERS)
    """The last stage and the head stand this many times side by side, and their features are joined."""
    input: tuple[Side, Side] | None = None
    """The height and width that it was chosen for. Since version 2."""
    extra_heads: tuple[ExtraHead, ...] = Field(default=(), max_length=8)
    """Further branches, each with its own losses. Their features follow those of `head`. Since version 2."""

    @model_validator(mode="before")
    @classmethod
    def _is_not_from_the_future(cls, content: Any) -> Any:
        if isinstance(content, dict):
            require_version(content.get("version", ARCH_VERSION), ARCH_VERSION, "the architecture")
            return content | {"version": ARCH_VERSION}
        return content

    @model_serializer(mode="wrap")
    def _in_the_oldest_version_that_holds_it(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        content: dict[str, Any] = dump(self)
        later = [
            (self, content, ("input", "extra_heads")),
            (self.stem, content.get("stem", {}), ("cut", "last_stride")),
            (self.head, content.get("head", {}), ("scale",)),
        ]
        needs_version_2 = self.stem.is_whole_model
        for part, written, keys in later:
            for key in keys:
                if getattr(part, key) == type(part).model_fields[key].default:
                    written.pop(key, None)
                else:
                    needs_version_2 = True
        return content if needs_version_2 else content | {"version": 1}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if sum(self.copies_of(name) for name, _ in self.cells()) > MAX_CELLS:
            raise ValueError(f"an architecture has at most {MAX_CELLS} cells")
        whole = self.stem.is_whole_model
        if whole and not (self.stem.backbone and self.stem.norm == ("batch",)):
            raise ValueError(
                f"stem.kind: {self.stem.kind} needs the model's name in stem.backbone, and no stem.norm"
            )
        if self.stem.kind != "timm" and (self.stem.cut, self.stem.last_stride) != (0, 2):
            raise ValueError("stem.cut and stem.last_stride are for stem.kind: timm")
        if self.stem.kind == "torchreid" and self.extra_heads:
            raise ValueError("a torchreid model has its own head, and takes no extra_heads")
        uses = [self.stem.kind == "backbone", self.stem.backbone is not None and not whole]
        uses += [stage.entry == "backbone" for stage in self.stages]
        if any(uses) and not (all(uses) and self.stem.norm == ("batch",)):
            raise ValueError(
                "a backbone needs stem.kind: backbone, its name in stem.backbone, no stem.norm, "
                "and entry: backbone in every stage"
            )
        if self.stem.backbone and self.towers > 1:
            raise ValueError("a backbone has one tower")
        return self

    def cells(self) -> Iterator[tuple[str, CellSpec]]:
        for s, stage in enumerate(self.stages):
            for c, cell in enumerate(stage.cells):
                yield cell_name(s, c), cell

    @property
    def heads(self) -> tuple[HeadSpec, ...]:
        """In the order of their features."""
        return (*[self.head] * self.towers, *self.extra_heads)

    def copies_of(self, cell: str) -> int:
        return self.towers if cell.startswith(f"stage{len(self.stages)}.") else 1

    def choices(self) -> dict[str, tuple[str, ...]]:
        """The choices that are still open, in the order of the network's logits."""
        every: dict[str, tuple[str, ...]] = {STEM_CHOICE: self.stem.norm}
        for name, cell in self.cells():
            every |= {f"{name}.{part}": getattr(cell, part) for part in CELL_CHOICES}
        return {name: candidates for name, candidates in every.items() if len(candidates) > 1}

    def size(self) -> int:
        """The number of paths."""
        return math.prod(map(len, self.choices().values()))

    def first_path(self) -> dict[str, str]:
        return {name: candidates[0] for name, candidates in self.choices().items()}

    def derive(self, picks: Picks) -> "Architecture":
        content = self.model_dump()
        if STEM_CHOICE in picks:
            content["stem"]["norm"] = picks[STEM_CHOICE]
        for s, stage in enumerate(content["stages"]):
            for c, cell in enumerate(stage["cells"]):
                cell |= {part: picks.get(f"{cell_name(s, c)}.{part}", cell[part]) for part in CELL_CHOICES}
                if cell["operation"] == SKIP:  # nothing is left for these two to act on
                    cell |= {"attention": "none", "inner": "batch"}
        return Architecture.model_validate(content)

    def widened(self, factor: float) -> "Architecture":
        """Every width multiplied by `factor`, to the nearest multiple of 8."""
        if factor == 1:
            return self
        if self.stem.backbone:
            raise InputError("A backbone has its own width. Leave model.width and train.widen at 1.")
        content = self.model_dump()
        for part in (content["stem"], *content["stages"], content["head"], *content.get("extra_heads", ())):
            for key in ("channels", "features"):
                if part.get(key):
                    part[key] = _in_eights(part[key] * factor)
        return validate(Architecture, content, f"The architecture at {factor:g} times its width")

    def in_towers(self, factor: int) -> "Architecture":
        """`factor` times the towers, among which the head's features and groups are shared out."""
        if factor == 1:
            return self
        content = self.model_dump()
        content["towers"] *= factor
        content["head"]["groups"] = max(1, self.head.groups // factor)
        if self.head.features:
            content["head"]["features"] = _in_eights(self.head.features / factor)
        return validate(Architecture, content, f"The architecture in {content['towers']} towers")

    def at_size(self, size: tuple[int, int]) -> "Architecture":
        """One that records its input size records this one instead. A whole model is built for a size."""
        return self.model_copy(update={"input": size}) if self.input or self.stem.is_whole_model else self

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))


def _in_eights(channels: float) -> int:
    return max(8, 8 * round(channels / 8))


def cell_name(stage: int, cell: int) -> str:
    return f"stage{stage + 1}.cell{cell + 1}"


def operation_behind(choice: str) -> str:
    """The choice whose skip would leave this one with nothing to act on; empty if there is none."""
    cell, _, part = choice.rpartition(".")
    return f"{cell}.operation" if part in ("attention", "inner") else ""


def is_moot(choice: str, picks: Picks) -> bool:
    return picks.get(operation_behind(choice)) == SKIP


def locate(name_or_path: str, shelf: Shelf) -> Path:
    """A JSON or YAML file, a run folder's `arch.json`, or a shipped file by its name."""
    shipped = {path.stem: path for path in (shipped_configs() / shelf).iterdir()}
    path = Path(name_or_path)
    if name_or_path in shipped:
        path = shipped[name_or_path]
    elif os.path.isdir(path):
        path /= ARCH_FILE
    elif not os.path.exists(path):
        raise InputError(
            f"'{name_or_path}' is neither a file nor one of the shipped {shelf}; "
            + did_you_mean(name_or_path, shipped)
        )
    return path


def load_architecture(name_or_path: str, shelf: Shelf) -> Architecture:
    path = locate(name_or_path, shelf)
    return validate(Architecture, read_mapping(path), str(path))
