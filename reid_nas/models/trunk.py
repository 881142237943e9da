"""From images to feature maps: a stem, then stages of cells."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from reid_nas.arch import CELL_CHOICES, CUT, INPUT, STEM_NORM, Architecture, StageSpec, StemSpec, cell_name
from reid_nas.layers import Routing
from reid_nas.models.backbone import TimmBackbone, TorchreidBackbone, create, stages_of, strided_layers
from reid_nas.models.batch_norm import frozen_statistics
from reid_nas.models.blocks import split_into_blocks
from reid_nas.models.cell import Cell, Gate, NormChoice
from reid_nas.models.operations import activated, conv
from reid_nas.system.errors import InputError

Routes = dict[str, Routing]
Gates = Mapping[str, Gate]


class Stem(nn.Module):
    def __init__(self, spec: StemSpec):
        super().__init__()
        patches = spec.kind == "patch"
        self.conv = nn.Conv2d(3, spec.channels, 4, 4, bias=False) if patches else conv(3, spec.channels, 7, 2)
        self.norm = NormChoice(spec.norm, spec.channels)
        self.pool = nn.Identity() if patches else nn.MaxPool2d(3, 2, 1)

    def forward(self, x: Tensor, gate: Gate) -> Tensor:
        # ReLU commutes with the max-pool, and has a quarter of the work after it.
        return self.pool(self.norm(self.conv(x), gate)).relu_()


class Stage(nn.Module):
    """`pretrained` yields a backbone's stages or blocks, of which this stage takes those that it needs."""

    def __init__(self, spec: StageSpec, inputs: int, stem: StemSpec, pretrained: Iterator[nn.Module]):
        super().__init__()
        self.entry: nn.Module = nn.Identity()
        if spec.entry == "backbone":
            self.entry = next(pretrained)
        elif spec.entry == "conv":
            self.entry = activated(conv(inputs, spec.channels, 3, spec.stride))
        elif spec.entry == "pool":
            self.entry = nn.Sequential(activated(conv(inputs, inputs)), nn.AvgPool2d(spec.stride))
        self.cells = nn.ModuleList()
        inputs = spec.channels if spec.entry in ("backbone", "conv") or stem.kind == "blocks" else inputs
        for cell in spec.cells:
            block = next(pretrained) if stem.kind == "blocks" else None
            self.cells.append(Cell(cell, inputs, spec.channels, bool(stem.backbone), block))
            inputs = spec.channels


def gates_of(cell: str, gates: Gates) -> dict[str, Gate]:
    return {part: gates[f"{cell}.{part}"] for part in CELL_CHOICES if f"{cell}.{part}" in gates}


