"""Decode image files to upright 8-bit RGB arrays, and convert those to the network's input."""

import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TypeVar

import cv2
import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from reid_nas.data.files import read_again, split_box, stamp
from reid_nas.data.levels import FULL_RANGE, Extent, extent_of, marked_levels
from reid_nas.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Size
from reid_nas.system.errors import InputError
from reid_nas.system.hardware import using_threads

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_ITEMS_AHEAD = 4096
_NORMALISED_VALUES = ((np.arange(256)[:, None] / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)

T = TypeVar("T")
R = TypeVar("R")


def read_extent(path: str) -> Extent | None:
    """Decode an image, and return the values that it uses if it has 16 bits."""
    return extent_of(read_samples(path))


def read_image(path: str) -> np.ndarray:
    """Return upright 8-bit RGB [H, W, 3]: the whole image, or the box that `path` names in it."""
    samples = read_samples(path)
    return samples if samples.dtype == np.uint8 else (marked_levels(path) or FULL_RANGE).to_bytes(samples)


def read_samples(path: str) -> np.ndarray:
    """Return upright RGB [H, W, 3] as uint8, or as uint16 for a deeper file."""
    file, box = split_box(path)
    if box is None:
        return _read_file(file)
    frame = _read_frame(file, stamp(file))
    crop = frame[box.y : box.y + box.height, box.x : box.x + box.width]
    if not crop.size:
        raise InputError(
            f"{path}: the box lies outside the image's {frame.shape[1]}x{frame.shape[0]} pixels "
            "(check the box, or if the files are crops already, remove the manifest's box columns)"
        )
    return crop.copy()


@lru_cache(maxsize=16)
def _read_frame(file: str, _stamp: int) -> np.ndarray:
    """Decode a frame and cache it, so that its boxes need only one decoding when read in order."""
    return _read_file(file)


def _read_file(file: str) -> np.ndarray:
    """Decode a whole file to uint8 or uint16. Floats may run from 0 to 1, or from 0 to 255."""
    raw = read_again(file)
    try:
        pixels = _decode(raw)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{file}: more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception:  # decoders raise many kinds of error on damaged files
        raise InputError(f"{file}: not a readable image") from None
    if pixels.dtype == np.uint8:
        return pixels
    low, peak = float(pixels.min()), float(pixels.max())
    is_float = pixels.dtype.kind == "f"
    if not is_float and low >= 0 and peak < 2**16:
        return pixels.astype(np.uint16)
    # Resampling leaves floats a little outside their range. A peak between 1.25 and 16 is ambiguous.
    if is_float and -peak / 4 <= low <= 255 and (peak <= 1.25 or 16 <= peak <= 1.25 * 255):
        return (pixels * (255 if peak < 16 else 1)).round().clip(0, 255).astype(np.uint8)
    raise InputError(
        f"{file}: its values, from {low:g} to {peak:g}, are not levels of light; save it in 8 bits, or in 16"
    )


def _decode(raw: bytes) -> np.ndarray:
    header, (width, height) = _header(raw)
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if header is None or not _needs_pillow(header):
        image = cv2.imdecode(np.frombuffer(raw, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
        if image is not None:
            return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    if header is None:
        raise UnidentifiedImageError
    upright = ImageOps.exif_transpose(header)
    # Pillow's own conversion would clip deep grey at 255.
    if upright.mode[0] in "IF":
        return np.dstack([np.asarray(upright)] * 3)
    return np.array(upright.convert("RGB"))


def _header(raw: bytes) -> tuple[Image.Image | None, tuple[int, int]]:
    """Return the header and the size, decoding no pixels. The header is None if Pillow lacks the mode."""
    try:
        header = Image.open(io.BytesIO(raw), formats=_FORMATS)
    except UnidentifiedImageError:
        if not raw.startswith(tuple(TiffImagePlugin.PREFIXES)):
            raise
        tags = Image.Exif()  # Pillow has no mode for floats in colour, but reads their tags
        tags.load(raw)
        return None, (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
    return header, header.size


def _needs_pillow(header: Image.Image) -> bool:
    """Return whether OpenCV would decode this image wrongly.

    OpenCV ignores an AVIF's orientation and the depth that a PPM or a JPEG 2000 declares. It also
    premultiplies a TIFF's alpha, and fails on its 32-bit grey.
    """
    if header.format == "TIFF":
        return header.has_transparency_data or header.mode in ("I", "F")
    return header.format in ("AVIF", "PPM", "JPEG2000")


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    return image if image.shape[:2] == size else cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)


def in_parallel(function: Callable[[T], R], items: Sequence[T], chunk: int = 128) -> Iterator[R]:
    """Map a function over items in order, on as many threads as torch uses, holding few results at once."""
    threads = torch.get_num_threads()
    if threads == 1 or len(items) <= chunk:
        yield from map(function, items)
        return
    parts = [items[start : start + chunk] for start in range(0, len(items), chunk)]
    ahead = _ITEMS_AHEAD // chunk + 1
    with (
        using_threads(threads),  # puts back the default for new threads, which the workers change
        ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool,
    ):
        for start in range(0, len(parts), ahead):
            for results in pool.map(lambda part: [*map(function, part)], parts[start : start + ahead]):
                yield from results


def normalise(images: np.ndarray) -> torch.Tensor:
    """Convert uint8 RGB [N, H, W, 3] to the network's input: float32 [N, 3, H, W], channels-last."""
    rows = np.ascontiguousarray(images).reshape(-1, *images.shape[2:])
    return torch.from_numpy(cv2.LUT(rows, _NORMALISED_VALUES[None]).reshape(images.shape)).permute(0, 3, 1, 2)
