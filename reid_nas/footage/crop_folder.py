"""Manage the folder that `crops` fills: a manifest, and below `crops/` the images of each camera.

Beside a camera's crops lies a receipt, with a digest of them and of their rows. If that no longer holds,
someone has edited them, and only `overwrite` replaces them. Nothing else in the folder is ever changed.
"""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from filelock import FileLock, Timeout

from reid_nas.data.files import PREVIEW
from reid_nas.data.manifest import MAX_BYTES, MAX_ROWS, NAMED, candidates, clean, unguard
from reid_nas.data.tracks import Spans, write_spans
from reid_nas.retrieval.association import MAX_TRACKS
from reid_nas.system.errors import InputError
from reid_nas.system.files import as_cell, read_text, replacing, require_writable, write_bytes, write_json

MANIFEST, _RECEIPT = "manifest.csv", "receipt.json"
COLUMNS = ("path", "track", "camid", "frame", "seconds")
_OWN_FILE = re.compile(r"\d{4,}_\d{7,}\.jpg|spans\.json|preview-of-boxes\.png|receipt\.json|\.partial.*")
_CUT_FOLDERS = "[0-9a-f]" * 8
_JPEG = (cv2.IMWRITE_JPEG_QUALITY, 95)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


class Manifest:
    """Reads the folder's manifest, with whatever columns and separator a user has saved it."""

    def __init__(self, root: Path, overwrite: bool = False):
        self.path = root / MANIFEST
        text = read_text(self.path, MAX_BYTES) if self.path.exists() else ""
        for self.delimiter in ";\t,":
            self.header = next(csv.reader(text[:10_000].splitlines(), delimiter=self.delimiter), [])
            titles = [clean(cell).lower() for cell in self.header]
            if all(found := [candidates(name, NAMED[name], titles) for name in COLUMNS]):
                self.positions = [positions[0] for positions in found]
                break
        else:
            has_cameras = "crops/" in text  # even --overwrite must not lose other cameras' rows
            if has_cameras or (text and not overwrite):
                raise InputError(
                    f"{self.path} lacks the columns {','.join(COLUMNS)} that crops writes. Choose another "
                    f"--out, or {'restore them' if has_cameras else 'add --overwrite to begin it anew'}."
                )
            self.header, self.positions, text = list(COLUMNS), list(range(len(COLUMNS))), ""
        self._content = text.encode()

    def __iter__(self) -> Iterator[tuple[list[str], list[str]]]:
        """Yield each row whole, and its cells of `COLUMNS`."""
        lines = io.TextIOWrapper(io.BytesIO(self._content), "utf-8", newline="")
        rows = csv.reader(lines, delimiter=self.delimiter, strict=True)
        try:
            next(rows, None)
            for row in filter(any, rows):
                yield row, [row[n] if n < len(row) else "" for n in self.positions]
        except csv.Error as error:
            raise InputError(f"{self.path}, line {rows.line_num}: {error}. Check its quotes.") from None


