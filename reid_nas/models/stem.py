"""Defines the interface of a stem, which is a network's first module, and the tools that stems share."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from reid_nas.system.errors import InputError


class Stem(nn.Module):
    """Turns images into the feature maps that the first stage takes."""

    description = "pretrained stem"
    """The stem's title in a figure."""

    def maps(self, images: Tensor, cut: int, norm: Any) -> list[Tensor]:
        """Return the last maps. A stem with stages of its own may put earlier maps before them.

        `cut` and `norm` are a path's choices. Each stem reads only those that it offers.
        """
        return [self(images)]

    def enable_recompute(self) -> None:
        """Turn on activation checkpointing inside the stem. Only a whole model is large enough to gain."""

    def depths(self) -> Mapping[nn.Parameter, int]:
        """Return how many layers lie between each weight and the output, for layer-wise rate decay."""
        return {}

    def load_model(self, model: nn.Module, source: object) -> None:
        """Copy the weights of another library's model, which the stem must hold whole."""
        raise InputError(f"The weights in {source} are not those of a reid-nas network. Use --from.")


class PretrainedStem(Stem, nn.Sequential):
    """Holds the first layers of a pretrained model, whose later layers lie in the network's stages."""


class Renormalise(nn.Module):
    """Converts images from ImageNet's mean and deviation, which our networks take, to a model's own."""

    input_scale: Tensor
    input_shift: Tensor

    def __init__(self, model: Any):
        super().__init__()
        own = tuple(model.pretrained_cfg["mean"]), tuple(model.pretrained_cfg["std"])
        self.is_needed = own != (IMAGENET_MEAN, IMAGENET_STD)
        ours, theirs = (torch.tensor(one).view(2, 3, 1, 1) for one in ((IMAGENET_MEAN, IMAGENET_STD), own))
        self.register_buffer("input_scale", ours[1] / theirs[1])
        self.register_buffer("input_shift", (ours[0] - theirs[0]) / theirs[1])

    def forward(self, images: Tensor) -> Any:
        return images * self.input_scale + self.input_shift if self.is_needed else images


def strided_layers(model: nn.Module) -> dict[str, Any]:
    """Return, by name, the layers of any class whose stride of 2 can be changed."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if getattr(layer, "stride", None) in (2, (2, 2)) and not list(layer.children())
    }


def set_stride(layers: Iterable[Any], stride: tuple[int, int]) -> None:
    for layer in layers:
        if isinstance(layer, nn.AvgPool2d | nn.MaxPool2d) and layer.kernel_size in (2, layer.stride):
            layer.kernel_size = stride  # a pool without overlap must keep the size of the branch beside it
        layer.stride = stride
