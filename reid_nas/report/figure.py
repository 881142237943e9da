"""Draws a network for a paper, with each part's choice, its output, and its share of the latency."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from reid_nas.arch import KEEP, SKIP, SWITCH, Architecture, HeadSpec
from reid_nas.export.latency import latency_shares
from reid_nas.models.cell import Cell
from reid_nas.models.network import Network
from reid_nas.preprocessing import Size
from reid_nas.report import template

_ENTRIES = {
    "conv": "3×3 convolution",
    "pool": "1×1 convolution, average pool",
    "backbone": "pretrained stage",
}
_NORMS = {"centre": "centring", "instance": "instance norm", "switch": "switch among norms"}
_ATTENTIONS = {"channel": "channel attention", "self_attention": "self-attention"}


@dataclass
class Part:
    """Describes one row of the figure."""

    group: str
    kind: str
    """Sets the colour: `fixed`, `pretrained`, `cell`, `switch`, `skip` or `head`."""
    title: str
    modules: list[nn.Module]
    details: list[str] = field(default_factory=list)
    takes: Sequence[int] = ()
    gives: Sequence[int] = ()


def draw_architecture(arch: Architecture) -> bytes:
    """Return the SVG of an architecture that has its input size. The weights make no difference to it."""
    with torch.random.fork_rng(devices=[]):
        return draw(Network(arch), arch.size, arch.stem.backbone or "")


def draw(model: nn.Module, size: Size, name: str) -> bytes:
    """Return the SVG of a model on the CPU. `name` is that of its backbone, if it has one."""
    parts = _traced(model.eval(), size, list(_parts(model) if isinstance(model, Network) else _layers(model)))
    shares = latency_shares(model, size, [part.modules for part in parts])
    return template("figure.svg").render(name=name, size=size, parts=parts, shares=shares).encode()


def _parts(network: Network) -> Iterator[Part]:
    arch, trunk = network.arch, network.trunk
    if arch.stem.is_whole_model:
        yield from _layers(trunk.stem.get_submodule("model"))
    elif arch.stem.has_backbone:
        yield Part("Stem", "pretrained", trunk.stem.description, [trunk.stem])
    else:
        yield Part("Stem", "fixed", trunk.stem.description, [trunk.stem], [f"{arch.stem.norm[0]} norm"])
    for number, spec in enumerate(arch.stages, 1):
        group = f"Stage {number}"
        towers: list[Any] = [trunk.stages[number - 1]]
        if number == len(arch.stages):
            towers += trunk.side_stages
        copies = [f"in each of {len(towers)} towers"] if len(towers) > 1 else []
        if spec.entry != "none":
            kind = "pretrained" if spec.entry == "backbone" else "fixed"
            yield Part(group, kind, _ENTRIES[spec.entry], [tower.entry for tower in towers], copies)
        for cells in zip(*(tower.cells for tower in towers), strict=True):
            kind, title, details = _choice(cells[0])
            if details or kind != "skip" or not arch.stem.is_whole_model:  # there it only fills a place
                yield Part(group, kind, title, list(cells), details + copies)
    branches = list(network.head.branches)
    yield _head(arch.head, branches[: arch.towers])
    for head, branch in zip(arch.extra_heads, branches[arch.towers :], strict=True):
        yield _head(head, [branch])


def _choice(cell: Cell) -> tuple[str, str, list[str]]:
    """Return a cell's kind, title and details."""
    spec, (form,), (operation,) = cell.spec, cell.spec.block, cell.spec.operation
    kind, names, details = "skip", [], []
    if cell.block is not None and form != SKIP:
        kind, names = "pretrained", [_name(*cell.block.values())]
        if form != KEEP:
            details.append(re.sub(r"width_(\d+)", r"\1% of its width", form).replace("1x2", "1×2"))
    if operation != SKIP:
        kind, names = "switch" if operation == SWITCH else "cell", [*names, operation]
        if operation == SWITCH:
            details.append(" or ".join(spec.experts))
        if spec.inner == ("instance",):
            details.append("inner instance norm")
    details += [_ATTENTIONS.get(one, f"{one} attention") for one in cell.attention if one != "none"]
    details += [_NORMS[one] for one in spec.norm if one != "none"]
    if spec.outer == ("instance",):
        details.append("outer instance norm")
    if not names and not isinstance(cell.shortcut, nn.Identity):
        details.append("1×1 projection")
    return kind, " + ".join(names).replace("_", " ") or SKIP, [one.replace("_", " ") for one in details]


def _head(spec: HeadSpec, branches: list[nn.Module]) -> Part:
    steps = {
        f"{spec.stripes} stripes": spec.stripes > 1,
        "linear": spec.features,
        "BNNeck": True,
        "ReLU": spec.relu,
        f"in each of {len(branches)} towers": len(branches) > 1,
    }
    convolution = f"1×1 convolution to {spec.channels}, " if spec.channels else ""
    title = f"{convolution}{spec.pool[0]} pool"
    return Part("Head", "head", title, branches, [step for step, has in steps.items() if has])


def _layers(model: nn.Module, path: str = "") -> Iterator[Part]:
    """Yield the layers of another library's model, with each row of blocks opened."""
    for name, child in model.named_children():
        has_blocks = any(list(one.children()) for one in child.children())
        is_row_of_blocks = isinstance(child, nn.Sequential) and has_blocks
        if is_row_of_blocks or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _layers(child, f"{path}{name}.")
        elif list(child.parameters()) or "Pool" in type(child).__name__:
            yield Part("Backbone", "pretrained", _name(child), [child], [path + name])


def _name(module: nn.Module) -> str:
    return ", ".join(map(_name, module)) if type(module) is nn.Sequential else type(module).__name__


@torch.no_grad()
def _traced(model: nn.Module, size: Size, parts: list[Part]) -> list[Part]:
    """Return the parts that run, in the order in which they do, with their shapes."""
    by_module = {part.modules[0]: part for part in parts}
    ran: list[Part] = []

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if part := by_module.pop(module, None):
            part.takes, part.gives = _shape(inputs), _shape(output)
            ran.append(part)

    hooks = [module.register_forward_hook(note) for module in by_module]
    model(torch.zeros(1, 3, *size))
    for hook in hooks:
        hook.remove()
    return ran


def _shape(value: Any) -> Sequence[int]:
    if isinstance(value, Tensor):
        return tuple(value.shape[1:])
    return _shape(value[0]) if isinstance(value, list | tuple) and value else ()
