"""Augmentation. One random plan for a batch is carried out by OpenCV on the CPU, or by torch on a GPU."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid_nas.config import AugmentConfig
from reid_nas.data.images import normalise, resize
from reid_nas.data.training_set import TrainingSet
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size

_FILL = tuple(round(255 * level) for level in IMAGENET_MEAN)
_LUMA = np.array([0.299, 0.587, 0.114])
ONLY_FLIPS = AugmentConfig(shift=0, erase=0)
"""For batches that should look as the images do in use."""
UNSEEN_STRENGTH = 1.6
"""Cameras that stand for an unseen site depart this much further than any in training."""
_UNSEEN_LOOKS = 16
_LARGEST_LOG_ZOOM, _LARGEST_LOG_STRETCH, _LARGEST_TILT = 0.2, 0.15, 0.08
_LEVELS = np.linspace(0, 1, 256)
_PACKED_WIDTHS = [2, 1, 12, 4, 1, 1, 4]
"""The columns that each field of an `Augmentation` fills when it is packed."""


class Augmentation(NamedTuple):
    """The random changes that were drawn for each image of a batch."""

    shift: np.ndarray
    """[N, 2] rows and columns to move by; the edge is repeated."""
    flip: np.ndarray
    """[N]"""
    colour: np.ndarray
    """[N, 3, 4] an affine map of RGB."""
    erase: np.ndarray
    """[N, 4] top, bottom, left and right of a box to blank; it may be empty."""
    black: np.ndarray
    """[N] whether what moves into view is black instead."""
    gamma: np.ndarray
    """[N] the power to which each value in [0, 1] is raised, before `colour`."""
    warp: np.ndarray
    """[N, 2, 2] maps each point (x, y) to the one that it shows. Both run from -1 to 1 across the image."""

    def packed(self) -> np.ndarray:
        """Return the plan as one array [N, 25], so that it reaches a device in one copy."""
        return np.concatenate([field.reshape(len(field), -1) for field in self], axis=1, dtype=np.float32)

    @classmethod
    def unpacked(cls, packed: np.ndarray) -> "Augmentation":
        shift, flip, colour, erase, black, gamma, warp = np.split(
            packed, np.cumsum(_PACKED_WIDTHS[:-1]), axis=1
        )
        return cls(
            shift.astype(int),
            flip[:, 0] > 0,
            colour.reshape(-1, 3, 4),
            erase.astype(int),
            black[:, 0] > 0,
            gamma[:, 0],
            warp.reshape(-1, 2, 2),
        )

    def take(self, rows: slice) -> "Augmentation":
        return Augmentation(*(field[rows] for field in self))


def draw_augmentation(
    config: AugmentConfig, count: int, size: Size, rng: np.random.Generator
) -> Augmentation:
    sides = np.array(size)
    reach = np.minimum(config.pad, sides // 2) if config.pad else np.round(sides * config.shift).astype(int)
    shift = rng.integers(-reach, reach + 1, (count, 2))
    flip = rng.random(count) < config.flip

    # Random erasing (Zhong et al., 2020).
    area = rng.uniform(0.02, config.erase_area, (count, 1)) * sides.prod()
    aspect = np.exp(rng.uniform(-1.2, 1.2, (count, 1)) * [1, -1])
    extent = np.minimum(np.sqrt(area * aspect).astype(int), sides) * (rng.random((count, 1)) < config.erase)
    corner = rng.integers(0, sides - extent + 1)
    erase = np.stack([corner, corner + extent], axis=2).reshape(count, 4)
    colour, gamma = _with_cameras(_draw_colour(config, count, rng), config.cameras, rng)
    warp = _draw_warps(config.warp, count, size, rng)
    return Augmentation(shift, flip, colour, erase, np.full(count, config.pad > 0), gamma, warp)


def _draw_warps(share: float, count: int, size: Size, rng: np.random.Generator) -> np.ndarray:
    """Zoom, stretch and tilt a share of the images about their centres. Returns each image's `warp`."""
    is_chosen = rng.random(count) < share
    largest = np.array([[_LARGEST_LOG_ZOOM], [_LARGEST_LOG_STRETCH], [_LARGEST_TILT]])
    zoom, stretch, tilt = largest * rng.uniform(-1, 1, (3, count)) * is_chosen
    aspect = size[0] / size[1]
    rows = [[np.exp(zoom + stretch), tilt * aspect], [-tilt / aspect, np.exp(zoom)]]
    return np.array(rows, np.float32).transpose(2, 0, 1)


