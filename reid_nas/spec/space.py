"""A space of shapes as well as cells: an architecture with a list wherever there is a choice."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from reid_nas.arch import (
    ARCH_VERSION,
    CELL_CHOICES,
    MAX_CELLS,
    MAX_TOWERS,
    SKIP,
    Architecture,
    Candidates,
    CellSpec,
    Channels,
    Cut,
    ExtraHead,
    Norm,
    Side,
    StemKind,
    cell_name,
    locate,
)
from reid_nas.system.parsing import Frozen, read_mapping, require_version, validate

T = TypeVar("T")
Options = Annotated[
    tuple[T, ...],
    Field(min_length=1, max_length=256),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]
Genome = Mapping[str, Any]
"""One option for each gene: a point of the space."""
_STEM_GENES = ("kind", "channels", "cut", "last_stride")
_STAGE_GENES = ("channels", "entry", "stride")
_HEAD_GENES = ("channels", "pool", "stripes", "features", "groups")


class StemOptions(Frozen):
    kind: Options[StemKind] = ("patch",)
    channels: Options[Channels] = (32,)
    norm: Candidates[Norm] = ("batch",)
    backbone: str | None = None
    cut: Options[Cut] = (0,)
    """With `timm`, `channels` is no choice, but lists the width at each of these cuts."""
    last_stride: Options[Literal[1, 2]] = (2,)

    @model_validator(mode="after")
    def _has_a_width_for_each_cut(self) -> Self:
        if "timm" in self.kind and len(self.cut) != len(self.channels):
            raise ValueError("a timm stem needs one entry in channels for each in cut")
        return self


class StageOptions(Frozen):
    channels: Options[Channels | None] = (None,)
    """None keeps the width of what comes before."""
    entry: Options[Literal["none", "conv", "pool", "backbone"]] = ("none",)
    stride: Options[Literal[1, 2]] = (2,)
    depth: Options[Annotated[int, Field(ge=0, le=MAX_CELLS)]] | None = None
    """How many cells, of which the last in `cells` repeats. At 0 the stage is left out."""
    cells: tuple[CellSpec, ...] = Field(min_length=1, max_length=MAX_CELLS)

    @property
    def depths(self) -> tuple[int, ...]:
        return self.depth or (len(self.cells),)

    def cell(self, number: int) -> CellSpec:
        return self.cells[min(number, len(self.cells) - 1)]


class HeadOptions(Frozen):
    channels: Options[Channels | None] = (None,)
    pool: Options[Literal["mean", "max"]] = ("mean",)
    stripes: Options[Annotated[int, Field(ge=1, le=16)]] = (1,)
    features: Options[Channels | None] = (None,)
    relu: bool = False
    scale: bool = False
    groups: Options[Annotated[int, Field(ge=1, le=64)]] = (1,)


class ShapeSpace(Frozen):
    version: int = ARCH_VERSION
    input: Options[tuple[Side, Side]] | None = None
    stem: StemOptions = StemOptions()
    stages: tuple[StageOptions, ...] = Field(min_length=1, max_length=8)
    head: HeadOptions = HeadOptions()
    towers: Options[Annotated[int, Field(ge=1, le=MAX_TOWERS)]] = (1,)
    extra_heads: tuple[ExtraHead, ...] = ()

    @field_validator("version", mode="before")
    @classmethod
    def _is_not_from_the_future(cls, version: Any) -> int:
        require_version(version, ARCH_VERSION, "the space")
        return ARCH_VERSION

    @field_validator("input", mode="before")
    @classmethod
    def _one_size_is_a_list_of_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, list | tuple) and value and isinstance(value[0], int) else value

    def genes(self) -> dict[str, Sequence[Any]]:
        """Each decision, with its options."""
        genes: dict[str, Sequence[Any]] = {"input": self.input or (None,), "towers": self.towers}
        genes |= {f"stem.{key}": getattr(self.stem, key) for key in (*_STEM_GENES, "norm")}
        if "timm" in self.stem.kind:
            genes["stem.channels"] = self.stem.channels[:1]  # it follows the cut
        for s, stage in enumerate(self.stages):
            genes |= {f"stage{s + 1}.{key}": getattr(stage, key) for key in _STAGE_GENES}
            genes[f"stage{s + 1}.depth"] = stage.depths
            for c in range(max(stage.depths)):
                genes |= {f"{cell_name(s, c)}.{part}": getattr(stage.cell(c), part) for part in CELL_CHOICES}
        return genes | {f"head.{key}": getattr(self.head, key) for key in _HEAD_GENES}

    def first(self) -> Genome:
        return {gene: options[0] for gene, options in self.genes().items()} | {"stage1.depth": 1}

    def supernet(self, genome: Genome) -> Architecture:
        """The genome's shape, with every choice within the cells still open."""
        stem = {key: genome[f"stem.{key}"] for key in _STEM_GENES}
        if stem["kind"] == "timm":
            stem["channels"] = self.stem.channels[self.stem.cut.index(stem["cut"])]
        stages, width = [], stem["channels"]
        for s, stage in self._present(genome):
            own = {key: genome[f"stage{s + 1}.{key}"] for key in _STAGE_GENES}
            width = own["channels"] or width
            cells = [stage.cell(c) for c in range(genome[f"stage{s + 1}.depth"])]
            stages.append(own | {"channels": width, "cells": cells})
        content = {
            "input": genome["input"],
            "stem": stem | {"norm": self.stem.norm, "backbone": self.stem.backbone},
            "stages": stages,
            "head": {key: genome[f"head.{key}"] for key in _HEAD_GENES}
            | {"relu": self.head.relu, "scale": self.head.scale},
            "extra_heads": self.extra_heads,
            "towers": genome["towers"],
        }
        return validate(Architecture, content, "A network of the space")

    def build(self, genome: Genome) -> Architecture:
        picks = {"stem.norm": genome["stem.norm"]}
        for place, (s, _) in enumerate(self._present(genome)):
            for c in range(genome[f"stage{s + 1}.depth"]):
                picks |= {
                    f"{cell_name(place, c)}.{part}": genome[f"{cell_name(s, c)}.{part}"]
                    for part in CELL_CHOICES
                }
        return without_idle_cells(self.supernet(genome).derive(picks))

    def _present(self, genome: Genome) -> list[tuple[int, StageOptions]]:
        return [(s, stage) for s, stage in enumerate(self.stages) if genome[f"stage{s + 1}.depth"]]

    def nearest(self, arch: Architecture) -> Genome:
        """The point that is most like `arch`, which may lie outside the space."""
        wanted: dict[str, Any] = {"input": arch.input, "towers": arch.towers, "stem.norm": arch.stem.norm[0]}
        wanted |= {f"stem.{key}": getattr(arch.stem, key) for key in _STEM_GENES}
        wanted |= {f"head.{key}": getattr(arch.head, key) for key in _HEAD_GENES}
        wanted |= {f"stage{s + 1}.depth": 0 for s in range(len(self.stages))}
        for s, (stage, options) in enumerate(zip(arch.stages, self.stages, strict=False)):
            wanted |= {f"stage{s + 1}.{key}": getattr(stage, key) for key in _STAGE_GENES}
            wanted[f"stage{s + 1}.depth"] = len(stage.cells)
            for c in range(max(options.depths)):  # a cell that is added later is like the last
                cell = stage.cells[min(c, len(stage.cells) - 1)]
                if len(stage.cells) <= c < min(options.depths, key=partial(distance, len(stage.cells))):
                    cell = CellSpec(operation=(SKIP,))  # unless the space allows no fewer
                wanted |= {f"{cell_name(s, c)}.{part}": getattr(cell, part)[0] for part in CELL_CHOICES}
        return {
            gene: min(options, key=lambda option: distance(option, wanted.get(gene, options[0])))
            for gene, options in self.genes().items()
        }


