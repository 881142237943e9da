"""From the bytes of an image file to upright 8-bit RGB."""

import io
from functools import cache

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from reid_nas.system.errors import InputError

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_DEPTHS = (8, 10, 12, 16)


def decode(raw: bytes, max_pixels: int) -> np.ndarray:
    """uint8 [H, W, 3]. An error's message leaves the file for the caller to name."""
    try:
        pixels = _samples(raw, max_pixels)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"more than the limit of {max_pixels:,} pixels") from None
    except Exception:  # decoders raise many kinds of error on damaged files
        raise InputError("not a readable image") from None
    return pixels if pixels.dtype == np.uint8 else _in_8_bits(pixels)


def _samples(raw: bytes, max_pixels: int) -> np.ndarray:
    header, (width, height) = _header(raw)
    if width * height > max_pixels:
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
    """Only the header is read, so the size is known before anything is allocated."""
    try:
        header = Image.open(io.BytesIO(raw), formats=_supported_formats())
    except UnidentifiedImageError:
        if not raw.startswith(tuple(TiffImagePlugin.PREFIXES)):
            raise
        tags = Image.Exif()  # Pillow has no mode for floats in colour, but reads their tags
        tags.load(raw)
        return None, (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
    return header, header.size


def _needs_pillow(header: Image.Image) -> bool:
    """OpenCV ignores an AVIF's orientation, premultiplies a TIFF's alpha, and fails on its 32-bit grey."""
    if header.format == "TIFF":
        return header.has_transparency_data or header.mode in ("I", "F")
    return header.format == "AVIF"


def _in_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Cameras write 10 or 12 bits into 16 without saying so, and floats run to 1 or to 255."""
    low, peak, is_float = float(pixels.min()), float(pixels.max()), pixels.dtype.kind == "f"
    # Resampling leaves floats a little outside their range.
    slack = 0.25 if is_float else 0
    steps = {1: 1 / 255} if is_float else {}
    for white, step in (steps | {2**bits - 1: 2 ** (bits - 8) for bits in _DEPTHS}).items():
        if -slack * peak <= low and peak <= (1 + slack) * white:
            return (pixels / step + (0.5 if is_float else 0)).clip(0, 255).astype(np.uint8)
    raise InputError(f"its values, from {low:g} to {peak:g}, are not levels of light; save it in 8 bits")


@cache
def _supported_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]
