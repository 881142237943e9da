"""A network's shapes, found on the meta device before anything is allocated."""

from functools import lru_cache

import torch
from torch import nn

from reid_nas.arch import CUT, INPUT, Architecture, Picks, size_name
from reid_nas.models.network import Network
from reid_nas.models.operations import MAX_TOKENS, Switch
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError, first_line

MAX_PARAMETERS = 500_000_000


def with_fixed_shapes(module: nn.Module) -> nn.Module:
    for part in module.modules():
        if isinstance(part, Switch):
            part.run_every_expert = True
    return module.eval()


def skeleton(arch: Architecture) -> Network:
    """Returns the network without storage. It refuses one that is too large to build."""
    with torch.device("meta"):
        network = Network(arch)
    if (count := sum(parameter.numel() for parameter in network.parameters())) > MAX_PARAMETERS:
        raise InputError(
            f"The architecture has {count:,} parameters; the limit is {MAX_PARAMETERS:,}. Make it narrower."
        )
    return network


def _map_sizes(network: Network, size: Size, picks: Picks) -> dict[str, int]:
    """Gives the positions in each cell's output. It refuses an input that is too small."""
    positions, fault = dict[str, int](), ""
    hooks = [
        cell.register_forward_hook(
            lambda _, __, out, name=name: positions.update({name: out[0][0, 0].numel()})
        )
        for name, cell in network.trunk.cells().items()
    ]
    try:
        maps = network.trunk(torch.zeros(1, 3, *size, device="meta"), picks)[0]
        if maps[0][0, 0].numel() < (1 if network.arch.stem.kind == "torchreid" else 2):
            fault = "too little is left of it by the last stage"
    except RuntimeError as error:
        fault = first_line(error)
    for hook in hooks:
        hook.remove()
    if fault:
        raise InputError(
            f"An input of {size_name(size)} is too small for this network, or its channels do not fit: "
            f"{fault}. Raise data.height and data.width."
        )
    return positions


@lru_cache(maxsize=32)
def checked(space: Architecture) -> Architecture:
    """Refuses a space that cannot run, and drops self-attention where there are too many positions for it."""
    network, choices = skeleton(space), space.choices()
    with_fixed_shapes(network)
    deepest = {k: v for k, v in space.first_path().items() if k != INPUT} | {CUT: str(min(space.cuts or [0]))}
    deepest = deepest if space.cuts else {k: v for k, v in deepest.items() if k != CUT}
    _map_sizes(network, min(space.inputs or [space.size], key=lambda size: size[0] * size[1]), deepest)
    if not any("self_attention" in cell.attention for _, cell in space.cells()):
        return space
    unstrided = {
        choice: form for form in ("stride_1x2", "stride_1") for choice in choices if form in choices[choice]
    }
    positions, content = _map_sizes(network, space.size, deepest | unstrided), space.model_dump()
    for (name, _), cell in zip(
        space.cells(), (c for s in content["stages"] for c in s["cells"]), strict=True
    ):
        if positions[name] > MAX_TOKENS:
            cell["attention"] = [kind for kind in cell["attention"] if kind != "self_attention"]
            if not cell["attention"]:
                raise InputError(
                    f"{name} has self-attention over {positions[name]} positions; the limit is {MAX_TOKENS}. "
                    "Lower data.height and data.width, or move it to a later stage."
                )
    return Architecture.model_validate(content)


def can_take(arch: Architecture, size: Size) -> bool:
    try:
        return bool(checked(arch.at_size(size)))
    except InputError:
        return False