class Trunk(nn.Module):
    def __init__(self, arch: Architecture, weights: str = "none"):
        super().__init__()
        self.arch, self._recompute = arch, False
        self._gives_earlier = any(head.earlier for head in arch.extra_heads)
        self.stem, pretrained = self._start(weights)
        cuts = arch.cuts or (arch.stem.cut,)
        # A whole model's own stages come before ours.
        own: dict[int, list[int]] = getattr(self.stem, "widths", {cut: [arch.stem.channels] for cut in cuts})
        widths = [own[cuts[0]][-1], *(stage.channels for stage in arch.stages)]
        rest = iter(pretrained)
        self.stages = nn.ModuleList(
            [Stage(spec, inputs, arch.stem, rest) for spec, inputs in zip(arch.stages, widths, strict=False)]
        )
        # The first tower is the last of `stages`; these are the others.
        self.side_stages = nn.ModuleList(
            Stage(arch.stages[-1], widths[-2], arch.stem, rest) for _ in range(1, arch.towers)
        )
        self.widths: dict[int, tuple[int, int]] = {}
        """By cut, the channels of the last maps and of those before them."""
        for cut in cuts:
            depth = self.depth({CUT: str(cut)})
            earlier = own[cut][0] if arch.stem.is_whole_model else widths[depth - 1]
            self.widths[cut] = widths[depth] if depth else own[cut][-1], earlier

    def _start(self, weights: str) -> tuple[nn.Module, list[Any]]:
        arch, spec, name = self.arch, self.arch.stem, str(self.arch.stem.backbone)
        match spec.kind:
            case "timm":
                return TimmBackbone(
                    spec, arch.size, weights, self._gives_earlier, arch.cuts or [spec.cut]
                ), []
            case "torchreid":
                return TorchreidBackbone(spec, arch.size), []
            case "backbone":
                stem, *stages = stages_of(name, weights, [stage.stride for stage in arch.stages])
                return stem, stages
            case "blocks":
                stem, blocks = split_into_blocks(create(name, weights))
                if len(blocks) < len(list(arch.cells())):
                    raise InputError(f"'{name}' has only {len(blocks)} blocks. Remove some cells.")
                return stem, blocks
        return Stem(spec), []

    def set_recompute(self, recompute: bool) -> None:
        """Activation checkpointing keeps only each cell's or block's input for the backward pass."""
        self._recompute = recompute
        if recompute and isinstance(self.stem, TimmBackbone):
            self.stem.set_recompute()

    def _placed_stages(self) -> Iterator[tuple[int, str, Any]]:
        """Yields each stage, with its depth and the prefix of its cells' names."""
        last = len(self.stages) - 1
        for number, stage in enumerate([*self.stages, *self.side_stages]):
            yield min(number, last), f"tower{number - last + 1}." if number > last else "", stage

    def cells(self) -> dict[str, Cell]:
        placed = self._placed_stages()
        return {
            tower + cell_name(s, c): cell for s, tower, stage in placed for c, cell in enumerate(stage.cells)
        }

    def pretrained_parts(self) -> list[nn.Module]:
        """They are in the order in which an image passes them."""
        entries = [stage.entry for _, _, stage in self._placed_stages() if self.arch.stem.kind == "backbone"]
        blocks = [cell.block for cell in self.cells().values() if cell.block is not None]
        return [self.stem, *entries, *blocks] if self.arch.stem.backbone else []

    def early_parts(self) -> list[nn.Module]:
        """Returns the stem and the pretrained blocks before the third halving of the maps."""
        parts, halvings = [], 0
        for part in self.pretrained_parts() if self.arch.stem.kind == "blocks" else ():
            halvings += len(strided_layers(part)) if part is self.stem else bool(part.is_strided)
            parts += [part] * (halvings < 3)
        return parts

    def cut(self, gates: Gates) -> int:
        return self.arch.cut_of({CUT: str(gates[CUT])} if CUT in gates else {})

    def depth(self, gates: Gates) -> int:
        """Says how many of our stages run."""
        return len(self.arch.stages) - (0 if self.arch.stem.is_whole_model else self.cut(gates))

    def stem_maps(self, images: Tensor, gates: Gates) -> list[Tensor]:
        if not torch.compiler.is_exporting():
            images = images.contiguous(memory_format=torch.channels_last)
        if isinstance(self.stem, Stem):
            return [self.stem(images, gates.get(STEM_NORM, self.arch.stem.norm[0]))]
        return self.stem(images, self.cut(gates)) if self.arch.stem.is_whole_model else [self.stem(images)]

    def forward(self, images: Tensor, gates: Gates) -> tuple[list[Tensor], Routes]:
        """Returns the last maps of each tower, then any that an earlier head reads."""
        if INPUT in gates and (size := self.arch.size_of({INPUT: str(gates[INPUT])})) != images.shape[2:]:
            images = F.interpolate(images, size, mode="bilinear")
        *earlier, x = self.stem_maps(images, gates)
        routes, maps, depth = {}, [x], self.depth(gates)
        for s, tower, stage in (placed for placed in self._placed_stages() if placed[0] < depth):
            x = self._run(stage.entry, maps[s])
            for c, cell in enumerate(stage.cells):
                x, routing = self._run(cell, x, gates_of(cell_name(s, c), gates))
                if routing is not None:
                    routes[tower + cell_name(s, c)] = routing
            maps.append(x)
        if self._gives_earlier and not earlier:
            earlier = [maps[depth - 1]]
        return maps[-self.arch.towers :] + earlier, routes

    def _run(self, part: nn.Module, *inputs: Any) -> Any:
        if not (self._recompute and self.training):
            return part(*inputs)
        return checkpoint(
            part, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), frozen_statistics(part))
        )
