"""Where the switch gates send the images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reid_nas.arch import SWITCH
from reid_nas.models.network import Network
from reid_nas.models.trunk import Routes

_MAX_CAMERAS = 32


class ExpertLoads:
    """Counts the images that each switch operation sends to each expert, by camera."""

    def __init__(self, network: Network, cameras: Sequence[str]):
        self._cameras = cameras
        self._experts = {
            name: [f"{number}_{kind}" for number, kind in enumerate(cell.spec.experts, 1)]
            for name, cell in network.trunk.cells().items()
            if SWITCH in cell.spec.operation
        }
        self._counts: dict[str, Tensor] = {}
        """By cell, [camera, 1 + expert]. Column 0 counts the dropped images."""

    @property
    def has_switches(self) -> bool:
        return bool(self._experts)

    def add(self, routes: Routes, camids: Tensor) -> None:
        for cell, routing in routes.items():
            columns = 1 + len(self._experts[cell])
            if cell not in self._counts:
                self._counts[cell] = torch.zeros(len(self._cameras), columns, device=camids.device)
            places = camids * columns + routing.index + 1
            self._counts[cell].view(-1).index_add_(0, places, torch.ones(len(places), device=camids.device))

    def pop_shares(self) -> dict[str, float]:
        """Return the shares of the images since the last call, by TensorBoard tag."""
        shares = {}
        for cell, counts in self._counts.items():
            if not counts.any():
                continue
            dropped, *loads = (counts.sum(0) / counts.sum()).tolist()
            shares[f"dropped/{cell}"] = dropped
            shares |= {f"load/{cell}/{e}": load for e, load in zip(self._experts[cell], loads, strict=True)}
            for camera, row in zip(self._cameras[:_MAX_CAMERAS], counts.tolist(), strict=False):
                for expert, count in zip(self._experts[cell], row[1:], strict=True):
                    if sum(row):
                        shares[f"route/{cell}/{expert}/camera {camera}"] = count / sum(row)
            counts.zero_()  # in place: a CUDA graph goes on adding to this tensor
        return shares
