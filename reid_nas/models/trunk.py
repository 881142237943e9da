"""Turns images into feature maps, by a stem and then stages of cells."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from reid_nas.arch import CELL_CHOICES, CUT, INPUT, STEM_NORM, Architecture, StageSpec, cell_name
from reid_nas.layers import Routing
from reid_nas.models.batch_norm import frozen_statistics
from reid_nas.models.cell import Cell, Gate
from reid_nas.models.operations import activated, conv
from reid_nas.models.start import build_start

Routes = dict[str, Routing]
Gates = Mapping[str, Gate]
_LAST_EARLY_STRIDE = 4


class Stage(nn.Module):
    """Holds an entry and a row of cells. It takes what it needs of a start's `entries` and `blocks`."""

    def __init__(
        self,
        spec: StageSpec,
        inputs: int,
        in_backbone: bool,
        entries: Iterator[nn.Module],
        blocks: Iterator[nn.Module],
    ):
        super().__init__()
        self.entry: nn.Module = nn.Identity()
        if spec.entry == "backbone":
            self.entry = next(entries)
        elif spec.entry == "conv":
            self.entry = activated(conv(inputs, spec.channels, 3, spec.stride))
        elif spec.entry == "pool":
            self.entry = nn.Sequential(activated(conv(inputs, inputs)), nn.AvgPool2d(spec.stride))
        self.cells = nn.ModuleList()
        if spec.entry in ("backbone", "conv"):
            inputs = spec.channels
        for cell in spec.cells:
            block = next(blocks, None)
            after_block = inputs if block is None else spec.channels
            self.cells.append(Cell(cell, after_block, spec.channels, in_backbone, block))
            inputs = spec.channels


def gates_of(cell: str, gates: Gates) -> dict[str, Gate]:
    return {part: gates[f"{cell}.{part}"] for part in CELL_CHOICES if f"{cell}.{part}" in gates}


class Trunk(nn.Module):
    def __init__(self, arch: Architecture, weights: str = "none"):
        super().__init__()
        self.arch, self._recompute = arch, False
        start = build_start(arch, weights)
        self.stem, self._strides = start.stem, start.strides
        widths = [next(iter(start.widths.values()))[-1], *(stage.channels for stage in arch.stages)]
        pretrained = arch.stem.has_backbone, iter(start.entries), iter(start.blocks)
        self.stages = nn.ModuleList(
            Stage(spec, inputs, *pretrained) for spec, inputs in zip(arch.stages, widths, strict=False)
        )
        # The first tower is the last of `stages`; these are the others.
        self.side_stages = nn.ModuleList(
            Stage(arch.stages[-1], widths[-2], *pretrained) for _ in range(1, arch.towers)
        )
        self.widths: dict[int, tuple[int, int]] = {}
        """For each cut, the channels of the last maps and of those that an earlier head reads."""
        for cut, (*earlier, last) in start.widths.items():
            depth = self.depth({CUT: str(cut)})
            last_width = widths[depth] if depth else last
            earlier_width = earlier[0] if earlier else widths[depth - 1]
            self.widths[cut] = last_width, earlier_width

    def set_recompute(self, recompute: bool) -> None:
        """Switch activation checkpointing, which keeps only each cell's input for the backward pass."""
        self._recompute = recompute
        if recompute:
            self.stem.enable_recompute()

    def _placed_stages(self) -> Iterator[tuple[int, str, Any]]:
        """Yield each stage, with its depth and the prefix of its cells' names."""
        last = len(self.stages) - 1
        for number, stage in enumerate([*self.stages, *self.side_stages]):
            yield min(number, last), f"tower{number - last + 1}." if number > last else "", stage

    def cells(self) -> dict[str, Cell]:
        placed = self._placed_stages()
        return {
            tower + cell_name(s, c): cell for s, tower, stage in placed for c, cell in enumerate(stage.cells)
        }

    def pretrained_parts(self) -> list[nn.Module]:
        """Return the modules that come from a backbone, in the order in which an image passes them."""
        stages: Any = zip(self.arch.stages, self.stages, strict=True)
        entries = [stage.entry for spec, stage in stages if spec.entry == "backbone"]
        blocks = [cell.block for cell in self.cells().values() if cell.block is not None]
        return [self.stem, *entries, *blocks] if self.arch.stem.has_backbone else []

    def early_parts(self) -> list[nn.Module]:
        """Return what `frozen_stem` freezes: the stem and the pretrained blocks down to a stride of 4."""
        parts = zip(self.pretrained_parts(), self._strides, strict=False)
        return [part for part, stride in parts if stride <= _LAST_EARLY_STRIDE]

    def cut(self, gates: Gates) -> int:
        return self.arch.cut_of({CUT: str(gates[CUT])} if CUT in gates else {})

    def depth(self, gates: Gates) -> int:
        """Return how many of the stages run."""
        return self.arch.depth_of({CUT: str(self.cut(gates))})

    def stem_maps(self, images: Tensor, gates: Gates) -> list[Tensor]:
        if not torch.compiler.is_exporting():
            images = images.contiguous(memory_format=torch.channels_last)
        return self.stem.maps(images, self.cut(gates), gates.get(STEM_NORM, self.arch.stem.norm[0]))

    def forward(self, images: Tensor, gates: Gates) -> tuple[list[Tensor], Routes]:
        """Return each tower's last maps, then any that an earlier head reads, and the switches' routes."""
        if INPUT in gates and (size := self.arch.size_of({INPUT: str(gates[INPUT])})) != images.shape[2:]:
            images = F.interpolate(images, size, mode="bilinear")
        *earlier, x = self.stem_maps(images, gates)
        routes, maps, depth = {}, [x], self.depth(gates)
        for s, tower, stage in self._placed_stages():
            if s >= depth:
                continue
            x = self._run(stage.entry, maps[s])
            for c, cell in enumerate(stage.cells):
                x, routing = self._run(cell, x, gates_of(cell_name(s, c), gates))
                if routing is not None:
                    routes[tower + cell_name(s, c)] = routing
            maps.append(x)
        if self.arch.reads_earlier_maps and not earlier:
            earlier = [maps[depth - 1]]
        return maps[-self.arch.towers :] + earlier, routes

    def _run(self, part: nn.Module, *inputs: Any) -> Any:
        if not (self._recompute and self.training):
            return part(*inputs)
        return checkpoint(
            part, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), frozen_statistics(part))
        )
