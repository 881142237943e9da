"""Builds a network's start: its stem, and any pretrained layers that go into its stages.

`build_start` is the only function that tells the kinds of start apart in order to build one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from reid_nas.arch import Architecture, StemSpec
from reid_nas.models.backbone import TimmBackbone, TorchreidBackbone
from reid_nas.models.blocks import block_layout, split_into_blocks
from reid_nas.models.cell import Gate, NormChoice
from reid_nas.models.operations import conv
from reid_nas.models.pretrained import Backbone
from reid_nas.models.stem import PretrainedStem, Renormalise, Stem, set_stride, strided_layers
from reid_nas.system.errors import InputError


@dataclass(frozen=True)
class Start:
    stem: Stem
    widths: Mapping[int, Sequence[int]]
    """For each cut, the channels of each of the stem's maps."""
    entries: Sequence[nn.Module] = ()
    """A pretrained entry for each stage, or none at all."""
    blocks: Sequence[nn.Module] = ()
    """A pretrained block for each cell, or none at all."""
    strides: Sequence[int] = ()
    """With blocks: how many times smaller than the image the maps are after the stem and each block."""


class ScratchStem(Stem):
    """Applies a convolution, a norm, an optional pool and a ReLU, with no pretrained weights."""

    def __init__(self, description: str, convolution: nn.Conv2d, spec: StemSpec, pool: nn.Module):
        super().__init__()
        self.description = description
        self.conv, self.norm, self.pool = convolution, NormChoice(spec.norm, spec.channels), pool

    def forward(self, images: Tensor, norm: Gate) -> Tensor:
        # ReLU commutes with the max-pool, and has a quarter of the work after it.
        return self.pool(self.norm(self.conv(images), norm)).relu_()

    def maps(self, images: Tensor, cut: int, norm: Gate) -> list[Tensor]:
        return [self(images, norm)]


def build_start(arch: Architecture, weights: str) -> Start:
    """Build the start that `arch.stem` describes. `weights` is `hub`, `none` or a backbone's file."""
    spec, name = arch.stem, str(arch.stem.backbone)
    cuts = arch.cuts or (spec.cut,)
    widths = {cut: [spec.channels] for cut in cuts}
    match spec.kind:
        case "patch":
            patches = nn.Conv2d(3, spec.channels, 4, 4, bias=False)
            return Start(ScratchStem("4×4 patches", patches, spec, nn.Identity()), widths)
        case "conv":
            convolution, pool = conv(3, spec.channels, 7, 2), nn.MaxPool2d(3, 2, 1)
            return Start(ScratchStem("7×7 convolution, max-pool", convolution, spec, pool), widths)
        case "blocks":
            stem, blocks = _first_blocks(name, weights, len(list(arch.cells())))
            strides = [maps.stride for maps in block_layout(name)[: 1 + len(blocks)]]
            return Start(stem, widths, blocks=blocks, strides=strides)
        case "backbone":
            stem, entries = _last_stages(name, weights, [stage.stride for stage in arch.stages])
            return Start(stem, widths, entries=entries)
        case "timm":
            timm_model = TimmBackbone(spec, arch.size, weights, arch.reads_earlier_maps, cuts)
            return Start(timm_model, timm_model.widths)
        case "torchreid":
            torchreid_model = TorchreidBackbone(name, arch.size)
            return Start(torchreid_model, {0: [torchreid_model.width]})
    raise InputError("A template is not yet a network. Give it to `run` or `train`, which fit it to a model.")


def _first_blocks(name: str, weights: str, count: int) -> tuple[Stem, list[nn.Module]]:
    """Return a model's stem and its first `count` blocks."""
    backbone = Backbone(name, weights)
    stem, blocks = split_into_blocks(backbone.model)
    if len(blocks) < count:
        raise InputError(f"'{name}' has only {len(blocks)} blocks. Remove some cells.")
    backbone.require_loaded([stem, *blocks[:count]])
    return stem, blocks[:count]


def _last_stages(name: str, weights: str, strides: Sequence[int]) -> tuple[Stem, list[nn.Sequential]]:
    """Split a timm model into its last stages, at these strides, and a stem of all that comes before."""
    backbone = Backbone(name, weights, features_only=True)
    model: Any = backbone.model
    ends = list(getattr(model, "return_layers", ()))
    if not isinstance(model, nn.ModuleDict) or len(ends) <= len(strides):
        raise InputError(f"'{name}' is not a chain of {len(strides)} stages. Use stem.kind: template.")
    if weights != "none" and Renormalise(model).is_needed:
        raise InputError(f"'{name}' has its own mean and deviation. Use stem.kind: template.")
    backbone.require_loaded([model])
    stem, stages = PretrainedStem(), list[nn.Sequential]()
    for key, layer in model.items():
        (stages[-1] if stages else stem).append(layer)
        if key in ends[-len(strides) - 1 : -1]:
            stages.append(nn.Sequential())
    for stage, stride in zip(stages, strides, strict=True):
        set_stride(strided_layers(stage).values(), (stride, stride))
    return stem, stages
