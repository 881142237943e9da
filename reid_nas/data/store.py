"""Training images, decoded once into a memory-mapped array."""

import math
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from reid_nas.data.files import content_digest
from reid_nas.data.images import in_parallel, read_image, resize
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError
from reid_nas.system.files import cache_folder, replacing
from reid_nas.system.progress import Progress

_MAX_CACHED_BYTES = 20 * 2**30
_SEAL_BYTES = 4


def decoded(paths: Sequence[str], size: Size) -> np.ndarray:
    """uint8 RGB [N, H, W, 3], read from the cache while the files' content is unchanged."""
    shape = (len(paths), *size, 3)
    folder, digest = cache_folder("decoded"), content_digest(paths)
    store = folder / f"{digest}-{size[0]}x{size[1]}.u8"
    # Checked outside the lock first, so that ranks do not take turns at it.
    if (images := _mapped(store, shape)) is not None:
        return images
    with FileLock(folder / "lock"):
        if (images := _mapped(store, shape)) is not None:
            return images
        _evict(folder)
        with replacing(store) as partial:
            _write(partial, paths, size)
            if content_digest(paths) != digest:
                raise InputError("The training images changed while they were read. Try again.")
            seal = _seal(store, np.memmap(partial, np.uint8, "r"))
            with partial.open("ab") as file:
                file.write(seal)
        return np.asarray(np.memmap(store, np.uint8, "r", shape=shape))


def _write(path: Path, paths: Sequence[str], size: Size) -> None:
    rows = sorted(range(len(paths)), key=paths.__getitem__)  # the boxes of a frame together
    images = in_parallel(lambda row: resize(read_image(paths[row]), size), rows)
    # Written, not mapped: a full disk is then an error rather than a bus fault.
    with path.open("wb") as file, Progress("decode") as progress:
        for done, (row, image) in enumerate(zip(rows, images, strict=True), 1):
            file.seek(row * image.nbytes)
            file.write(image.tobytes())
            progress.update(done / len(paths))


def _seal(store: Path, pixels: np.ndarray) -> bytes:
    """A store ends in a checksum of its pixels and its name, so another store cannot pass for it."""
    return zlib.crc32(pixels.data, zlib.crc32(store.name.encode())).to_bytes(_SEAL_BYTES)


def _mapped(store: Path, shape: tuple[int, ...]) -> np.ndarray | None:
    """None if the store is missing or damaged."""
    try:
        content = np.asarray(np.memmap(store, np.uint8, "r"))
        os.utime(store)
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    pixels, seal = content[:-_SEAL_BYTES], content[-_SEAL_BYTES:].tobytes()
    return pixels.reshape(shape) if len(pixels) == math.prod(shape) and seal == _seal(store, pixels) else None


def _evict(folder: Path) -> None:
    """Drop half-written stores, and the least recently used ones beyond the cache's size."""
    total = 0
    for store in sorted(folder.glob("*.u8"), key=lambda path: -path.stat().st_mtime):
        total += store.stat().st_size
        if total > _MAX_CACHED_BYTES or store.name.startswith("."):
            with suppress(OSError):  # Windows will not delete a store that another run has mapped
                store.unlink()
