"""Finding image files. No torch, so that cutting crops from a video does not wait for it."""

import os
from pathlib import Path

from reid_nas.system.errors import InputError

# HEIC cannot be decoded. It is listed so that it is reported rather than passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's contents by name, without what operating systems and notebooks leave there."""
    try:
        with os.scandir(folder) as listing:
            found = [e for e in listing if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    return sorted(found, key=lambda entry: entry.name)


def find_images(folder: Path | str, _ancestors: frozenset[str] = frozenset()) -> list[str]:
    """Every image below `folder`, following links but not their loops."""
    real = os.path.realpath(folder)
    if any(Path(ancestor).is_relative_to(real) for ancestor in _ancestors):
        return []
    found = []
    for entry in entries(folder):
        if os.path.isdir(entry):
            found += find_images(entry.path, _ancestors | {real})
        elif is_image_name(entry.name):
            found.append(entry.path)
    return found
