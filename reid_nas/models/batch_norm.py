"""Handles BatchNorm's statistics: folds them into convolutions, freezes, splits or re-estimates them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from reid_nas.models.convolutions import Conv3x3, Depthwise
from reid_nas.models.weights_io import zero_dead_weights

_IMAGES_IN_CACHE = 16
Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]


def _is_foldable(module: nn.Module) -> bool:
    """Return whether a module is a plain convolution or BatchNorm. Another subclass may compute more.

    timm's `BatchNormAct2d` counts too. It ends in an activation, which the folding keeps.
    """
    kind = type(module)
    return kind in (nn.Conv2d, Conv3x3, Depthwise, nn.BatchNorm2d) or kind.__name__ == "BatchNormAct2d"


def fold_batch_norm(model: nn.Module, example: Tensor) -> nn.Module:
    """Return a copy of `model`, in evaluation mode, with each BatchNorm folded into its convolution.

    The pairs are read from one pass's autograd graph. That works for any model, with or without
    control flow, and shows that nothing but the norm reads the convolution's output.
    """
    model = copy.deepcopy(model).eval().requires_grad_()
    calls: dict[nn.Module, list[torch.autograd.graph.Node | None]] = {}

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        calls.setdefault(module, []).append((output if isinstance(module, nn.Conv2d) else inputs[0]).grad_fn)

    hooks = [m.register_forward_hook(record) for m in model.modules() if _is_foldable(m)]
    with torch.enable_grad():
        readers = _count_readers(model(example.clone().requires_grad_()).grad_fn)
    for hook in hooks:
        hook.remove()

    once = {module: nodes[0] for module, nodes in calls.items() if len(nodes) == 1}
    convolutions = {node: module for module, node in once.items() if isinstance(module, nn.Conv2d)}
    replacements: dict[nn.Module, nn.Module] = {}
    for norm, node in once.items():
        if isinstance(norm, nn.BatchNorm2d) and node in convolutions and readers.get(node) == 1:
            replacements |= {
                convolutions[node]: fuse_conv_bn_eval(convolutions[node], norm),
                norm: nn.Sequential(*norm.children()),
            }
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            setattr(parent, name, replacements.get(child, child))
    zero_dead_weights(model)
    return model.eval().requires_grad_(False)


def fused_forwards(parts: Iterable[nn.Module], example: Tensor) -> Forwards:
    """Return a faster `forward` for each of a row of frozen parts, with its BatchNorm folded.

    On a CPU they take a few images at a time, so that the maps stay in its cache.
    """

    def forward(folded: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([folded(some) for some in x.split(_IMAGES_IN_CACHE)]) if x.is_cpu else folded(x)

    forwards: Forwards = {}
    for part in parts:
        forwards[part] = partial(forward, fold_batch_norm(part, example))
        example = forwards[part](example)
    return forwards


@contextmanager
def patch_forward(forwards: Forwards) -> Iterator[None]:
    """Replace the `forward` of these modules while the context lasts."""
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def _count_readers(root: torch.autograd.graph.Node | None) -> dict[torch.autograd.graph.Node | None, int]:
    readers: dict[torch.autograd.graph.Node | None, int] = {}
    unvisited = [root] if root else []
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in readers:
                unvisited.append(node)
            readers[node] = readers.get(node, 0) + 1
    return readers


def batch_norms(module: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    return [part for part in module.modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d)]


@contextmanager
def frozen_statistics(module: nn.Module) -> Iterator[None]:
    """Keep BatchNorm from updating its running statistics, for a pass that repeats an earlier one."""
    norms = batch_norms(module)
    before = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, copy.deepcopy(norm.num_batches_tracked)
    try:
        yield
    finally:
        for norm, (momentum, count) in zip(norms, before, strict=True):
            norm.momentum, norm.num_batches_tracked = momentum, count


def statistics_by_group(module: nn.Module, sizes: Sequence[int]) -> AbstractContextManager[None]:
    """Make BatchNorm normalise each group of images, such as a camera's, alone (Zhuang et al., 2020)."""

    def grouped(norm: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([type(norm).forward(norm, part) for part in x.split(list(sizes))])

    return patch_forward({norm: partial(grouped, norm) for norm in batch_norms(module)})


@torch.no_grad()
def reestimate_batch_norm(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """Estimate BatchNorm's running statistics again from `batches`.

    A supernet's own statistics are those of a mix of paths, and fit none of them.
    """
    norms = {norm: norm.momentum for norm in batch_norms(network)}
    network.eval()  # so that routers add no noise and drop nothing
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
        norm.train()
    for images in batches:
        network(images)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    network.eval()


def _buffers(network: nn.Module) -> list[Tensor]:
    return [
        norm.get_buffer(name) for norm in batch_norms(network) for name in ("running_mean", "running_var")
    ]


def read_statistics(network: nn.Module) -> Tensor:
    """Return all running means and variances as one vector, which `write_statistics` takes."""
    return torch.cat(_buffers(network)).cpu()


def write_statistics(network: nn.Module, statistics: Tensor) -> None:
    buffers = _buffers(network)
    for buffer, values in zip(buffers, statistics.split([len(buffer) for buffer in buffers]), strict=True):
        buffer.copy_(values)
