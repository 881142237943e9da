"""The forms in which a caller may hand over images, each turned into 8-bit RGB."""

import os
from collections.abc import Iterable

import numpy as np
import PIL.Image
from PIL import ImageMode, ImageOps
from torch import Tensor

from reid_nas.data.images import read_image
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.files import PathLike

Image = PathLike | PIL.Image.Image | np.ndarray | Tensor
_MAX_CHANNELS = 4


def list_images(images: Image | Iterable[Image]) -> list[Image]:
    """One image, a stack of them or any iterable, as a list."""
    if isinstance(images, str | os.PathLike | PIL.Image.Image):
        return [images]
    if isinstance(images, np.ndarray | Tensor):
        if images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= _MAX_CHANNELS):
            return [images]
        if images.ndim == 3 and len(images) in (3, 4):
            raise InputError(
                f"An array of shape {tuple(images.shape)} may be one channels-first image or {len(images)} "
                "grey ones. Pass [array] for one image, or list(array) for grey ones."
            )
    return list(images)


def as_rgb(image: Image, bgr: bool) -> np.ndarray:
    """uint8 [H, W, 3]. `bgr` is about arrays: files and PIL images know their own colours."""
    if isinstance(image, str | os.PathLike):
        return read_image(os.fspath(image))
    if isinstance(image, PIL.Image.Image):
        return _from_pillow(image)
    given = image.numpy(force=True) if isinstance(image, Tensor) else np.asarray(image)
    array = given[:, :, None] if given.ndim == 2 else given
    if array.ndim == 3 and array.shape[2] > _MAX_CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] > _MAX_CHANNELS or array.size == 0:
        raise InputError(
            "An image must be a path, a PIL image, or a uint8 array [height, width, 3] or "
            f"[3, height, width]; got {given.dtype} of shape {given.shape}."
        )
    return np.ascontiguousarray(
        array[:, :, [0, 0, 0] if array.shape[2] < 3 else [2, 1, 0] if bgr else [0, 1, 2]]
    )


def _from_pillow(image: PIL.Image.Image) -> np.ndarray:
    if np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1:  # Pillow would clip it at 255
        raise InputError(
            f"A PIL image of mode {image.mode} does not say which value is white. "
            "Scale it to 8 bits, or give its file's path."
        )
    try:
        rgb = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, ValueError) as error:  # Pillow decodes only now
        raise InputError(f"Cannot read a PIL image ({first_line(error)}). Open it again.") from None
    return as_rgb(rgb, bgr=False)