class CameraCrops:
    """Writes one camera's crops. The manifest and the crops that it lists do not change until `commit`."""

    def __init__(self, root: Path, camera: str, inputs_digest: str, overwrite: bool):
        """Name the crops' folder after `inputs_digest`, so that the same cut finds its files again."""
        self._root, self.camera, self._overwrite = root, camera, overwrite
        readable = re.sub(r"[^a-z0-9]+", "-", camera.lower()).strip("-")[:40] or "camera"
        self._camera_prefix = f"crops/{readable}-{_digest(camera)}/"
        self._cut_prefix = self._camera_prefix + _digest(inputs_digest)
        self.folder = root / self._cut_prefix
        self._rows: list[tuple[int, int, float]] = []
        self._is_new, self._other_crops, self._other_tracks = False, 0, 0

    def _is_own(self, cells: Sequence[str]) -> bool:
        return cells[0].startswith(self._camera_prefix) or unguard(cells[2]) == self.camera

    def _fingerprint(self, rows: Iterable[tuple[Sequence[str], Sequence[str]]]) -> str:
        digest = hashlib.sha256()
        for row, cells in rows:
            digest.update(repr([cell for cell in row if cell]).encode())
            with suppress(OSError, ValueError):
                digest.update((self._root / cells[0]).read_bytes())
        return digest.hexdigest()

    def _receipts(self) -> dict[Path, Any]:
        receipts = {}
        for path in self.folder.parent.glob(f"{_CUT_FOLDERS}/{_RECEIPT}"):
            with suppress(ValueError):
                receipts[path.parent] = json.loads(path.read_bytes())
        return receipts

    def require_replaceable(self, replace: bool) -> Manifest:
        """Refuse to replace a camera unless asked to, or an edited one without `overwrite`."""
        manifest = Manifest(self._root, self._overwrite)
        is_listed = lists_this_cut = False
        other_crops, other_tracks = 0, set()
        for _, cells in manifest:
            if self._is_own(cells):
                is_listed = True
                lists_this_cut |= cells[0].startswith(self._cut_prefix)
            else:
                other_crops += 1
                other_tracks.add((cells[1], cells[2]))
        receipts = self._receipts()
        if is_listed and not (replace or self._overwrite):
            raise InputError(
                f"{manifest.path} already has the camera '{self.camera}', from other footage, tracks or "
                "settings. Give another --camera to add to it, or --replace to cut that camera anew."
            )
        if (is_listed or receipts) and not self._overwrite:
            now = self._fingerprint(entry for entry in manifest if self._is_own(entry[1]))
            if all(receipt["digest"] != now for receipt in receipts.values()):
                raise InputError(
                    f"The rows or crops of the camera '{self.camera}' in {manifest.path} are not known to be "
                    "untouched. Give another --camera or --out, or add --overwrite to lose any edits."
                )
        self._is_new = not lists_this_cut and self.folder not in receipts
        self._other_crops, self._other_tracks = other_crops, len(other_tracks)
        require_writable(self.folder)
        return manifest

    def earlier_result(self) -> dict[str, Any] | None:
        """Return the result of this same cut, if it was done before and the manifest still lists it."""
        receipt = self._receipts().get(self.folder)
        if receipt and any(cells[0].startswith(self._cut_prefix) for _, cells in Manifest(self._root)):
            return receipt["result"]
        return None

    def surely_has_room(self, boxes: int) -> bool:
        """Return whether the limits would hold even if every box became a crop and a track."""
        return boxes <= min(MAX_ROWS - self._other_crops, MAX_TRACKS - self._other_tracks)

    def require_room(self, crops: int, tracks: int) -> None:
        if self._other_crops + crops > MAX_ROWS:
            raise InputError(
                f"With {crops:,} more crops, {self._root / MANIFEST} would pass the limit of {MAX_ROWS:,} "
                "rows that the other commands read. Raise --every, or choose another --out."
            )
        if self._other_tracks + tracks > MAX_TRACKS:
            raise InputError(
                f"With {tracks:,} more tracks, {self._root / MANIFEST} would pass the limit of "
                f"{MAX_TRACKS:,} that link takes. Choose another --out."
            )

    def _name(self, track: int, frame: int) -> str:
        return f"{self._cut_prefix}/{track:04d}_{frame:07d}.jpg"

    def add(self, track: int, frame: int, seconds: float, image: np.ndarray) -> None:
        partial = self.folder / ".partial"
        # Not synced one by one, which would take longer than decoding the video.
        partial.write_bytes(cv2.imencode(".jpg", image, _JPEG)[1].tobytes())
        partial.replace(self._root / self._name(track, frame))
        self._rows.append((track, frame, round(seconds, 4)))

    def __len__(self) -> int:
        return len(self._rows)

    def _entries(self, manifest: Manifest) -> Iterator[tuple[list[str], list[str]]]:
        for track, frame, seconds in self._rows:
            cells = [self._name(track, frame), str(track), as_cell(self.camera), str(frame), str(seconds)]
            placed = dict(zip(manifest.positions, cells, strict=True))
            yield [placed.get(position, "") for position in range(len(manifest.header))], cells

    def commit(self, spans: Spans, preview: np.ndarray, result: dict[str, Any]) -> None:
        """List these crops in place of the camera's earlier ones, and delete those."""
        with FileLock(self._root / ".lock"):
            manifest = self.require_replaceable(replace=True)  # it may have changed meanwhile
            self.require_room(len(self), result["tracks"])
            write_spans(spans, self.folder)
            write_bytes(self.folder / PREVIEW, cv2.imencode(".png", preview)[1].tobytes())
            receipt = {"digest": self._fingerprint(self._entries(manifest)), "result": result}
            with replacing(manifest.path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, delimiter=manifest.delimiter)
                writer.writerow(manifest.header)
                writer.writerows(row for row, cells in manifest if not self._is_own(cells))
                writer.writerows(row for row, _ in self._entries(manifest))
            write_json(self.folder / _RECEIPT, receipt)
        for folder in self.folder.parent.glob(_CUT_FOLDERS):
            if folder != self.folder and folder.is_dir():
                _clear(folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from cutting this camera, and delete new crops if the cut is refused."""
        require_writable(self.folder.parent)
        try:
            with FileLock(self.folder.with_name(".lock"), timeout=0):
                yield
        except Timeout:
            raise InputError(
                f"Another process is adding the camera '{self.camera}' to {self._root}. Wait for it."
            ) from None
        except InputError:
            if self._is_new:  # a refused cut leaves no pictures of people behind
                _clear(self.folder)
            raise


def _clear(folder: Path) -> None:
    """Delete what `crops` wrote there, and the folder if nobody has put anything else in it."""
    for path in list(folder.iterdir()):
        if _OWN_FILE.fullmatch(path.name) and path.is_file():
            path.unlink()
    with suppress(OSError):
        folder.rmdir()
