"""BatchNorm folded into the convolution before it, for inference."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from reid_nas.models.depthwise import WideDepthwise
from reid_nas.models.winograd import Conv3x3

# Exactly these: another subclass may do more than convolve.
_FOLDABLE = (nn.Conv2d, Conv3x3, WideDepthwise, nn.BatchNorm2d)


def fold_batch_norm(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy of `model`, in evaluation mode, that computes the same with fewer passes over memory.

    The pairs are read from one pass's autograd graph. That works for any model, with or without
    control flow, and shows that nothing but the norm reads the convolution's output.
    """
    model = copy.deepcopy(model).eval().requires_grad_()
    calls: dict[nn.Module, list[torch.autograd.graph.Node | None]] = {}

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        calls.setdefault(module, []).append((output if isinstance(module, nn.Conv2d) else inputs[0]).grad_fn)

    hooks = [m.register_forward_hook(record) for m in model.modules() if type(m) in _FOLDABLE]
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
                norm: nn.Identity(),
            }
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            setattr(parent, name, replacements.get(child, child))
    return model.eval().requires_grad_(False)


def _count_readers(root: torch.autograd.graph.Node | None) -> dict[torch.autograd.graph.Node | None, int]:
    readers: dict[torch.autograd.graph.Node | None, int] = {}
    unvisited = [root] if root else []
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in readers:
                unvisited.append(node)
            readers[node] = readers.get(node, 0) + 1
    return readers
