"""Training images, decoded once into a memory-mapped array."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from reid_nas.data.checks import content_digest
from reid_nas.data.images import in_parallel, read_image, resize
from reid_nas.spec.preprocessing import Size
from reid_nas.system.files import cache_folder, replacing
from reid_nas.system.progress import Progress

_MAX_CACHED_BYTES = 20 * 2**30


def decoded(paths: Sequence[str], size: Size) -> np.ndarray:
    """uint8 RGB [N, H, W, 3], read from the cache while the files' content is unchanged."""
    shape = (len(paths), *size, 3)
    folder = cache_folder("decoded")
    store = folder / f"{content_digest(paths)}-{size[0]}x{size[1]}.u8"
    with FileLock(folder / "lock"):
        if not store.exists() or store.stat().st_size != np.prod(shape):
            _evict(folder)
            # Written, not mapped: a full disk is then an error rather than a bus fault.
            with replacing(store) as partial, partial.open("wb") as file, Progress("decode") as progress:
                for done, image in enumerate(in_parallel(lambda p: resize(read_image(p), size), paths), 1):
                    file.write(image.tobytes())
                    progress.update(done / len(paths))
        os.utime(store)
        return np.asarray(np.memmap(store, np.uint8, "r", shape=shape))


def _evict(folder: Path) -> None:
    """Drop half-written stores, and the least recently used ones beyond the cache's size."""
    total = 0
    for store in sorted(folder.glob("*.u8"), key=lambda path: -path.stat().st_mtime):
        total += store.stat().st_size
        if total > _MAX_CACHED_BYTES or store.name.startswith("."):
            with suppress(OSError):  # Windows will not delete a store that another run has mapped
                store.unlink()
