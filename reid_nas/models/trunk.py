"""From images to feature maps: a stem, then stages of cells."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from reid_nas.arch import (
    CELL_CHOICES,
    STEM_CHOICE,
    Architecture,
    StageSpec,
    StemSpec,
    cell_name,
)
from reid_nas.layers.switch import Routing
from reid_nas.models.backbone import TimmBackbone, whole_model
from reid_nas.models.cell import Cell, Gate, NormChoice
from reid_nas.models.chain import backbone_pieces
from reid_nas.models.parts import activated, conv, frozen_statistics
from reid_nas.system.errors import InputError

Routes = dict[str, Routing]


class Stem(nn.Module):
    def __init__(self, spec: StemSpec):
        super().__init__()
        self.spec = spec
        patches = spec.kind == "patch"
        self.conv = nn.Conv2d(3, spec.channels, 4, 4, bias=False) if patches else conv(3, spec.channels, 7, 2)
        self.norm = NormChoice(spec.norm, spec.channels)
        self.pool = nn.Identity() if patches else nn.MaxPool2d(3, 2, 1)

    def forward(self, x: Tensor, gate: Gate) -> Tensor:
        # ReLU commutes with the max-pool, and has a quarter of the work after it.
        return self.pool(self.norm(self.conv(x), gate)).relu_()


class Stage(nn.Module):
    def __init__(self, spec: StageSpec, inputs: int, backbone: nn.Module | None, adapts: bool = False):
        super().__init__()
        self.entry: nn.Module = nn.Identity()
        if backbone is not None:
            self.entry, inputs = backbone, spec.channels
        elif spec.entry == "conv":
            self.entry, inputs = activated(conv(inputs, spec.channels, 3, spec.stride)), spec.channels
        elif spec.entry == "pool":
            self.entry = nn.Sequential(activated(conv(inputs, inputs)), nn.AvgPool2d(spec.stride))
        self.cells = nn.ModuleList(
            Cell(cell, spec.channels if number else inputs, spec.channels, adapter=adapts)
            for number, cell in enumerate(spec.cells)
        )


class Trunk(nn.Module):
    def __init__(self, arch: Architecture, weights: str = "none"):
        super().__init__()
        self.arch = arch
        self._recompute = False
        self._gives_earlier = any(head.earlier for head in arch.extra_heads)
        pieces = backbone_pieces(arch, weights) if arch.stem.kind == "backbone" else None
        widths = [arch.stem.channels, *(stage.channels for stage in arch.stages)]
        self.earlier_width = widths[-2]
        """Of the stage before the last, which for a whole model is one of its own."""
        self.stem: nn.Module
        if arch.stem.is_whole_model:
            assert arch.input is not None
            self.stem = model = whole_model(arch.stem, arch.input, weights, self._gives_earlier)
            if model.widths[-1] != widths[0]:
                raise InputError(
                    f"'{arch.stem.backbone}' ends in {model.widths[-1]} channels. Give stem.channels those."
                )
            self.earlier_width = model.widths[0]
        else:
            self.stem = pieces[0] if pieces else Stem(arch.stem)
        self.stages = nn.ModuleList(
            Stage(spec, widths[number], pieces[number + 1] if pieces else None, bool(arch.stem.backbone))
            for number, spec in enumerate(arch.stages)
        )
        # The first tower is the last of `stages`; these are the others.
        self.side_stages = nn.ModuleList(
            Stage(arch.stages[-1], widths[-2], None) for _ in range(1, arch.towers)
        )

    def set_recompute(self, recompute: bool) -> None:
        """Activation checkpointing: keep only each cell's or block's input for the backward pass."""
        self._recompute = recompute
        if recompute and isinstance(self.stem, TimmBackbone):
            self.stem.model.set_grad_checkpointing()

    def _placed_stages(self) -> Iterator[tuple[int, str, Stage]]:
        """Each stage, with its depth and the prefix of its cells' names."""
        last = len(self.stages) - 1
        for number, stage in enumerate([*self.stages, *self.side_stages]):
            assert isinstance(stage, Stage)
            yield min(number, last), f"tower{number - last + 1}." if number > last else "", stage

    def cells(self) -> dict[str, Cell]:
        return {
            tower + cell_name(s, c): cell
            for s, tower, stage in self._placed_stages()
            for c, cell in enumerate(stage.cells)
            if isinstance(cell, Cell)
        }

    def forward(self, images: Tensor, gates: Mapping[str, Gate]) -> tuple[list[Tensor], Routes]:
        """The last maps of each tower, then any that an earlier head reads. Towers follow the same gates."""
        if not torch.compiler.is_exporting():
            images = images.contiguous(memory_format=torch.channels_last)
        earlier: list[Tensor] = []
        if isinstance(self.stem, Stem):
            x = self.stem(images, gates.get(STEM_CHOICE, self.arch.stem.norm[0]))
        elif self.arch.stem.is_whole_model:
            *earlier, x = self.stem(images)
        else:
            x = self.stem(images)
        routes, maps = {}, [x]
        for s, tower, stage in self._placed_stages():
            x = stage.entry(maps[s])
            for c, cell in enumerate(stage.cells):
                name = cell_name(s, c)
                own = {part: gates[f"{name}.{part}"] for part in CELL_CHOICES if f"{name}.{part}" in gates}
                x, routing = (
                    _checkpointed(cell, x, own) if self._recompute and self.training else cell(x, own)
                )
                if routing is not None:
                    routes[tower + name] = routing
            maps.append(x)
        if self._gives_earlier and not earlier:
            earlier = [maps[len(self.stages) - 1]]
        return maps[-self.arch.towers :] + earlier, routes


def _checkpointed(part: nn.Module, *inputs: Any) -> Any:
    return checkpoint(
        part, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), frozen_statistics(part))
    )
