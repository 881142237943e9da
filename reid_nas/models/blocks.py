"""Splits a pretrained model into a stem and a row of blocks, and builds the cheaper forms of a block."""

import copy
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reid_nas.arch import KEEP, SKIP, in_eights
from reid_nas.models.pretrained import Backbone
from reid_nas.models.stem import PretrainedStem, Renormalise, set_stride, strided_layers
from reid_nas.system.errors import InputError

_FAMILIES = {
    "MobileNetV3": (["conv_stem", "bn1"], ["blocks"]),
    "EfficientNet": (["conv_stem", "bn1"], ["blocks"]),
    "ResNet": (["conv1", "bn1", "act1", "maxpool"], ["layer1", "layer2", "layer3", "layer4"]),
    "OSNet": (["conv1", "maxpool"], ["conv2", "pool2", "conv3", "pool3", "conv4", "conv5"]),
}
"""By class: the layers of the stem, and those that hold the blocks."""
_HIDDEN_LAYERS = {
    "InvertedResidual": ("conv_pw", "conv_pwl"),
    "EdgeResidual": ("conv_exp", "conv_pwl"),
    "UniversalInvertedResidual": ("pw_exp.conv", "pw_proj.conv"),
    "BasicBlock": ("conv1", "conv2"),
    "Bottleneck": ("conv1", "conv3"),
    "OSBlock": ("conv1.conv", "conv3.conv"),
}
"""By class: the convolutions into and out of a block's hidden channels."""
_STRIDES = {KEEP: (2, 2), "stride_1": (1, 1), "stride_1x2": (1, 2)}
NARROW_FORMS = {"width_75": 0.75, "width_50": 0.5, "width_25": 0.25}
"""The share of a block's hidden channels that each form keeps."""
_PROBE_SIDE = 256


def can_be_split(model: nn.Module) -> bool:
    return type(model).__name__ in _FAMILIES


def split_into_blocks(model: Any) -> tuple[PretrainedStem, list[nn.Module]]:
    """Return a model's stem, and its blocks in the order in which they run."""

    def blocks_in(part: nn.Module) -> list[nn.Module]:
        is_row = type(part) is nn.Sequential and not isinstance(part[-1], nn.AvgPool2d)  # OSNet's transition
        return [block for child in part.children() for block in blocks_in(child)] if is_row else [part]

    if not can_be_split(model):
        raise InputError(
            f"The blocks of a {type(model).__name__} cannot be reached. Use stem.kind: template."
        )
    stem_names, row_names = _FAMILIES[type(model).__name__]
    stem = [getattr(model, name) for name in stem_names if hasattr(model, name)]
    rows = [getattr(model, name) for name in row_names if hasattr(model, name)]
    return PretrainedStem(Renormalise(model), *stem), [block for row in rows for block in blocks_in(row)]


class BlockLayout(NamedTuple):
    """Describes the output maps of a stem or a block, and the forms that it can take."""

    channels: int
    stride: int
    """How many times smaller than the image the maps are."""
    forms: frozenset[str]


@cache
def block_layout(name: str) -> tuple[BlockLayout, ...]:
    """Describe a model's stem and then each of its blocks, from the maps of a pass without storage."""
    with torch.device("meta"):
        stem, blocks = split_into_blocks(Backbone(name).model.eval())
        maps, layout = torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE), []
        for part in (stem, *blocks):
            before, maps = maps.shape, part(maps)
            forms = {KEEP} if part is stem else _possible_forms(part, keeps_shape=maps.shape == before)
            layout.append(BlockLayout(maps.shape[1], round(_PROBE_SIDE / maps.shape[2]), frozenset(forms)))
    return tuple(layout)


def _hidden_layers(block: nn.Module) -> list[Any]:
    """Return the layers that hold a block's hidden channels, or none if it cannot be narrowed."""
    layers = dict(block.named_modules())
    if (ends := _HIDDEN_LAYERS.get(type(block).__name__)) is None:
        return []
    first, last = map(list(layers).index, ends)
    hidden: list[Any] = [
        layer
        for layer in list(layers.values())[first : last + 1]
        if [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    ]
    width = hidden[0].out_channels
    is_plain = all(
        layer.groups in (1, width) if isinstance(layer, nn.Conv2d) else isinstance(layer, nn.BatchNorm2d)
        for layer in hidden
    )
    return hidden if is_plain and width == hidden[-1].in_channels else []


@torch.no_grad()
def _narrowed(block: nn.Module, share: float) -> nn.Module:
    """Return a copy of a block that keeps the `share` of its hidden channels that adds most to its output."""
    block = copy.deepcopy(block)
    layers = _hidden_layers(block)
    width = layers[0].out_channels
    last_norm = [one for one in layers if isinstance(one, nn.BatchNorm2d)][-1]
    count = min(width, in_eights(share * width))
    importance = layers[-1].weight.transpose(0, 1).flatten(1).norm(dim=1) * last_norm.weight.abs()
    kept = importance.topk(count).indices
    for layer in layers:
        # The block's own input and output keep their channels.
        sides = [1] if layer is layers[-1] else [0] if layer is layers[0] else [0, 1]
        for tensor, side in product((*layer.parameters(), *layer.buffers()), sides):
            if tensor.ndim > side and tensor.shape[side] == width:
                tensor.data = tensor.data.index_select(side, kept)
        if isinstance(layer, nn.Conv2d):
            layer.groups = min(layer.groups, count)
            layer.out_channels, layer.in_channels = len(layer.weight), layer.weight.shape[1] * layer.groups
        elif isinstance(layer, nn.BatchNorm2d):
            layer.num_features = len(layer.weight)
    return block


def _possible_forms(block: nn.Module, keeps_shape: bool) -> set[str]:
    forms = {KEEP, SKIP} if keeps_shape else {KEEP}
    if strided_layers(block):
        forms.update(_STRIDES)
    if _hidden_layers(block):
        forms.update(NARROW_FORMS)
    return forms


class BlockChoice(nn.ModuleDict):
    """Holds a pretrained block in each of its forms. Forms that differ only in stride share `full`."""

    def __init__(self, block: nn.Module, forms: Sequence[str]):
        if impossible := set(forms) - _possible_forms(block, keeps_shape=True):
            raise InputError(f"This {type(block).__name__} has no form '{min(impossible)}'. Remove it.")
        narrow = {form: _narrowed(block, NARROW_FORMS[form]) for form in forms if form in NARROW_FORMS}
        super().__init__(({"full": block} if set(forms) & _STRIDES.keys() else {}) | narrow)
        # Names and not layers, so that each of DataParallel's replicas changes its own.
        self._strided = list(strided_layers(block)) if "full" in self else []
        self._use_stride(forms[0])

    def _use_stride(self, form: str) -> None:
        layers = (self["full"].get_submodule(name) for name in self._strided)
        set_stride(layers, _STRIDES.get(form, (2, 2)))

    def forward(self, x: Tensor, form: str) -> Tensor:
        self._use_stride(form)
        return x if form == SKIP else self["full" if form in _STRIDES else form](x)
