"""Shows what a run's network does with sample crops: where its switches send them, and where it attends."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_nas.arch import CUT, SWITCH, Architecture, ArchSample
from reid_nas.data.images import normalise, resize
from reid_nas.models.attention import AttentionPool, SelfAttention
from reid_nas.models.file import describe_model, load_model
from reid_nas.models.network import Network
from reid_nas.models.operations import Switch
from reid_nas.models.style import EXPERTS, StyleNorm
from reid_nas.report.pictures import Pictures
from reid_nas.run_folder import RunFolder

_SHOWN = 6
_BATCH = 16
Calls = dict[nn.Module, list[tuple[Tensor, Any]]]
"""By module, the first input and the output of each call."""


class Expert(NamedTuple):
    name: str
    share: float
    """Its mean weight under a soft gate, or the share of the crops that it takes under a top-1 gate."""
    crops: list[tuple[str, float]]
    """The pictures of the crops that the gate gives it most weight on, with those weights."""


class Routes(NamedTuple):
    """Says where one switch sends the crops."""

    cell: str
    is_soft: bool
    experts: list[Expert]


class AttentionMaps(NamedTuple):
    """Holds the pictures of one attention layer's weights."""

    place: str
    pictures: list[str]


@dataclass
class Inspection:
    crops: int = 0
    parts: dict[str, list[Any]] = field(default_factory=dict)
    """The `Routes` of each `switch`, and the `AttentionMaps` of each `pooling` and `self_attention`."""
    not_chosen: set[str] = field(default_factory=set)
    """The kinds that the final network lacks, and which are therefore the supernet's."""


def kinds_in(arch: Architecture) -> set[str]:
    """Return which of `switch`, `pooling` and `self_attention` an architecture or a space has."""
    cells = [cell for _, cell in arch.cells()]
    has = {
        "switch": any(SWITCH in (*cell.norm, *cell.operation) for cell in cells),
        "pooling": any("attention" in head.pool for head in arch.heads),
        "self_attention": any("self_attention" in cell.attention for cell in cells),
    }
    return {kind for kind, is_there in has.items() if is_there}


def inspect_run(
    run: RunFolder, network: Network, picks: ArchSample, crops: Sequence[np.ndarray], pictures: Pictures
) -> Inspection:
    """Inspect the switches and attention of the run's `network`, and the supernet's of any kind it lacks."""
    found, chosen = Inspection(len(crops)), kinds_in(network.arch)
    found.parts = _inspect(network, {}, chosen, crops, pictures)
    if run.supernet_file.exists():
        space = describe_model(run.supernet_file)[0]
        found.not_chosen = kinds_in(space) - chosen
        if found.not_chosen:
            # The chosen size and blocks, through every stage. The other choices stay mixed.
            path = space.deepest_path()
            shapes = {c: path[c] if c == CUT else picks.get(c, path[c]) for c in space.shape_choices()}
            supernet = load_model(run.supernet_file)[0]
            found.parts |= _inspect(supernet, shapes, found.not_chosen, crops, pictures)
    return found


def _inspect(
    network: Network, path: ArchSample, kinds: set[str], crops: Sequence[np.ndarray], pictures: Pictures
) -> dict[str, list[Any]]:
    parts: dict[str, list[Any]] = {}
    if "switch" in kinds:
        parts["switch"] = [
            Routes(cell, is_soft, _experts(names, weights, is_soft, crops, pictures))
            for cell, is_soft, names, weights in expert_weights(network, crops, path)
        ]
    if kinds - {"switch"}:
        for kind, place, maps in attention_maps(network, crops[:_SHOWN], path):
            if kind in kinds:
                urls = [pictures.heat_map(*pair, network.arch) for pair in zip(crops, maps, strict=False)]
                parts.setdefault(kind, []).append(AttentionMaps(place, urls))
    return parts


