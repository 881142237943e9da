"""Describes an architecture as data.

One type describes a search space and its result: every choice lists its candidates by name, and a
result is a space with one candidate left in each.
"""

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, model_validator

from reid_nas import migrate
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError, did_you_mean
from reid_nas.system.files import PathLike, shipped_configs, write_json
from reid_nas.system.parsing import Frozen, read_mapping, validate

ARCH_FILE = "arch.json"
MAX_CELLS = 256
MAX_CHANNELS = 16_384
MAX_SIDE = 2048
CELL_CHOICES = ("block", "operation", "attention", "inner", "outer", "norm")
INPUT, CUT, STEM_NORM, POOL = "input", "cut", "stem.norm", "head.pool"
"""The choices that belong to no cell."""
KEEP, SKIP, SWITCH = "keep", "skip", "switch"

T = TypeVar("T")
Shelf = Literal["architectures", "spaces"]
ArchSample = Mapping[str, str]
"""The candidate taken in each choice: one path through a space."""


def _distinct(candidates: tuple[T, ...]) -> tuple[T, ...]:
    if len(set(candidates)) < len(candidates):
        raise ValueError("a candidate is listed twice")
    return candidates


def backbone_name(given: str) -> str:
    """Return a backbone's bare name. `hf-hub:timm/NAME` is the model that timm knows as NAME."""
    name = re.sub(r"^(hf[-_]hub:)?timm/", "", given)
    # For any other prefix, timm would build a model from a config that is not stored with ours.
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", name):
        raise ValueError(
            "give the name of a timm model, such as resnet18.a1_in1k, or of an OSNet. "
            "For weights from elsewhere, download them and add model.weights=FILE"
        )
    return name


Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
Channels = Annotated[int, Field(ge=1, le=MAX_CHANNELS)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Cut = Annotated[int, Field(ge=0, le=64)]
Norm = Literal["batch", "instance"]
BlockForm = Literal["keep", "skip", "width_75", "width_50", "width_25", "stride_1", "stride_1x2"]
Options = Annotated[tuple[T, ...], Field(max_length=32), AfterValidator(_distinct)]
Candidates = Annotated[
    Options[T],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class CellSpec(Frozen):
    """A cell computes `relu(norm(outer(shortcut(x) + p * inner(attention(operation(x))))))`.

    In a network of pretrained blocks, `x` has first passed the cell's `block`, and there is no ReLU.
    """

    block: Candidates[BlockForm] = ("keep",)
    operation: Candidates[Name] = ("residual",)
    attention: Candidates[Name] = ("none",)
    attend_to: Literal["branch", "output"] = "branch"
    """With `output`, attention acts on the sum instead, and begins as the identity. It needs no operation."""
    inner: Candidates[Norm] = ("batch",)
    outer: Candidates[Literal["none", "instance"]] = ("none",)
    norm: Candidates[Literal["none", "centre", "instance", "switch"]] = ("none",)
    """These norms give each image the data's usual style, so they suit pretrained blocks."""
    experts: tuple[Name, ...] = Field(default=("residual", "inverted_residual"), min_length=2, max_length=32)

    @model_validator(mode="before")
    @classmethod
    def _default_attend_to(cls, content: Any) -> Any:
        """Let attention act on the output by default, in a cell that has no operation."""
        has_no_branch = isinstance(content, dict) and content.get("operation") in (SKIP, [SKIP], (SKIP,))
        if has_no_branch and content.get("attention", "none") not in ("none", ["none"], ("none",)):
            return {"attend_to": "output"} | content
        return content

    @model_validator(mode="after")
    def _experts_are_plain_operations(self) -> Self:
        if {SKIP, SWITCH} & set(self.experts):
            raise ValueError("an expert cannot be 'skip' or 'switch'")
        return self


class StemSpec(Frozen):
    """Says what a network starts with. `models/start.py` builds it, and other code asks the properties.

    patch:     a new 4x4 convolution of stride 4.
    conv:      a new 7x7 convolution of stride 2, and a max-pool.
    blocks:    the stem of the model named in `backbone`, with each of its blocks in a cell.
    backbone:  the stem of that model, with each of its stages as the entry of one of ours.
    timm:      that timm model, whole but for its classifier.
    torchreid: that torchreid model, whole but for its classifier.
    template:  becomes `blocks` or `timm` once it is fitted to a model.
    """

    kind: Literal["patch", "conv", "template", "blocks", "backbone", "timm", "torchreid"] = "patch"
    channels: Channels = 32
    norm: Candidates[Norm] = ("batch",)
    backbone: Annotated[str, AfterValidator(backbone_name)] | None = None
    cut: Cut = 0
    """With `timm`, how many of its last stages or transformer blocks are left out."""
    last_stride: Literal[1, 2] = 2
    """With `timm`, 1 undoes its last halving of the maps."""

    @property
    def has_backbone(self) -> bool:
        """Return whether the network is built on another library's model, and so can take its weights."""
        return self.backbone is not None

    @property
    def has_blocks(self) -> bool:
        """Return whether each cell holds a pretrained block, which can be narrowed, skipped or frozen."""
        return self.kind == "blocks"

    @property
    def has_own_stages(self) -> bool:
        """Return whether the stem is a whole timm model, on whose stages cuts and layer decay act."""
        return self.kind == "timm"

    @property
    def has_own_head(self) -> bool:
        """Return whether the stem is a whole torchreid model, which gives pooled features and not maps."""
        return self.kind == "torchreid"

    @property
    def is_whole_model(self) -> bool:
        return self.has_own_stages or self.has_own_head

    @property
    def is_template(self) -> bool:
        return self.kind == "template"


class StageSpec(Frozen):
    """Describes a row of cells and the `entry` before them.

    The entry is a strided 3x3 `conv`, OSNet's 1x1 convolution and `pool`, or a stage of the `backbone`.
    """

    channels: Channels = 32
    entry: Literal["none", "conv", "pool", "backbone"] = "none"
    stride: Literal[1, 2] = 2
    cells: tuple[CellSpec, ...] = Field(min_length=1, max_length=MAX_CELLS)


class HeadSpec(Frozen):
    """A head is an optional 1x1 convolution, pooling, an optional linear layer, and a BatchNorm neck."""

    channels: Channels | None = None
    pool: Candidates[Literal["mean", "max", "attention"]] = ("mean",)
    """`mean` and `max` act along each row, and a stripe is the mean of its rows. With `attention`, each
    stripe learns where to look."""
    stripes: int = Field(default=1, ge=1, le=16)
    features: Channels | None = None
    relu: bool = False
    groups: int = Field(default=1, ge=1, le=64)
    """In training, the features fall into this many groups, and each must name the person alone."""
    scale: bool = False
    """Whether the neck learns a scale for each feature."""

    @property
    def ends_in_projection(self) -> bool:
        """Return whether the features are a linear layer's outputs, which the neck only standardises."""
        return bool(self.features) and not (self.relu or self.scale)

    @field_serializer("pool")
    def _one_pooling_is_a_name(self, pool: tuple[str, ...]) -> str | tuple[str, ...]:
        return pool if len(pool) > 1 else pool[0]


class ExtraHead(HeadSpec):
    earlier: bool = False
    """Whether it reads the stage before the last."""


class Architecture(Frozen):
    version: int = migrate.ARCH_VERSION
    input: tuple[Side, Side] | None = None
    """The height and width that it was chosen for. A space that lists `inputs` holds the largest here."""
    inputs: Options[tuple[Side, Side]] = ()
    cuts: Options[Cut] = ()
    """Where the network may end: each candidate leaves out this many of the last stages."""
    stem: StemSpec = StemSpec()
    stages: tuple[StageSpec, ...] = Field(default=(), max_length=16)
    head: HeadSpec = HeadSpec()
    extra_heads: tuple[ExtraHead, ...] = Field(default=(), max_length=8)
    """Further branches, each with its own losses. Their features follow those of `head`."""
    towers: int = Field(default=1, ge=1, le=16)
    """How many copies of the last stage and the head run side by side. Their features are joined."""

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, content: Any) -> Any:
        return migrate.architecture(content) if isinstance(content, dict) else content

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        stem, is_chain = self.stem, self.stem.kind == "backbone"
        cells = [cell for _, cell in self.cells()]
        in_towers = (self.towers - 1) * len(self.stages[-1].cells) if self.stages else 0
        is_from_scratch = stem.kind in ("patch", "conv")
        faults = {
            f"an architecture has at most {MAX_CELLS} cells": len(cells) + in_towers > MAX_CELLS,
            f"stem.kind: {stem.kind} needs stages": not (self.stages or stem.is_whole_model),
            f"stem.kind: {stem.kind} takes no stem.backbone": is_from_scratch and stem.backbone,
            f"stem.kind: {stem.kind} needs the model's name in stem.backbone, no stem.norm and one tower": (
                not is_from_scratch and not (stem.backbone and stem.norm == ("batch",) and self.towers == 1)
            ),
            "stem.cut and stem.last_stride are for stem.kind: timm": (
                stem.kind != "timm" and (stem.cut, stem.last_stride) != (0, 2)
            ),
            "a torchreid model has its own head, and takes no extra_heads or cuts": (
                stem.kind == "torchreid" and (self.extra_heads or self.cuts)
            ),
            "stem.kind: backbone goes with entry: backbone in every stage": any(
                (stage.entry == "backbone") != is_chain for stage in self.stages
            ),
            "a cell's block is for stem.kind: blocks or template": (
                stem.kind not in ("blocks", "template") and any(cell.block != (KEEP,) for cell in cells)
            ),
            "with cuts, each head needs channels and there is one tower": (
                self.cuts and (self.towers > 1 or not all(head.channels for head in self.heads))
            ),
            "only `head` can have several candidates in pool": any(len(h.pool) > 1 for h in self.extra_heads),
            "a cut must leave a stage, and a whole model with cuts has none of ours": self.cuts
            and (self.stages if stem.kind == "timm" else max(self.cuts) >= len(self.stages)),
        }
        if fault := next((text for text, is_broken in faults.items() if is_broken), None):
            raise ValueError(fault)
        return self

    @classmethod
    def of_torchreid(cls, name: str, size: Size) -> "Architecture":
        """Return the architecture that holds one of torchreid's models whole."""
        return validate(cls, {"input": size, "stem": {"kind": "torchreid", "backbone": name}}, name)

    @property
    def size(self) -> Size:
        assert self.input is not None
        return self.input

    def cells(self) -> Iterator[tuple[str, CellSpec]]:
        for s, stage in enumerate(self.stages):
            for c, cell in enumerate(stage.cells):
                yield cell_name(s, c), cell

    @property
    def heads(self) -> tuple[HeadSpec, ...]:
        """Return all heads, in the order of their features."""
        return (*[self.head] * self.towers, *self.extra_heads)

    @property
    def reads_earlier_maps(self) -> bool:
        return any(head.earlier for head in self.extra_heads)

    def choices(self) -> dict[str, tuple[str, ...]]:
        """Return the choices that are still open, in the order of the network's logits."""
        every: dict[str, tuple[str, ...]] = {
            INPUT: tuple(map(size_name, self.inputs)),
            CUT: tuple(map(str, self.cuts)),
            STEM_NORM: self.stem.norm,
        }
        for name, cell in self.cells():
            every |= {f"{name}.{part}": getattr(cell, part) for part in CELL_CHOICES}
        every[POOL] = self.head.pool
        return {name: candidates for name, candidates in every.items() if len(candidates) > 1}

    def shape_choices(self) -> list[str]:
        """Return the open choices whose candidates differ in shape, and so cannot be mixed."""
        return [choice for choice in self.choices() if choice in (INPUT, CUT) or choice.endswith(".block")]

    def count_paths(self) -> int:
        return math.prod(map(len, self.choices().values()))

    def first_path(self) -> dict[str, str]:
        """Return the first candidate of each choice. A space lists first what one would pick by hand."""
        return {name: candidates[0] for name, candidates in self.choices().items()}

    def deepest_path(self) -> dict[str, str]:
        """Return the first path, but through all the stages."""
        path = self.first_path()
        return path | {CUT: str(min(self.cuts))} if CUT in path else path

    def cut_of(self, picks: ArchSample) -> int:
        return int(picks.get(CUT, self.cuts[0] if self.cuts else self.stem.cut))

    def depth_of(self, picks: ArchSample) -> int:
        """Return how many of `stages` the path runs."""
        return len(self.stages) - (0 if self.stem.has_own_stages else self.cut_of(picks))

    def size_of(self, picks: ArchSample) -> Size | None:
        return parse_size(picks[INPUT]) if INPUT in picks else self.input

    def is_inactive(self, choice: str, picks: ArchSample) -> bool:
        """Return whether the path ends before this choice, or skips the operation that it would act on."""
        cell, _, part = choice.rpartition(".")
        stage = re.match(r"stage(\d+)", cell)
        if stage and int(stage[1]) > self.depth_of(picks):
            return True
        in_branch = part == "inner" or (
            part == "attention" and dict(self.cells())[cell].attend_to == "branch"
        )
        return in_branch and picks.get(f"{cell}.operation") == SKIP

    def derive(self, picks: ArchSample) -> "Architecture":
        """Return the architecture in which each picked candidate is the only one left."""
        content: dict[str, Any] = self.model_dump()
        content |= {"input": self.size_of(picks), "inputs": (), "cuts": ()}
        content["stem"]["norm"] = picks.get(STEM_NORM, self.stem.norm)
        content["head"]["pool"] = picks.get(POOL, self.head.pool)
        for s, stage in enumerate(content["stages"]):
            for c, cell in enumerate(stage["cells"]):
                cell |= {part: picks.get(f"{cell_name(s, c)}.{part}", cell[part]) for part in CELL_CHOICES}
                if cell["operation"] == SKIP:  # the branch is gone, with all that acted on it
                    cell["inner"] = "batch"
                    cell["attention"] = "none" if cell["attend_to"] == "branch" else cell["attention"]
        content["stages"] = content["stages"][: self.depth_of(picks)]
        if self.stem.has_own_stages:
            content["stem"]["cut"] = self.cut_of(picks)
        return Architecture.model_validate(content)

    def widened(self, factor: float) -> "Architecture":
        """Multiply every width by `factor`, to the nearest multiple of 8."""
        if factor == 1:
            return self
        if self.stem.has_backbone:
            raise InputError(
                "A backbone has its own width. model.width, train.widen and init.mup need --config scratch."
            )
        content = self.model_dump()
        for part in (content["stem"], *content["stages"], content["head"], *content["extra_heads"]):
            for key in ("channels", "features"):
                if part.get(key):
                    part[key] = in_eights(part[key] * factor)
        return validate(Architecture, content, f"The architecture at {factor:g} times its width")

    def at_size(self, size: Size) -> "Architecture":
        return self.model_copy(update={"input": size, "inputs": ()})

    def at_sizes(self, sizes: Sequence[Size]) -> "Architecture":
        """Return the space that chooses among these input sizes."""
        inputs = tuple(dict.fromkeys(sizes))
        largest = tuple(map(max, zip(*inputs, strict=True)))
        return self.model_copy(update={"input": largest, "inputs": inputs if len(inputs) > 1 else ()})

    def without(self, names: Collection[str]) -> "Architecture":
        """Return the space without these candidates. `attention` and `norm` stand for all of their kind.

        A part that loses all its candidates does nothing, or pools by the maximum.
        """

        def kept(candidates: Sequence[str], part: str, plain: str) -> Sequence[str]:
            if part in names:
                return [plain]
            return [name for name in candidates if name not in names] or [plain]

        content = self.model_dump()
        plainest = {"block": KEEP, "operation": SKIP, "inner": "batch"}
        for cell in (cell for stage in content["stages"] for cell in stage["cells"]):
            cell |= {part: kept(cell[part], part, plainest.get(part, "none")) for part in CELL_CHOICES}
        content["stem"]["norm"] = kept(self.stem.norm, "norm", "batch")
        content["head"]["pool"] = kept(self.head.pool, "pool", "max")
        return Architecture.model_validate(content)

    def save(self, path: PathLike, **more: str) -> None:
        write_json(Path(path), self.model_dump(mode="json") | more)


def in_eights(channels: float) -> int:
    return max(8, 8 * round(channels / 8))


def cell_name(stage: int, cell: int) -> str:
    return f"stage{stage + 1}.cell{cell + 1}"


def size_name(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def parse_size(name: str) -> Size:
    height, width = map(int, name.split("x"))
    return height, width


def _locate(name_or_path: str, shelf: Shelf) -> Path:
    """Find a JSON or YAML file, a run folder's `arch.json`, or a shipped file by its name."""
    shipped = {path.stem: path for path in (shipped_configs() / shelf).iterdir()}
    if name_or_path in shipped:
        return shipped[name_or_path]
    if not os.path.exists(name_or_path):
        raise InputError(
            f"'{name_or_path}' is neither a file nor one of the shipped {shelf}; "
            + did_you_mean(name_or_path, shipped)
        )
    return Path(name_or_path, ARCH_FILE) if os.path.isdir(name_or_path) else Path(name_or_path)


def load_architecture(name_or_path: str, shelf: Shelf = "architectures") -> Architecture:
    path = _locate(name_or_path, shelf)
    content = read_mapping(path)
    content.pop("weights", None)
    return validate(Architecture, content, str(path))


def weights_of(name_or_path: str) -> str | None:
    """Return the weights that an architecture file names, as those from `front` and `derive` do."""
    path = _locate(name_or_path, "architectures")
    weights = read_mapping(path).get("weights")
    return str(path.parent / str(weights)) if weights else None
