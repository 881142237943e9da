"""Find which values of a set of 16-bit images are black and white.

Cameras write 10 or 12 bits into 16 without saying so, and a thermal camera uses a narrow band far from zero.
One file cannot tell either from darkness or fog, so the levels are found for a whole set.
"""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

_DEPTHS = (8, 10, 12, 16)


class Levels(NamedTuple):
    """Holds the 16-bit values that are read as 0 and as 255."""

    black: int
    white: int

    @property
    def span(self) -> int:
        return self.white - self.black + 1

    def overlap(self, other: "Levels") -> int:
        """Count the values that lie in both ranges."""
        return max(0, min(self.white, other.white) - max(self.black, other.black) + 1)

    def to_bytes(self, samples: np.ndarray) -> np.ndarray:
        """Convert 16-bit samples to 8 bits."""
        return ((samples.astype(np.int32) - self.black) * 256 // self.span).clip(0, 255).astype(np.uint8)


FULL_RANGE = Levels(0, 2**16 - 1)


class Extent(NamedTuple):
    """Holds the range that 16-bit images use. `low` and `high` ignore padding, and dead or hot pixels."""

    low: int
    high: int
    peak: int

    def by_depth(self) -> Levels:
        """Return the range of the fewest bits that hold the peak."""
        return Levels(0, next(2**bits - 1 for bits in _DEPTHS if self.peak < 2**bits))

    def levels(self) -> Levels:
        """Return the range of the images' bit depth, or a narrower range of 2**n values that covers them.

        A power of two leaves room for the extremes, and gives each grey level equally many values.
        """
        depth, span = self.by_depth(), 2 ** (self.high - self.low).bit_length()
        if not 1 < span < depth.span:
            return depth
        black = min(max(0, (self.low + self.high + 2 - span) // 2), depth.span - span)
        return Levels(black, black + span - 1)


class DeepPath(str):
    """Carries the levels of a whole set of 16-bit files along with the path of one of them."""

    levels: Levels


def with_levels(path: str, levels: Levels | None) -> str:
    """Mark a path, so that `read_image` reads its file by these levels."""
    if levels is None:
        return path
    marked = DeepPath(path)
    marked.levels = levels
    return marked


def marked_levels(path: str) -> Levels | None:
    return path.levels if isinstance(path, DeepPath) else None


def extent_of(samples: np.ndarray) -> Extent | None:
    """Measure one image. An image of 8 bits, or a black one, gives None."""
    if samples.dtype == np.uint8 or not samples.any():
        return None
    smooth = cv2.medianBlur(samples, 3)
    lit = smooth[smooth > 0] if smooth.any() else samples
    return Extent(int(lit.min()), int(lit.max()), int(samples.max()))


def joined(extents: Iterable[Extent | None]) -> Extent | None:
    """Return the extent of several images together."""
    if not (known := [extent for extent in extents if extent]):
        return None
    lows, highs, peaks = zip(*known, strict=True)
    return Extent(min(lows), max(highs), max(peaks))


def choose_levels(own: Levels | None, preferred: Levels | None) -> Levels | None:
    """Choose between a set's own levels and those of a model or of another set.

    The preferred ones are taken unless the set is plainly from another kind of camera: they would clip
    half of its range, or leave it under an eighth of the grey levels.
    """
    if own is None or preferred is None:
        return own or preferred
    return preferred if own.overlap(preferred) >= max(own.span / 2, preferred.span / 8) else own