def draw_cameras(
    count: int, rng: np.random.Generator, strength: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Make up cameras that show `lift + gain * cast * x ** gamma`. Returns their `colour` and `gamma`."""

    def drawn(low: float, high: float, *shape: int) -> np.ndarray:
        return strength * rng.uniform(low, high, (count, *shape))

    lift, gain, cast = drawn(0, 0.15, 1, 1), 1 + drawn(-0.4, 0.1, 1, 1), 1 + drawn(-0.13, 0.13, 3, 1)
    colour = gain * cast * np.eye(3, 4) + 255 * lift * [0, 0, 0, 1]
    return colour.astype(np.float32), np.exp(drawn(-0.4, 0.4))


def _with_cameras(
    colour: np.ndarray, share: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Show a share of the images through made-up cameras. Returns each image's `colour` and `gamma`."""
    is_chosen = rng.random(len(colour)) < share
    cameras, gamma = draw_cameras(len(colour), rng)
    seen = cameras[:, :, :3] @ colour + cameras * [0, 0, 0, 1]
    return np.where(is_chosen[:, None, None], seen, colour).astype(np.float32), np.where(is_chosen, gamma, 1)


def _draw_colour(config: AugmentConfig, count: int, rng: np.random.Generator) -> np.ndarray:
    def factor(strength: float, channels: int = 1) -> np.ndarray:
        return 1 + rng.uniform(-strength, strength, (count, channels, 1))

    saturation, contrast = factor(config.saturation), factor(config.contrast)
    linear = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    offset = (1 - contrast) * np.array(_FILL)[:, None]
    gain = factor(config.brightness) * factor(config.tint, channels=3)
    return (gain * np.concatenate([linear, offset], axis=2)).astype(np.float32)


def _recolour(image: np.ndarray, colour: np.ndarray, gamma: float) -> None:
    curve = (255 * _LEVELS**gamma).round().astype(np.uint8)
    image[:] = cv2.transform(cv2.LUT(image, curve), colour)


def _warped(image: np.ndarray, warp: np.ndarray) -> np.ndarray:
    sides = np.array(image.shape[1::-1])
    in_pixels, centre = warp * sides[:, None] / sides, (sides - 1) / 2
    matrix = np.column_stack([in_pixels, centre - in_pixels @ centre])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, sides.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def apply_with_opencv(images: np.ndarray, plan: Augmentation, size: Size) -> Tensor:
    height, width = images.shape[1:3]
    batch = np.empty(images.shape, np.uint8)
    border = cv2.BORDER_CONSTANT if plan.black.any() else cv2.BORDER_REPLICATE
    recolours = (plan.colour != np.eye(3, 4)).any(axis=(1, 2)) | (plan.gamma != 1)
    warps = (plan.warp != np.eye(2)).any(axis=(1, 2))
    for n, out in enumerate(batch):
        image = _warped(images[n], plan.warp[n]) if warps[n] else images[n]
        (down, right), (top, bottom, left, end) = plan.shift[n].tolist(), plan.erase[n].tolist()
        margins = max(down, 0), max(-down, 0), max(right, 0), max(-right, 0)
        kept = image[margins[1] : height - margins[0], margins[3] : width - margins[2]]
        cv2.copyMakeBorder(kept, *margins, border, dst=out)
        if plan.flip[n]:
            cv2.flip(out, 1, dst=out)
        if recolours[n]:
            _recolour(out, plan.colour[n], plan.gamma[n])
        if bottom > top and end > left:
            cv2.rectangle(out, (left, top), (end - 1, bottom - 1), _FILL, cv2.FILLED)
    return normalise(batch if size == (height, width) else np.stack([resize(out, size) for out in batch]))


def through_unseen_cameras(data: TrainingSet, seed: int) -> TrainingSet:
    """Return a copy of these images, as many made-up cameras would show them. No person has one twice."""
    looks = _UNSEEN_LOOKS + len(data.camera_names)
    colours, gammas = draw_cameras(looks, np.random.default_rng([seed, 4]), UNSEEN_STRENGTH)
    images = np.array(data.images[data.rows])
    for image, look in zip(images, (data.pids + data.camids) % looks, strict=True):
        _recolour(image, colours[look], gammas[look])
    crops = [data.crops[row] for row in data.rows]
    return replace(data, images=images, rows=np.arange(len(images)), crops=crops)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to a device. On CUDA it goes through pinned memory, so that the host does not wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@cache
def _constants(device: torch.device) -> Tensor:
    return to_device(np.array([_FILL, IMAGENET_MEAN, IMAGENET_STD], np.float32), device)


def _warped_with_torch(batch: Tensor, warp: Tensor) -> Tensor:
    planes = batch.permute(0, 3, 1, 2).float()
    height, width = planes.shape[2:]
    y, x = ((2 * torch.arange(side, device=batch.device) + 1) / side - 1 for side in (height, width))
    from_x, from_y = warp.reshape(-1, 1, 1, 2, 2).unbind(4)
    grid = from_x * x[:, None] + from_y * y[:, None, None]
    warped = F.grid_sample(planes, grid, padding_mode="border", align_corners=False)
    return warped.permute(0, 2, 3, 1).round()


def apply_with_torch(batch: Tensor, packed: Tensor, size: Size) -> Tensor:
    """Augment uint8 images [N, H, W, 3] by a packed plan, on their device. A CUDA graph can record it."""
    shift, flip, colour, erase, black, gamma, warp = packed.split(_PACKED_WIDTHS, dim=1)
    shift, colour, (fill, mean, std) = shift.long(), colour.reshape(-1, 3, 4), _constants(batch.device)
    count, height, width, _ = batch.shape
    n, y, x = (torch.arange(side, device=batch.device) for side in (count, height, width))
    wanted_y, wanted_x = y - shift[:, :1], torch.where(flip > 0, width - 1 - x, x) - shift[:, 1:]
    from_y, from_x = wanted_y.clamp(0, height - 1), wanted_x.clamp(0, width - 1)
    pixels = _warped_with_torch(batch, warp)[n[:, None, None], from_y[:, :, None], from_x[:, None, :]]
    outside = (from_y != wanted_y)[:, :, None] | (from_x != wanted_x)[:, None, :]
    pixels = pixels.masked_fill((outside & (black > 0)[:, :, None])[..., None], 0)
    pixels = (255 * (pixels / 255) ** gamma[:, :, None, None]).round()
    pixels = torch.einsum("nhwc,ndc->nhwd", pixels, colour[:, :, :3]) + colour[:, None, None, :, 3]
    in_rows, in_columns = (y >= erase[:, :1]) & (y < erase[:, 1:2]), (x >= erase[:, 2:3]) & (x < erase[:, 3:])
    erased = (in_rows[:, :, None] & in_columns[:, None, :])[..., None]
    pixels = torch.where(erased, fill, pixels.round().clamp(0, 255))
    result = ((pixels / 255 - mean) / std).contiguous().permute(0, 3, 1, 2)
    return result if size == (height, width) else F.interpolate(result, size, mode="bilinear")
