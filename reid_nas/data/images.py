"""Image files as arrays, and as the network's input."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TypeVar

import cv2
import numpy as np
import torch

from reid_nas.data.boxes import split_box
from reid_nas.data.content import read_again, stamp
from reid_nas.data.decoding import decode
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size
from reid_nas.system.errors import InputError
from reid_nas.system.hardware import using_threads

MAX_PIXELS = 80_000_000

T = TypeVar("T")
R = TypeVar("R")


def read_image(path: str) -> np.ndarray:
    """Upright 8-bit RGB [H, W, 3]: the whole image, or the box that `path` names in it."""
    file, box = split_box(path)
    if box is None:
        return _read_whole(file)
    frame = _read_frame(file, stamp(file))
    crop = frame[box.y : box.y + box.height, box.x : box.x + box.width]
    if not crop.size:
        raise InputError(
            f"{path}: the box lies outside the image's {frame.shape[1]}x{frame.shape[0]} pixels "
            "(if the files are crops already, remove the manifest's box columns)"
        )
    return crop.copy()


def _read_whole(file: str) -> np.ndarray:
    raw = read_again(file)
    try:
        return decode(raw, MAX_PIXELS)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


@lru_cache(maxsize=16)
def _read_frame(file: str, _stamp: int) -> np.ndarray:
    """Decoded once for all its boxes, if they are read in the order of their paths."""
    return _read_whole(file)


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    return image if image.shape[:2] == size else cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)


def in_parallel(function: Callable[[T], R], items: Sequence[T], chunk: int = 128) -> Iterator[R]:
    """`map` on torch's count of threads, each of which uses one core, with few results waiting at once."""
    threads = torch.get_num_threads()
    if threads == 1 or len(items) <= chunk:
        yield from map(function, items)
        return
    waiting: deque[Future[list[R]]] = deque()
    with (
        using_threads(threads),  # puts back the default for new threads, which the workers change
        ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool,
    ):
        for start in range(0, len(items), chunk):
            waiting.append(pool.submit(lambda part: [*map(function, part)], items[start : start + chunk]))
            if len(waiting) > 2 * threads:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()


_LEVELS = ((np.arange(256)[:, None] / 255 - np.array(IMAGENET_MEAN)) / np.array(IMAGENET_STD)).astype(
    np.float32
)


def normalise(images: np.ndarray) -> torch.Tensor:
    """uint8 RGB [N, H, W, 3] to the network's input: float32 [N, 3, H, W], channels-last in memory."""
    rows = np.ascontiguousarray(images).reshape(-1, *images.shape[2:])
    return torch.from_numpy(cv2.LUT(rows, _LEVELS[None]).reshape(images.shape)).permute(0, 3, 1, 2)
