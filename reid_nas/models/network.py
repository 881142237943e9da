"""A trunk and a head. One class builds both a supernet and the network derived from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reid_nas.arch import (
    Architecture,
)
from reid_nas.models.cell import Gate
from reid_nas.models.choices import Choices, gumbel_noise
from reid_nas.models.head import Classifier, Head
from reid_nas.models.site import Site
from reid_nas.models.stored_names import rename_version_1_keys
from reid_nas.models.trunk import Routes, Trunk


@dataclass
class Output:
    """What a network returns in training. In evaluation it returns the features alone."""

    logits: Tensor
    """[groups of features, images, identities]"""
    features: Tensor
    routes: Routes
    raw: Sequence[Tensor]
    """Each branch's features before its neck."""


class Network(nn.Module):
    """With `num_classes=0` there is no classifier, and the network only embeds."""

    def __init__(
        self, arch: Architecture, num_classes: int = 0, *, sampled: bool = False, weights: str = "none"
    ):
        super().__init__()
        self.arch, self.num_classes = arch, num_classes
        self.trunk = Trunk(arch, weights)
        self.head = Head(arch, self.trunk.earlier_width)
        self.classifier = Classifier(arch, self.head.widths, num_classes) if num_classes else None
        self.choices = Choices(arch.choices(), sampled) if arch.choices() else None
        self.site = Site()
        self.register_load_state_dict_pre_hook(rename_version_1_keys)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, lmda: float = 1.0, noise: Tensor | None = None) -> Output | Tensor:
        """In training, the Gumbel noise is drawn here unless it is given. Evaluation has none."""
        gates: Mapping[str, Gate] = {}
        if self.choices is not None:
            if noise is None and self.training:
                noise = gumbel_noise(len(self.choices.logits))
            gates = self.choices.gates(lmda, noise)
        maps, routes = self.trunk(images, gates)
        features, raw = self.head(maps)
        if not self.training or self.classifier is None:
            return features
        return Output(self.classifier(features), features, routes, raw)
