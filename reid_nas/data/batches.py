"""Draw identity-balanced, augmented batches. Each depends only on the seed and the step."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from reid_nas.config import AugmentConfig
from reid_nas.data.augmentation import (
    UNSEEN_STRENGTH,
    Augmentation,
    apply_with_opencv,
    apply_with_torch,
    draw_augmentation,
    draw_cameras,
    to_device,
)
from reid_nas.data.store import Images
from reid_nas.data.training_set import TrainingSet
from reid_nas.preprocessing import Size

_LARGEST_SHARE = 0.25
_SHARE_OF_FREE_MEMORY = 0.2
_ON_DEVICES = WeakValueDictionary[object, Tensor]()


def _capped_groups(groups: list[int]) -> list[int]:
    """Limit each person's count of groups to a quarter of an epoch, or to twice the median if that is more.

    A person who is limited shows different images in each epoch.
    """
    floor, cap = 2 * statistics.median_low(groups), max(groups)
    while (allowed := max(floor, int(_LARGEST_SHARE * np.minimum(groups, cap).sum()))) < cap:
        cap = allowed
    return [min(count, cap) for count in groups]


class IdentitySampler:
    """Draws batches in groups of `instances` images of one person. With 1, this is a plain shuffle."""

    def __init__(self, pids: np.ndarray, batch_size: int, instances: int, ranks: int, seed: Sequence[int]):
        self._images_of_people = np.split(np.argsort(pids, kind="stable"), np.cumsum(np.bincount(pids))[:-1])
        self._seed, self._ranks = seed, ranks
        # BatchNorm needs two images on each rank, and the ranking losses two people.
        self.per_rank = max(2, min(batch_size, len(pids)) // ranks)
        self._instances = min(instances, self.per_rank // 2)
        self._groups = [max(1, round(len(images) / self._instances)) for images in self._images_of_people]
        if instances > 1:
            self._groups = _capped_groups(self._groups)
        self._groups_per_batch = ranks * math.ceil(self.per_rank / self._instances)
        self.steps_per_epoch = max(1, round(sum(self._groups) / self._groups_per_batch))
        self._epoch, self._batches = -1, np.empty(0, int)

    def batch(self, step: int) -> np.ndarray:
        """Return this step's batch as positions in `pids`, with each rank's share in turn."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._plan(np.random.default_rng([*self._seed, 0, epoch]))
        return self._batches[position].reshape(self._ranks, -1)[:, : self.per_rank].ravel()

    def _plan(self, rng: np.random.Generator) -> np.ndarray:
        groups, times = [], []
        for images, count in zip(self._images_of_people, self._groups, strict=True):
            groups.append(np.resize(rng.permutation(images), (count, self._instances)))
            # Spreading a person's groups evenly over the epoch puts them in different batches.
            times.append((np.arange(count) + rng.random()) / count)
        ordered = np.concatenate(groups)[np.argsort(np.concatenate(times))]
        return rng.permutation(
            np.resize(ordered, (self.steps_per_epoch, self._groups_per_batch * self._instances))
        )


def scaled_size(size: Size, scale: float) -> Size:
    """Scale an image size down, to whole multiples of the networks' total stride of 16."""
    height, width = (min(side, 16 * max(2, round(side * scale / 16))) for side in size)
    return size if scale == 1 else (height, width)


def _resident(images: Images, device: torch.device) -> Tensor | None:
    """Return a copy of the images on the GPU, or None if they do not fit. All loaders share one copy."""
    if device.type != "cuda" or not isinstance(images, np.ndarray):
        return None
    key = images.ctypes.data, images.shape, device
    copy = _ON_DEVICES.get(key)
    if copy is None and images.nbytes < _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]:
        copy = _ON_DEVICES[key] = torch.tensor(images, device=device)
    return copy


class Batches:
    """Provides this rank's share of each augmented batch, on the device and under torchreid's keys.

    With `as_unseen_site`, each batch gives every camera a random colour and gamma, which its images share.
    """

    def __init__(
        self,
        data: TrainingSet,
        augment: AugmentConfig,
        *,
        batch_size: int,
        instances: int,
        seed: Sequence[int],
        device: torch.device,
        rank: int = 0,
        ranks: int = 1,
        as_unseen_site: bool = False,
    ):
        self._as_unseen_site = as_unseen_site
        self.data, self._augment, self._seed, self._device = data, augment, seed, device
        self._sampler = IdentitySampler(data.pids, batch_size, instances, ranks, seed)
        self._resident = _resident(data.images, device)
        self._share = slice(rank * self._sampler.per_rank, (rank + 1) * self._sampler.per_rank)

    def __len__(self) -> int:
        return self._sampler.steps_per_epoch

    def _choose(self, step: int) -> tuple[np.ndarray, Augmentation]:
        chosen = self._sampler.batch(step)
        rng = np.random.default_rng([*self._seed, 1, step])
        plan = draw_augmentation(self._augment, len(chosen), self.data.size, rng)
        if self._as_unseen_site:
            colour, gamma = draw_cameras(len(self.data.camera_names), rng, UNSEEN_STRENGTH)
            plan = plan._replace(
                colour=colour[self.data.camids[chosen]], gamma=gamma[self.data.camids[chosen]]
            )
        return chosen[self._share], plan.take(self._share)

    def at(self, step: int, scale: float = 1.0) -> dict[str, Any]:
        """Return the batch of this step, at `scale` times the stored resolution."""
        return self.augment(self.sample_batch(step), scale)

    def taken_from(self, images: Images, step: int) -> Tensor:
        """Return this step's images, with the same augmentation, from a store of another image size."""
        chosen, plan = self._choose(step)
        size = images.shape[1], images.shape[2]
        rows, ratio = self.data.rows[chosen], np.divide(size, self.data.size)
        plan = plan._replace(
            shift=np.round(plan.shift * ratio).astype(int),
            erase=np.round(plan.erase * ratio.repeat(2)).astype(int),
        )
        return _augmented(to_device(images[rows], self._device), to_device(plan.packed(), self._device), size)

    def sample_batch(self, step: int) -> dict[str, Tensor]:
        """Choose this step's images and their augmentation. This is the part that runs on the host."""
        chosen, plan = self._choose(step)
        data = self.data
        rows = data.rows[chosen]
        arrays = {"pid": data.pids[chosen], "camid": data.camids[chosen], "plan": plan.packed()}
        arrays |= {"pixels": data.images[rows]} if self._resident is None else {"rows": rows}
        return {key: to_device(array, self._device) for key, array in arrays.items()}

    def augment(self, sampled: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
        """Apply the chosen augmentation. This part runs on the device, so a CUDA graph can record it."""
        pixels = sampled["pixels"] if self._resident is None else self._resident[sampled["rows"]]
        images = _augmented(pixels, sampled["plan"], scaled_size(self.data.size, scale))
        return {"img": images, "pid": sampled["pid"], "camid": sampled["camid"]}


def _augmented(pixels: Tensor, plan: Tensor, size: Size) -> Tensor:
    if pixels.device.type == "cpu":
        return apply_with_opencv(pixels.numpy(), Augmentation.unpacked(plan.numpy()), size)
    return apply_with_torch(pixels, plan, size)
