"""What an adapted model knows of its site: BatchNorm's statistics for each camera, and thresholds."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from reid_nas.models.parts import batch_norms
from reid_nas.system.errors import InputError

if TYPE_CHECKING:
    from reid_nas.models.network import Network


@dataclass(frozen=True)
class Site:
    """Empty for a model that was not adapted. A threshold is the cosine that lets in 1% of strangers."""

    cameras: Mapping[str, Tensor] = field(default_factory=dict)
    """As from `read_statistics`."""
    threshold: float | None = None
    """Under the network's own statistics, which are those of all cameras together."""
    camera_threshold: float | None = None
    """Under each camera's statistics."""
    held_out: Mapping[str, object] | None = None
    """What `adapt` scored on tracks that it did not train on. It goes into `metrics.json` only."""


def _buffers(network: nn.Module) -> list[Tensor]:
    return [
        norm.get_buffer(name) for norm in batch_norms(network) for name in ("running_mean", "running_var")
    ]


def read_statistics(network: nn.Module) -> Tensor:
    return torch.cat(_buffers(network)).cpu()


def write_statistics(network: nn.Module, statistics: Tensor) -> None:
    buffers = _buffers(network)
    for buffer, values in zip(buffers, statistics.split([len(buffer) for buffer in buffers]), strict=True):
        buffer.copy_(values)


def for_camera(network: "Network", camera: str | None, source: object) -> "Network":
    """A copy with that camera's statistics; with no camera, the network itself."""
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
