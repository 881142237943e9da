"""Provide training images as one array: decoded once into the cache, or for a large set, on each use."""

import hashlib
import json
import math
import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from reid_nas.data.files import content_digest, is_large, split_box, stamp
from reid_nas.data.images import in_parallel, read_image, resize
from reid_nas.data.levels import marked_levels
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError
from reid_nas.system.files import cache_folder, replacing, write_text
from reid_nas.system.progress import Progress

_MAX_CACHED_BYTES = 20 * 2**30
_TRAILER_BYTES = 4
_OWN_FILE = re.compile(r"(\.partial-\d+-)?[0-9a-f]{32}-\d+x\d+(-\d+)?\.(u8|json)")


class LazyImages:
    """Acts like a uint8 array [N, H, W, 3], and decodes the images each time that it is indexed."""

    def __init__(self, paths: Sequence[str], size: Size):
        self._paths, self._size, self._rows = paths, size, np.arange(len(paths))
        self.shape = (len(paths), *size, 3)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *within = index if isinstance(index, tuple) else (index,)
        rows = self._rows[first]
        images = np.array(list(in_parallel(self.read, np.ravel(rows).tolist(), chunk=16)), np.uint8)
        return images.reshape(*rows.shape, *self.shape[1:])[(slice(None),) * rows.ndim + tuple(within)]

    def read(self, row: int) -> np.ndarray:
        try:
            return resize(read_image(self._paths[row]), self._size)
        except InputError as error:  # of a large set, only a sample was checked beforehand
            raise InputError(
                f"{error}. Restore it and repeat the command, or begin anew with data.skip_unreadable=true."
            ) from None


Images = np.ndarray | LazyImages


def decoded(paths: Sequence[str], size: Size) -> Images:
    """Return uint8 RGB [N, H, W, 3], read from the cache while the files' content is unchanged."""
    source = LazyImages(paths, size)
    if is_large(paths):
        return source
    folder, digest = cache_folder("decoded"), content_digest(paths)
    key = hashlib.sha256(f"{digest}{[*map(marked_levels, paths)]}".encode()).hexdigest()[:32]
    store = folder / f"{key}-{size[0]}x{size[1]}.u8"
    # Checked outside the lock first, so that ranks do not take turns at it.
    if (images := _mapped(store, source.shape)) is not None:
        return images
    with FileLock(folder / "lock"):
        if (images := _mapped(store, source.shape)) is not None:
            return images
        _prune(folder)
        files = sorted({os.path.abspath(split_box(path)[0]) for path in paths})
        write_text(store.with_suffix(".json"), json.dumps({file: stamp(file) for file in files}))
        with replacing(store) as partial:
            _write(partial, source, sorted(range(len(paths)), key=paths.__getitem__))
            if content_digest(paths) != digest:
                raise InputError("The training images changed while they were read. Try again.")
            trailer = _trailer(store, np.memmap(partial, np.uint8, "r"))
            with partial.open("ab") as file:
                file.write(trailer)
        return np.asarray(np.memmap(store, np.uint8, "r", shape=source.shape))


def _write(path: Path, source: LazyImages, rows: Sequence[int]) -> None:
    """Decode the images into a file. `rows` keeps a frame's boxes together, so it is decoded once."""
    # Writing through a memory map would turn a full disk into a bus fault rather than an error.
    with path.open("wb") as file, Progress("decode") as progress:
        for done, (row, image) in enumerate(zip(rows, in_parallel(source.read, rows), strict=True), 1):
            file.seek(row * image.nbytes)
            file.write(image.tobytes())
            progress.update(done / len(rows))


def _trailer(store: Path, pixels: np.ndarray) -> bytes:
    """Return the last bytes of a store: a checksum of its pixels and its name, which reveals damage."""
    return zlib.crc32(pixels.data, zlib.crc32(store.name.encode())).to_bytes(_TRAILER_BYTES)


def _mapped(store: Path, shape: tuple[int, ...]) -> np.ndarray | None:
    """Map a store into memory. Return None if it is missing or damaged, or its list of files is lost."""
    try:
        store.with_suffix(".json").stat()
        content = np.asarray(np.memmap(store, np.uint8, "r"))
        os.utime(store)
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    pixels, trailer = content[:-_TRAILER_BYTES], content[-_TRAILER_BYTES:].tobytes()
    is_intact = len(pixels) == math.prod(shape) and trailer == _trailer(store, pixels)
    return pixels.reshape(shape) if is_intact else None


def prune_cache() -> None:
    """Remove the decoded copies of images that have been deleted or changed."""
    folder = cache_folder("decoded")
    with suppress(Timeout), FileLock(folder / "lock", timeout=0):  # its holder has just pruned
        _prune(folder)


def _prune(folder: Path) -> None:
    """Delete unfinished stores, those of changed files, and the least recently used beyond the size limit."""
    kept, total = set[str](), 0
    for store in sorted(folder.glob("[!.]*.u8"), key=lambda path: -path.stat().st_mtime):
        sources = store.with_suffix(".json")
        with suppress(OSError, ValueError):
            if all(stamp(file) == known for file, known in json.loads(sources.read_text()).items()):
                total += store.stat().st_size
                if total <= _MAX_CACHED_BYTES:
                    kept |= {store.name, sources.name}
    for path in folder.iterdir():
        if path.name not in kept and _OWN_FILE.fullmatch(path.name):  # the folder may be a user's own
            with suppress(OSError):  # Windows will not delete a store that another run has mapped
                path.unlink()
