"""Defines a cell: an optional pretrained block, then a choice of operation, of attention and of norms."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from reid_nas.arch import SKIP, SWITCH, CellSpec
from reid_nas.layers import Routing
from reid_nas.models.attention import FadeIn, build_attention
from reid_nas.models.blocks import BlockChoice
from reid_nas.models.norm import Affine, InstanceNorm, affine_of, by_moments
from reid_nas.models.operations import Switch, build_operation, conv
from reid_nas.models.style import StyleNorm

Gate = str | Mapping[str, Tensor]
"""The one candidate that runs, or a weight for each."""

_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "batch": nn.BatchNorm2d,
    "instance": InstanceNorm,
}


def _total(terms: Iterable[Tensor]) -> Tensor:
    first, *others = terms
    return sum(others, first)


def _mixed(gate: Gate, outputs: Mapping[str, Tensor]) -> Tensor:
    if isinstance(gate, str):
        return outputs[gate]
    return _total(output * gate[name] for name, output in outputs.items())


def _running(gate: Gate) -> list[str]:
    return [gate] if isinstance(gate, str) else list(gate)


def run_mixed(gate: Gate, run: Callable[[str], Tensor]) -> Tensor:
    """Run the candidates that the gate lets through, and add up their outputs by its weights."""
    return _mixed(gate, {name: run(name) for name in _running(gate)})


class NormChoice(nn.ModuleDict):
    """Applies one norm, or a weighted mix of several at the cost of one."""

    def __init__(self, candidates: Sequence[str], channels: int):
        super().__init__({name: _NORMS[name](channels) for name in candidates})

    def forward(self, x: Tensor, gate: Gate) -> Tensor:
        if isinstance(gate, str):
            return self[gate](x)

        def mix(mean: Tensor, variance: Tensor) -> Affine:
            each = {name: affine_of(self[name], mean, variance, x.shape[2] * x.shape[3]) for name in gate}
            scale, shift = (_mixed(gate, {name: each[name][part] for name in gate}) for part in (0, 1))
            return scale, shift

        return by_moments(x, mix)


class Cell(nn.Module):
    """Computes `relu(norm(outer(shortcut(x) + p * inner(attention(operation(x))))))`, as `CellSpec` says.

    A pretrained `block` comes first, in the form that its gate names. With `adapter`, the cell sits in a
    pretrained backbone. It then has no ReLU, so a skip changes nothing.
    """

    def __init__(
        self, spec: CellSpec, inputs: int, outputs: int, adapter: bool = False, block: nn.Module | None = None
    ):
        super().__init__()
        self.spec, self.adapter = spec, adapter
        self.block = None if block is None else BlockChoice(block, spec.block)
        self.operation = nn.ModuleDict()
        for name in spec.operation:
            if name == SWITCH:
                self.operation[name] = Switch(inputs, outputs, spec.experts)
            elif name != SKIP:
                self.operation[name] = build_operation(name, inputs, outputs, nn.BatchNorm2d)
        has_branch = len(self.operation) > 0
        self.attention = nn.ModuleDict()
        for name in spec.attention if has_branch or spec.attend_to == "output" else ():
            layer = build_attention(name, outputs)
            fades_in = spec.attend_to == "output" and name != "none"
            self.attention[name] = FadeIn(layer, outputs) if fades_in else layer
        self.inner = NormChoice(spec.inner if has_branch else (), outputs)
        self.shortcut = (
            nn.Sequential(conv(inputs, outputs), nn.BatchNorm2d(outputs))
            if inputs != outputs
            else nn.Identity()
        )
        self.outer = NormChoice(spec.outer, outputs)
        self.norm = StyleNorm(spec.norm, outputs) if spec.norm != ("none",) else None

    def forward(self, x: Tensor, gates: Mapping[str, Gate]) -> tuple[Tensor, Routing | None]:
        """Return the output, and a switch's routing. `gates` covers each part that has several candidates."""

        def gate(part: str) -> Gate:
            return gates.get(part, getattr(self.spec, part)[0])

        def attended(maps: Tensor, place: str) -> Tensor:
            if place != self.spec.attend_to:
                return maps
            return run_mixed(gate("attention"), lambda name: self.attention[name](maps))

        if self.block is not None:
            x = self.block(x, gate("block"))
        if gate("operation") == SKIP:
            y, routing = self.shortcut(x), None
        else:
            y, strength, routing = self._operate(x, gate("operation"))
            y = self.inner(attended(y, "branch"), gate("inner"))
            if strength is not None:
                y = y * strength.to(y.dtype).view(-1, 1, 1, 1)
            y = y.add_(self.shortcut(x))  # no backward pass needs a norm's output, so it can be overwritten
        y = self.outer(attended(y, "output"), gate("outer"))
        if self.norm is not None:
            y = self.norm(y, gate("norm"))
        if not self.adapter:
            y = y.relu() if y is x else y.relu_()  # the input is not ours to overwrite
        return y, routing

    def _operate(self, x: Tensor, gate: Gate) -> tuple[Tensor, Tensor | None, Routing | None]:
        """Return the operations' mixed output, and the factor `p` that goes behind the inner norm.

        That norm cancels any scale in front of it. So a skip's weight and a route's probability
        must be applied after it, or neither would receive a gradient.
        """
        outputs, routing = {}, None
        strengths = {name: torch.ones((), device=x.device) for name in _running(gate) if name != SKIP}
        for name in strengths:
            if name == SWITCH:
                outputs[name], routing = self.operation[name](x)
                assert routing is not None
                strengths[name] = routing.weight * (routing.index >= 0) if self.training else routing.weight
            else:
                outputs[name] = self.operation[name](x)
        at_full_strength = routing is None and SKIP not in _running(gate)
        return _mixed(gate, outputs), None if at_full_strength else _mixed(gate, strengths), routing
