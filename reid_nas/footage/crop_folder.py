"""The folder that `crops` fills: a manifest, and below `crops/` the images of each camera."""

import csv
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import cv2
import numpy as np
from filelock import FileLock, Timeout

from reid_nas.data.manifest import unguard
from reid_nas.data.tracks import Spans, write_spans
from reid_nas.system.errors import InputError
from reid_nas.system.files import as_cell, replacing, require_writable

MANIFEST = "manifest.csv"
COLUMNS = ["path", "track", "camid", "frame", "seconds"]
_JPEG_QUALITY = 95


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def listed_rows(root: Path) -> Iterator[list[str]]:
    path = root / MANIFEST
    if not path.exists():
        return
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = filter(any, csv.reader(file))
        if next(rows, None) != COLUMNS:
            raise InputError(
                f"{path} was changed, or not written by crops. To add to it, save it as UTF-8 with commas "
                f"and the columns {','.join(COLUMNS)}; or choose another --out."
            )
        for row in rows:
            if len(row) != len(COLUMNS):
                raise InputError(f"{path}: the row of {row[0]!r:.80} does not have five cells. Correct it.")
            yield row


def camera_in(row: list[str]) -> str:
    return unguard(row[2])


class CameraCrops:
    """One camera's new crops. Until `commit`, the manifest and the crops that it lists stay as they were."""

    def __init__(self, root: Path, camera: str, place: str, rows: TextIO):
        self._root, self._camera, self._place = root, camera, place
        self._rows, self._writer = rows, csv.writer(rows)
        self.count = 0

    def _name(self, track: int, frame: int) -> str:
        return f"{self._place}/{track:04d}_{frame:07d}.jpg"

    def has(self, track: int, frame: int) -> bool:
        """Whether an interrupted run has cut it already."""
        file = os.path.join(self._root, self._name(track, frame))
        return os.path.exists(file) and os.path.getsize(file) > 0

    def save(self, track: int, frame: int, image: np.ndarray) -> None:
        partial = os.path.join(self._root, self._place, ".partial")
        # Not synced one by one, which would take longer than decoding the video.
        with open(partial, "wb") as file:
            file.write(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes())
        os.replace(partial, os.path.join(self._root, self._name(track, frame)))

    def add_row(self, track: int, frame: int, seconds: float) -> None:
        self._writer.writerow(
            [self._name(track, frame), track, as_cell(self._camera), frame, round(seconds, 4)]
        )
        self.count += 1

    def commit(self, spans: Spans) -> None:
        """List these crops in place of the camera's earlier ones, and delete those."""
        write_spans(spans, self._root / self._place)
        with (
            FileLock(self._root / ".lock"),
            replacing(self._root / MANIFEST) as partial,
            partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(COLUMNS)
            writer.writerows(row for row in listed_rows(self._root) if camera_in(row) != self._camera)
            self._rows.seek(0)
            shutil.copyfileobj(self._rows, file)
        own = self._root / self._place
        for folder in own.parent.iterdir():
            if folder.is_dir() and folder != own:
                shutil.rmtree(folder)


@contextmanager
def adding_camera(root: Path, camera: str, work: str, replace: bool) -> Iterator[CameraCrops]:
    """`work` stands for all that decides the crops, so the same work finds its own files again."""
    readable = re.sub(r"[^a-z0-9]+", "-", camera.lower()).strip("-")[:40] or "camera"
    place = f"crops/{readable}-{_digest(camera)}/{_digest(work)}"
    earlier = {os.path.dirname(row[0]) for row in listed_rows(root) if camera_in(row) == camera}
    if earlier - {place} and not replace:
        raise InputError(
            f"{root / MANIFEST} already has the camera '{camera}', from other footage, tracks or settings. "
            "Give another --camera to add to it, or --replace to cut that camera anew."
        )
    require_writable(root / place)
    try:
        with (
            FileLock((root / place).with_name(".lock"), timeout=0),
            tempfile.TemporaryFile(
                "w+", encoding="utf-8", errors="surrogateescape", newline="", dir=root
            ) as rows,
        ):
            yield CameraCrops(root, camera, place, rows)
    except Timeout:
        raise InputError(f"Another process is adding the camera '{camera}' to {root}. Wait for it.") from None
    except InputError:
        if place not in earlier:  # refused work leaves no pictures of people behind
            shutil.rmtree(root / place)
        raise
