"""Finds a network's shapes and costs by tracing it, so that a new operation needs no formula."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from reid_nas.arch import INPUT, POOL, STEM_NORM, Architecture, ArchSample, cell_name, size_name
from reid_nas.models.attention import MAX_TOKENS
from reid_nas.models.network import Network
from reid_nas.models.operations import Switch
from reid_nas.models.trunk import gates_of
from reid_nas.preprocessing import Size
from reid_nas.results import Cost
from reid_nas.system.errors import InputError, first_line

MAX_PARAMETERS = 500_000_000
_NANOSECONDS = {"macs": 0.019, "written": 0.31, "kernels": 540.0, "weights": 0.18}
"""ONNX Runtime's time for each unit of work on one AVX2 core. A search scales it to its own machine.

Over 27 paths of the `mobile` space, the estimate was within 6% of the timing.
"""
_FOLDED_AWAY = ("batch_norm", "relu", "clone", "empty", "ones")


def with_fixed_shapes(module: nn.Module) -> nn.Module:
    """Put a module in evaluation mode, with switches that run every expert, so no shape depends on data."""
    for part in module.modules():
        if isinstance(part, Switch):
            part.run_every_expert = True
    return module.eval()


def build_on_meta(arch: Architecture) -> Network:
    """Build the network without storage, and refuse one that has too many parameters."""
    with torch.device("meta"):
        network = Network(arch)
    if (count := sum(parameter.numel() for parameter in network.parameters())) > MAX_PARAMETERS:
        raise InputError(
            f"The architecture has {count:,} parameters; the limit is {MAX_PARAMETERS:,}. Make it narrower."
        )
    return network


def _map_sizes(network: Network, size: Size, picks: ArchSample) -> dict[str, int]:
    """Return the number of positions in each cell's output, and refuse an input that is too small."""
    positions, fault = dict[str, int](), ""
    hooks = [
        cell.register_forward_hook(
            lambda _, __, out, name=name: positions.update({name: out[0][0, 0].numel()})
        )
        for name, cell in network.trunk.cells().items()
    ]
    try:
        maps = network.trunk(torch.zeros(1, 3, *size, device="meta"), picks)[0]
        if maps[0][0, 0].numel() < (1 if network.arch.stem.has_own_head else 2):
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
    """Return the space without self-attention over too many positions, and refuse one that cannot run."""
    network, choices = build_on_meta(space), space.choices()
    with_fixed_shapes(network)
    deepest = {choice: name for choice, name in space.deepest_path().items() if choice != INPUT}
    _map_sizes(network, min(space.inputs or [space.size], key=math.prod), deepest)
    if not any("self_attention" in cell.attention for _, cell in space.cells()):
        return space
    unstrided = {
        choice: form for form in ("stride_1x2", "stride_1") for choice in choices if form in choices[choice]
    }
    positions, content = _map_sizes(network, space.size, deepest | unstrided), space.model_dump()
    cells = [cell for stage in content["stages"] for cell in stage["cells"]]
    for (name, _), cell in zip(space.cells(), cells, strict=True):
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
        checked(arch.at_size(size))
    except InputError:
        return False
    return True


class Part(NamedTuple):
    """Holds the costs, for one image, of the stem, a stage's entry, a cell or the head."""

    name: str
    shapes: Sequence[torch.Size]
    """The shapes of its outputs."""
    params: int
    macs: int
    """Multiply-adds. Of each switch, only the most expensive expert counts."""
    latency_ms: float
    """This is an estimate, which is the same on any machine at any load."""


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.macs, self.nanoseconds = 0, 0.0
        self.weights: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.weights |= {id(one): one.numel() for one in tree_leaves(args) if isinstance(one, nn.Parameter)}
        if formula := flop_registry.get(func.overloadpacket):
            macs = formula(*args, **(kwargs or {}), out_val=result) // 2
            self.macs += macs
            self.nanoseconds += macs * _NANOSECONDS["macs"]
        written = result[0] if isinstance(result, tuple) and result else result
        if isinstance(written, Tensor) and not func.is_view and not any(n in str(func) for n in _FOLDED_AWAY):
            self.nanoseconds += _NANOSECONDS["kernels"] + written.numel() * _NANOSECONDS["written"]
        return result


