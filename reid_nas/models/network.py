"""Joins a trunk and a head. One class builds both a supernet and the networks derived from it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reid_nas.arch import POOL, Architecture, ArchSample
from reid_nas.models.batch_norm import write_statistics
from reid_nas.models.choices import Choices, gumbel_noise
from reid_nas.models.head import Classifier, Head
from reid_nas.models.trunk import Gates, Routes, Trunk
from reid_nas.models.weights_io import load_exactly
from reid_nas.system.errors import InputError


class Output(NamedTuple):
    """Holds what a network returns in training. In evaluation it returns the features alone.

    `DataParallel` can gather it, since it is a named tuple whose tensors all join along their first side.
    """

    logits_by_image: Tensor
    """[images, groups of features, identities]"""
    features: Tensor
    routes: Routes
    """Each switch's routing. Its `balance_loss` has one entry for each replica of the network."""
    raw: Sequence[Tensor]
    """Each branch's features before its neck."""

    @property
    def logits(self) -> Tensor:
        """Return the logits as [groups of features, images, identities]."""
        return self.logits_by_image.transpose(0, 1)


@dataclass(frozen=True)
class Site:
    """Holds what an adapted model knows of its site.

    A threshold is the cosine at a false match rate of 1%.
    """

    cameras: Mapping[str, Tensor] = field(default_factory=dict)
    """Each camera's BatchNorm statistics, as `read_statistics` gives them."""
    threshold: float | None = None
    """The threshold under the network's own statistics, which are those of all cameras together."""
    camera_threshold: float | None = None
    """The threshold under each camera's statistics."""
    held_out: Mapping[str, object] | None = None
    """What `adapt` scored on tracks that it did not train on. It goes into `metrics.json` only."""


class Network(nn.Module):
    """Embeds images, as a supernet or as a fixed network. With `num_classes=0` it has no classifier."""

    def __init__(
        self, arch: Architecture, num_classes: int = 0, *, sampled: bool = False, weights: str = "none"
    ):
        super().__init__()
        self.arch, self.num_classes = arch, num_classes
        self.trunk = Trunk(arch, weights)
        self.head = Head(arch, self.trunk.widths)
        self.classifier = Classifier(arch, self.head.widths, num_classes) if num_classes else None
        self.choices = Choices(arch, sampled) if arch.choices() else None
        self.site = Site()
        self.levels: tuple[int, int] | None = None
        """The values of black and white in its 16-bit training images, which its files store."""
        self.to(memory_format=torch.channels_last)

    def forward(
        self,
        images: Tensor,
        lmda: float = 1.0,
        noise: Tensor | Sequence[float] | None = None,
        path: ArchSample | None = None,
    ) -> Output | Tensor:
        """Run the images. A supernet settles the choices that are not in `path` by Gumbel `noise`.

        Under `DataParallel`, give `noise` as a list, since a tensor would be split like the images.
        """
        gates: Gates = path or {}
        if self.choices is not None and len(gates) < len(self.choices.candidates):
            if noise is None and self.training:
                noise = gumbel_noise(len(self.choices.logits))
            gates = self.choices.gates(lmda, None if noise is None else torch.as_tensor(noise), path or {})
        maps, routes = self.trunk(images, gates)
        features, raw = self.head(maps, self.trunk.cut(gates), gates.get(POOL))
        if not self.training or self.classifier is None:
            return features
        routes = {cell: one._replace(balance_loss=one.balance_loss.view(1)) for cell, one in routes.items()}
        return Output(self.classifier(features).transpose(0, 1), features, routes, raw)


def inherit(network: Network, source: nn.Module, name: object) -> None:
    """Copy a model's weights into `network`, which keeps its own classifier and logits.

    `source` is one of our networks or supernets, or the torchreid model that `network` holds whole.
    `name` stands for it in an error.
    """
    if not isinstance(source, Network):
        network.trunk.stem.load_model(source, name)
        return
    cut = network.arch.stem.cut or len(source.arch.stages) - len(network.arch.stages)
    # A supernet's head has a first layer for each cut, and the network takes that of its own cut.
    state = {key.replace(f".mix.cut{cut}.", ".mix."): value for key, value in source.state_dict().items()}
    state |= source.state_dict()
    own = network.state_dict()
    state |= {key: value for key, value in own.items() if key.startswith(("classifier.", "choices."))}
    load_exactly(network, {key: value for key, value in state.items() if key in own}, name)


def derive(supernet: Network, picks: Mapping[str, str]) -> Network:
    """Return the network that computes this path of the supernet, with its weights."""
    with torch.random.fork_rng(devices=[]):
        network = Network(supernet.arch.derive(picks))
    inherit(network, supernet, "the supernet")
    return network.to(next(supernet.parameters()).device)


def for_camera(network: Network, camera: str | None, source: object) -> Network:
    """Return a copy of the network with that camera's statistics, or with no camera the network itself."""
    if camera is None:
        return network
    site = network.site
    if camera not in site.cameras:
        known = f"Its cameras are: {', '.join(site.cameras)}." if site.cameras else "It has not been adapted."
        raise InputError(f"--camera: {source} has no statistics for '{camera}'. {known}")
    network = copy.deepcopy(network)
    write_statistics(network, site.cameras[camera])
    network.site = Site(threshold=site.camera_threshold)
    return network