def _experts(
    names: Sequence[str], weights: Tensor, is_soft: bool, crops: Sequence[np.ndarray], pictures: Pictures
) -> list[Expert]:
    experts = []
    for name, own in zip(names, weights.T, strict=True):
        rows = [row for row in own.argsort(descending=True, stable=True)[:_SHOWN].tolist() if own[row] > 0]
        share = own.mean() if is_soft else (own > 0).float().mean()
        experts.append(Expert(name, float(share), [(pictures.crop(crops[r]), float(own[r])) for r in rows]))
    return experts


@torch.no_grad()
def expert_weights(
    network: Network, crops: Sequence[np.ndarray], path: ArchSample | None = None
) -> list[tuple[str, bool, Sequence[str], Tensor]]:
    """Return each switch's cell, whether its gate is soft, its experts, and their weights [crops, experts].

    A top-1 gate gives the chosen expert its probability, and the others 0.
    """
    gates: dict[nn.Module, tuple[str, Sequence[str]]] = {}
    for name, cell in network.trunk.cells().items():
        for part in cell.modules():
            if isinstance(part, Switch):
                gates[part.gate] = name, cell.spec.experts
            elif isinstance(part, StyleNorm) and part.router is not None:
                gates[part.router] = name, EXPERTS
    found = []
    for gate, calls in _record(network, crops, path, gates).items():
        (name, experts), outputs = gates[gate], [output for _, output in calls]
        if is_soft := isinstance(gate, nn.Linear):
            weights = [logits.softmax(dim=1) for logits in outputs]
        else:
            weights = [F.one_hot(one.index, len(experts)) * one.weight[:, None] for one in outputs]
        found.append((name, is_soft, experts, torch.cat(weights)))
    return found


@torch.no_grad()
def attention_maps(
    network: Network, crops: Sequence[np.ndarray], path: ArchSample | None = None
) -> list[tuple[str, str, Tensor]]:
    """Return each attention layer's kind and place, and the share that each position gets: [crops, H, W]."""
    layers: dict[nn.Module, str] = {
        part: name
        for name, owner in {**network.trunk.cells(), "head": network.head}.items()
        for part in owner.modules()
        if isinstance(part, SelfAttention | AttentionPool)
    }
    projections = [layer.attend.qkv for layer in layers if isinstance(layer, SelfAttention)]
    calls, found = _record(network, crops, path, [*layers, *projections]), []
    for layer in (layer for layer in layers if layer in calls):
        maps = torch.cat([given for given, _ in calls[layer]])
        if isinstance(layer, AttentionPool):
            kind, weights = "pooling", layer.weights(maps)
        else:
            assert isinstance(layer, SelfAttention)
            projected = torch.cat([output for _, output in calls[layer.attend.qkv]])
            kind, weights = "self_attention", _self_attention_weights(projected, layer.attend.num_heads)
        found.append((kind, layers[layer], weights.mean((1, 2)).view(-1, *maps.shape[2:])))
    return found


def _self_attention_weights(projected: Tensor, heads: int) -> Tensor:
    """Return [images, heads, queries, keys]. The layer's fused kernel never forms these weights."""
    queries, keys, _ = projected.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return (queries @ keys.mT / queries.shape[-1] ** 0.5).softmax(dim=-1)


def _record(
    network: Network, crops: Sequence[np.ndarray], path: ArchSample | None, modules: Iterable[nn.Module]
) -> Calls:
    """Run the crops through the network, and return the calls of those `modules` that ran."""
    calls: Calls = {}

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        calls.setdefault(module, []).append((inputs[0], output))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note))
        for batch in _batches(crops, network.arch.size_of(path or {}) or network.arch.size):
            network(batch, path=path)
    return calls


def _batches(crops: Sequence[np.ndarray], size: tuple[int, int]) -> Iterator[Tensor]:
    for start in range(0, len(crops), _BATCH):
        yield normalise(np.stack([resize(crop, size) for crop in crops[start : start + _BATCH]]))


@torch.no_grad()
def activation_map(network: Network, crop: np.ndarray) -> Tensor:
    """Return the energy of the last feature maps at each position (Zagoruyko and Komodakis, 2017)."""
    maps, _ = network.trunk(normalise(resize(crop, network.arch.size)[None]), {})
    return torch.cat(maps[: network.arch.towers], dim=1)[0].square().sum(0)