def distance(one: Any, other: Any) -> float:
    """Between two options of a gene: relative for numbers and sizes, and 1 between any two names."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return sum(map(distance, one, other))
    if isinstance(one, int) and isinstance(other, int):
        return abs(one - other) / max(one + other, 1)
    return float(one != other)


def without_idle_cells(arch: Architecture) -> Architecture:
    """The same function, so that one network has one description. A stage's first cell may set its width."""

    def acts(cell: CellSpec) -> bool:
        return (cell.operation, cell.outer) != ((SKIP,), ("none",))

    stages = []
    for stage in arch.stages:
        first = () if stage.entry == "conv" else stage.cells[:1]
        cells = (*first, *filter(acts, stage.cells[len(first) :])) or stage.cells[:1]
        stages.append(stage.model_copy(update={"cells": cells}))
    return arch.model_copy(update={"stages": tuple(stages)})


def has_open_shape(content: Any) -> bool:
    """Whether a space, or the document of one, chooses more than what is in its cells."""
    if not isinstance(content, Mapping):
        return isinstance(content, ShapeSpace)
    stages = content.get("stages")
    parts = [content.get("stem"), content.get("head"), *(stages if isinstance(stages, list | tuple) else ())]
    values = [content.get("towers")]
    for part in (part for part in parts if isinstance(part, Mapping)):
        values += [
            [] if key == "depth" else value for key, value in part.items() if key not in ("norm", "cells")
        ]
    sizes = content.get("input")
    values.append(sizes[0] if isinstance(sizes, list | tuple) and sizes else None)
    return any(isinstance(value, list | tuple) for value in values)


def load_space(name_or_path: str) -> Architecture | ShapeSpace:
    path = locate(name_or_path, "spaces")
    content = read_mapping(path)
    if has_open_shape(content):
        return validate(ShapeSpace, content, str(path))
    return validate(Architecture, content, str(path))