class PathCosts:
    """Gives the costs of any path of a space. Each part is traced once for each shape that it meets."""

    def __init__(self, space: Architecture):
        with torch.random.fork_rng(devices=[]):  # measuring must not move the run's random stream
            self.network = Network(space).requires_grad_(False)
        self._parts: dict[Hashable, Part] = {}
        self._counter = _Counter()
        for switch in with_fixed_shapes(self.network).modules():
            if isinstance(switch, Switch):
                self._count_costliest_expert(switch)

    def _count_costliest_expert(self, switch: Switch) -> None:
        marks: list[int] = []  # the count so far, as each expert begins

        def subtract_the_others(*_: object) -> None:
            each = [after - before for before, after in pairwise([*marks, self._counter.macs])]
            self._counter.macs -= sum(each) - max(each)
            marks.clear()

        for expert in switch.experts:
            expert.register_forward_pre_hook(lambda *_: marks.append(self._counter.macs))
        switch.register_forward_hook(subtract_the_others)

    def _part(
        self, name: str, gates: Hashable, shapes: Sequence[torch.Size], run: Callable[..., Any]
    ) -> Part:
        if (key := (name, gates, *shapes)) not in self._parts:
            inputs = [torch.zeros(shape) for shape in shapes]
            with _Counter() as self._counter:
                outputs = run(*inputs)
            params = sum(self._counter.weights.values())
            nanoseconds = self._counter.nanoseconds + params * _NANOSECONDS["weights"]
            self._parts[key] = Part(
                name, [one.shape for one in outputs], params, self._counter.macs, nanoseconds / 1e6
            )
        return self._parts[key]

    def parts(self, picks: ArchSample) -> list[Part]:
        """Return the parts that a path runs. Those of the last stage are listed once for each tower."""
        arch, trunk, cut = self.network.arch, self.network.trunk, self.network.trunk.cut(picks)
        image = torch.Size([1, 3, *(arch.size_of(picks) or arch.size)])
        stem = self._part("stem", (picks.get(STEM_NORM), cut), [image], lambda x: trunk.stem_maps(x, picks))
        *earlier, stage_input = stem.shapes
        parts, last_stage_start = [stem], 0
        stages: Any = trunk.stages
        for s in range(trunk.depth(picks)):
            stage_input, last_stage_start = parts[-1].shapes[-1], len(parts)
            entry = stages[s].entry
            parts.append(self._part(f"stage{s + 1}.entry", (), [stage_input], lambda x, f=entry: [f(x)]))
            for c, cell in enumerate(stages[s].cells):
                name = cell_name(s, c)
                own = gates_of(name, picks)
                parts.append(
                    self._part(name, (*own.items(),), parts[-1].shapes, lambda x, f=cell, g=own: f(x, g)[:1])
                )
        maps = [*[parts[-1].shapes[-1]] * arch.towers, earlier[0] if earlier else stage_input]
        pool = picks.get(POOL)
        head = self._part("head", (cut, pool), maps, lambda *x: self.network.head(x, cut, pool)[:1])
        return [*parts, *parts[last_stage_start:] * (arch.towers - 1), head]

    def __call__(self, picks: ArchSample) -> dict[str, float]:
        _, _, params, macs, latency = zip(*self.parts(picks), strict=True)
        return {"params": sum(params), "macs": sum(macs), "latency_ms": sum(latency)}


def cost_of(arch: Architecture) -> Cost:
    """Count the parameters, with every expert but no classifier, and the multiply-adds for one image."""
    costs = PathCosts(arch)
    return {"params": sum(one.numel() for one in costs.network.parameters()), "macs": int(costs({})["macs"])}
