"""Decoded training images with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reid_nas.data.dataset import Dataset, Labels, encode
from reid_nas.data.store import decoded
from reid_nas.spec.preprocessing import Size


@dataclass(frozen=True)
class TrainingSet:
    """Some rows of a store, with identities numbered from 0."""

    images: np.ndarray
    rows: np.ndarray
    pids: np.ndarray
    camids: np.ndarray
    camera_names: tuple[str, ...]

    @classmethod
    def join(cls, sources: Sequence[Dataset], size: Size) -> "TrainingSet":
        crops = [(source.name, crop) for source in sources for crop in source.train]
        cameras = [
            (f"{name} " if len(sources) > 1 else "") + (crop.camid or "unknown") for name, crop in crops
        ]
        return cls(
            decoded([crop.path for _, crop in crops], size),
            np.arange(len(crops)),
            encode((name, crop.pid) for name, crop in crops),
            encode(cameras),
            tuple(dict.fromkeys(cameras)),
        )

    @property
    def num_identities(self) -> int:
        return int(self.pids.max()) + 1

    @property
    def size(self) -> Size:
        return self.images.shape[1], self.images.shape[2]

    def hold_out(self, share: float, seed: int) -> "tuple[TrainingSet, TrainingSet | None]":
        """Set aside a share of the identities, unless fewer than two would be left on either side."""
        eligible = np.flatnonzero(np.bincount(self.pids) > 1)
        count = min(max(2, round(share * self.num_identities)), len(eligible), self.num_identities - 2)
        if share == 0 or count < 2:
            return self, None
        held = np.isin(self.pids, np.random.default_rng(seed).permutation(eligible)[:count])
        return self._subset(~held), self._subset(held)

    def first_people(self, images: int) -> "TrainingSet":
        """Whole identities, at least two, until there are about this many images."""
        return self._subset(self.pids < max(2, np.searchsorted(np.cumsum(np.bincount(self.pids)), images)))

    def _subset(self, keep: np.ndarray) -> "TrainingSet":
        pids = encode(self.pids[keep].tolist())
        return replace(self, rows=self.rows[keep], pids=pids, camids=self.camids[keep])

    def labels_against_itself(self) -> Labels:
        """Each image queries all the others: those of other cameras, if that leaves any match."""
        labels = Labels(self.pids, self.camids, self.pids, self.camids)
        return labels if labels.matched().any() else Labels(self.pids, self.rows, self.pids, self.rows)
