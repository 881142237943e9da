"""One class builds both a supernet and the network derived from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from reid_nas.layers.switch import Routing
from reid_nas.models.backbone import backbone_pieces
from reid_nas.models.cell import Cell, Gate, NormChoice
from reid_nas.models.choices import Choices, gumbel_noise
from reid_nas.models.parts import activated, conv
from reid_nas.spec.architecture import (
    CELL_CHOICES,
    STEM_CHOICE,
    Architecture,
    HeadSpec,
    StageSpec,
    StemSpec,
    cell_name,
)

Routes = dict[str, Routing]


@dataclass
class Output:
    """What a network returns in training. In evaluation it returns the features alone."""

    logits: Tensor
    """[groups of features, images, identities]"""
    features: Tensor
    routes: Routes
    towers: int

    @property
    def features_by_tower(self) -> Sequence[Tensor]:
        """A loss takes each alone: towers that learn together would lean on each other, and err alike."""
        return self.features.chunk(self.towers, dim=1)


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
    def __init__(self, spec: StageSpec, inputs: int, backbone: nn.Module | None):
        super().__init__()
        self.entry: nn.Module = nn.Identity()
        if backbone is not None:
            self.entry, inputs = backbone, spec.channels
        elif spec.entry == "conv":
            self.entry, inputs = activated(conv(inputs, spec.channels, 3, spec.stride)), spec.channels
        elif spec.entry == "pool":
            self.entry = nn.Sequential(activated(conv(inputs, inputs)), nn.AvgPool2d(spec.stride))
        self.cells = nn.ModuleList(
            Cell(cell, spec.channels if number else inputs, spec.channels, adapter=backbone is not None)
            for number, cell in enumerate(spec.cells)
        )


def _pool(maps: Tensor, stripes: int, dtype: torch.dtype) -> Tensor:
    """Means over horizontal stripes. A row on a border is shared, so they are the same at any resolution."""
    if stripes == 1:
        return maps.mean((2, 3), dtype=dtype)
    rows = maps.permute(0, 2, 3, 1).mean(2, dtype=dtype)
    if (copies := stripes // math.gcd(rows.shape[1], stripes)) > 1:
        rows = torch.cat([rows] * copies, dim=2)
    return rows.reshape(maps.shape[0], stripes, -1, maps.shape[1]).mean(2).flatten(1)


class Head(nn.Module):
    def __init__(self, spec: HeadSpec, inputs: int):
        super().__init__()
        self.spec = spec
        self.mix = activated(conv(inputs, spec.channels)) if spec.channels else nn.Identity()
        pooled = (spec.channels or inputs) * spec.stripes
        self.dim = spec.features or pooled
        self.project = nn.Linear(pooled, self.dim, bias=False) if spec.features else nn.Identity()
        self.neck = nn.BatchNorm1d(self.dim, affine=spec.relu)

    def forward(self, maps: Tensor) -> Tensor:
        maps, dtype = self.mix(maps), self.neck.get_buffer("running_mean").dtype
        if self.spec.pool == "max":
            maps = F.max_pool2d(maps, (1, maps.shape[3]))
        pooled = _pool(maps, self.spec.stripes, dtype)
        features = self.neck(self.project(pooled).to(dtype))
        return F.relu(features) if self.spec.relu else features


class Classifier(nn.Linear):
    """One classifier for each group of features, so that no group can lean on the others."""

    def __init__(self, features: int, identities: int, groups: int):
        super().__init__(features, identities, bias=False)
        self.groups = min(groups, features)

    def forward(self, input: Tensor) -> Tensor:
        features, weights = (tensor.tensor_split(self.groups, dim=1) for tensor in (input, self.weight))
        return torch.stack([F.linear(*pair) for pair in zip(features, weights, strict=True)])


class Network(nn.Module):
    """With `num_classes=0` there is no classifier, and the network only embeds."""

    def __init__(
        self, arch: Architecture, num_classes: int = 0, *, sampled: bool = False, weights: str = "none"
    ):
        super().__init__()
        self.arch, self.num_classes = arch, num_classes
        self.recompute = False
        """Keep only each cell's input for the backward pass."""
        pieces = backbone_pieces(arch, weights) if arch.stem.backbone else None
        self.stem = pieces[0] if pieces else Stem(arch.stem)
        widths = [arch.stem.channels, *(stage.channels for stage in arch.stages)]
        self.stages = nn.ModuleList(
            Stage(spec, widths[number], pieces[number + 1] if pieces else None)
            for number, spec in enumerate(arch.stages)
        )
        self.head = Head(arch.head, widths[-1])
        # The first tower is the last of `stages` with `head`; these are the others.
        self.side_stages = nn.ModuleList(
            Stage(arch.stages[-1], widths[-2], None) for _ in range(1, arch.towers)
        )
        self.side_heads = nn.ModuleList(Head(arch.head, widths[-1]) for _ in range(1, arch.towers))
        features, groups = self.head.dim * arch.towers, arch.head.groups * arch.towers
        self.classifier = Classifier(features, num_classes, groups) if num_classes else None
        self.choices = Choices(arch.choices(), sampled) if arch.choices() else None
        self.to(memory_format=torch.channels_last)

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

    def forward(self, images: Tensor, lmda: float = 1.0, noise: Tensor | None = None) -> Output | Tensor:
        """In training, the Gumbel noise is drawn here unless it is given. Evaluation has none."""
        gates: Mapping[str, Gate] = {}
        if self.choices is not None:
            if noise is None and self.training:
                noise = gumbel_noise(len(self.choices.logits))
            gates = self.choices.gates(lmda, noise)
        maps, routes = self.feature_maps(images, gates)
        each = [head(own) for head, own in zip([self.head, *self.side_heads], maps, strict=True)]
        features = torch.cat(each, dim=1) if self.side_heads else each[0]
        if not self.training or self.classifier is None:
            return features
        return Output(self.classifier(features), features, routes, self.arch.towers)

    def feature_maps(self, images: Tensor, gates: Mapping[str, Gate]) -> tuple[list[Tensor], Routes]:
        """The last maps of each tower. All towers follow the same gates."""
        if not torch.compiler.is_exporting():
            images = images.contiguous(memory_format=torch.channels_last)
        if isinstance(self.stem, Stem):
            x = self.stem(images, gates.get(STEM_CHOICE, self.arch.stem.norm[0]))
        else:
            x = self.stem(images)
        routes, maps = {}, [x]
        for s, tower, stage in self._placed_stages():
            x = stage.entry(maps[s])
            for c, cell in enumerate(stage.cells):
                name = cell_name(s, c)
                own = {part: gates[f"{name}.{part}"] for part in CELL_CHOICES if f"{name}.{part}" in gates}
                if self.recompute and self.training:
                    x, routing = checkpoint(cell, x, own, use_reentrant=False)
                else:
                    x, routing = cell(x, own)
                if routing is not None:
                    routes[tower + name] = routing
            maps.append(x)
        return maps[-self.arch.towers :], routes
