"""Labels that hold only within a camera, and that improve as the network does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from reid_nas.data.training_set import TrainingSet
from reid_nas.models.network import Network


class Labeller(Protocol):
    """Guesses which tracks or bare crops show the same person."""

    @property
    def relabel_at(self) -> Sequence[float]:
        """The shares of the stage at which it is asked."""

    def __call__(self, network: Network, data: TrainingSet, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a person for each image, numbered from 0, and each person's mean features."""


class PseudoLabels:
    """Holds the latest guess of who is in each image.

    Two identities that share no camera may be one person, so the loss does not push them apart.
    """

    def __init__(self, data: TrainingSet, device: torch.device):
        self._tracks, self._device, self.rounds_done = data, device, 0
        self.adopt(data.pids)

    def adopt(self, people: np.ndarray) -> None:
        tracks = self._tracks
        assert tracks.spans is not None
        self.data = replace(tracks, pids=people, people=())
        # As many rows as the classifier has. Those beyond the people have no camera, and so never count.
        cameras = np.zeros((tracks.num_identities, len(tracks.camera_names)), np.float32)
        cameras[people, tracks.camids] = 1
        cameras[people[np.isnan(tracks.spans[:, 0])]] = 1  # a labelled person differs from everyone
        self._cameras = torch.from_numpy(cameras).to(self._device)

    def class_mask(self, pids: Tensor) -> Tensor:
        """Return a mask [images, classes] of each image's own class and its sure negatives."""
        return self._cameras[pids] @ self._cameras.T > 0

    def state_dict(self) -> dict[str, Any]:
        return {"rounds_done": self.rounds_done, "people": torch.from_numpy(self.data.pids)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rounds_done = state["rounds_done"]
        self.adopt(state["people"].numpy())
