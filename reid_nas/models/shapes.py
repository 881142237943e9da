"""A network's shapes, found on the meta device before anything is allocated."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn

from reid_nas.arch import SKIP, Architecture, CellSpec
from reid_nas.models.attention import MAX_TOKENS
from reid_nas.models.cell import Cell
from reid_nas.models.network import Network
from reid_nas.models.switch import Switch
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError

MAX_PARAMETERS = 500_000_000


class _LoneCell(nn.Module):
    def __init__(self, cell: Cell):
        super().__init__()
        self.cell = cell

    def forward(self, images: Tensor) -> Tensor:
        return self.cell(images, {})[0]


@dataclass(frozen=True)
class CostTarget:
    """A whole network or one cell, with the shape of its input: a thing that has a cost."""

    spec: Architecture | CellSpec
    size: Size
    inputs: int = 3
    outputs: int = 0
    adapter: bool = False

    def build(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):  # measuring must not move the run's random stream
            if isinstance(self.spec, Architecture):
                return with_fixed_shapes(Network(self.spec))
            return with_fixed_shapes(_LoneCell(Cell(self.spec, self.inputs, self.outputs, self.adapter)))

    def example(self) -> Tensor:
        return torch.zeros(1, self.inputs, *self.size)


def with_fixed_shapes(module: nn.Module) -> nn.Module:
    for part in module.modules():
        if isinstance(part, Switch):
            part.run_every_expert = True
    return module.eval()


def reference_path(space: Architecture) -> dict[str, str]:
    """The first candidate of each choice that is not a skip."""
    return {choice: next(name for name in names if name != SKIP) for choice, names in space.choices().items()}


def skeleton(arch: Architecture, num_classes: int = 0) -> Network:
    """The network without storage. Refuses one that is too large to build."""
    with torch.device("meta"):
        network = Network(arch, num_classes)
    if (count := sum(parameter.numel() for parameter in network.parameters())) > MAX_PARAMETERS:
        raise InputError(
            f"The architecture has {count:,} parameters; the limit is {MAX_PARAMETERS:,}. Make it narrower."
        )
    return network


@lru_cache(maxsize=32)
def cell_targets(space: Architecture, size: Size) -> dict[str, CostTarget]:
    """Each cell of one tower, as it is on the reference path. Refuses an input that is too small."""
    skeleton(space)
    network = skeleton(space.derive(reference_path(space)).model_copy(update={"towers": 1}))
    targets: list[CostTarget] = []

    def record(cell: Cell, arguments: tuple[Tensor, ...]) -> None:
        height, width = arguments[0].shape[2:]
        targets.append(CostTarget(cell.spec, (height, width), cell.inputs, cell.outputs, cell.adapter))

    for cell in network.trunk.cells().values():
        cell.register_forward_pre_hook(record)
    try:
        with_fixed_shapes(network)(torch.zeros(1, 3, *size, device="meta"))
        height, width = targets[-1].size
    except RuntimeError:
        if len(targets) == len(network.trunk.cells()) and min(targets[-1].size) > 1:
            raise  # the size is not at fault
        height = width = 0
    if height * width < (1 if space.stem.kind == "torchreid" else 2):
        raise InputError(
            f"An input of {size[0]}x{size[1]} is too small for this network: too little is left of it by "
            "the last stage. Raise data.height and data.width."
        )
    return dict(zip(network.trunk.cells(), targets, strict=True))


def prune_attention(space: Architecture, size: Size) -> Architecture:
    """`space` without self-attention where there are too many positions for it."""
    targets = cell_targets(space, size)
    content = space.model_dump()
    cells = [cell for stage in content["stages"] for cell in stage["cells"]]
    for (name, target), cell in zip(targets.items(), cells, strict=True):
        if (tokens := target.size[0] * target.size[1]) > MAX_TOKENS:
            cell["attention"] = [kind for kind in cell["attention"] if kind != "self_attention"]
            if not cell["attention"]:
                raise InputError(
                    f"{name} has self-attention over {tokens} positions; the limit is {MAX_TOKENS}. "
                    "Lower data.height and data.width, or move it to a later stage."
                )
    return Architecture.model_validate(content)
