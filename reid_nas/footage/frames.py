"""The frames of a video or of a folder, counted from 1 and read in rising order."""

import configparser
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from reid_nas.data.files import is_image_name, read_bytes
from reid_nas.data.folders import images_in
from reid_nas.data.images import decode
from reid_nas.data.manifest import number_of
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.files import read_text
from reid_nas.system.progress import log

_MAX_PIXELS = 80_000_000


class Frames(Protocol):
    size: tuple[int, int]
    """Width and height."""
    count: int
    """A video's is what its header says, which may be wrong or 0."""
    fps: float
    """0 if it is not known."""
    digest: str
    """Tells this footage from other footage, wherever it lies."""

    def reach(self, frame: int) -> bool:
        """Go on to this frame. False if the footage ends before it."""

    def pixels(self) -> np.ndarray:
        """The frame that was reached, as BGR [H, W, 3]."""


class _Video:
    def __init__(self, path: Path, capture: cv2.VideoCapture):
        self._path, self._capture, self._at = path, capture, 0
        self.count = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        self.fps = capture.get(cv2.CAP_PROP_FPS)
        if is_image_name(path.name) or not self.reach(1):
            raise InputError(
                f"{path} is not a video that can be decoded. Give an MP4 or AVI file, or a folder of frames."
            )
        height, width = self.pixels().shape[:2]
        self.size = width, height
        with path.open("rb") as file:
            self.digest = f"{path.stat().st_size}:{hashlib.sha256(file.read(2**20)).hexdigest()}"

    def reach(self, frame: int) -> bool:
        # Seeking is not exact in every format, and a frame that is only grabbed is not converted to colour.
        while self._at < frame:
            if not self._capture.grab():
                self.count = self._at
                return False
            self._at += 1
        return True

    def pixels(self) -> np.ndarray:
        decoded, image = self._capture.retrieve()
        if not decoded:
            raise InputError(f"{self._path}: frame {self._at} cannot be decoded. Give a whole copy.")
        return image


class _Folder:
    def __init__(self, folder: Path):
        self._files = _in_sequence(folder)
        self._file = self._files[0]
        self.count, self.fps = len(self._files), 0.0
        height, width = self._decoded().shape[:2]
        self.size = width, height
        self.digest = f"{self.count}:{hashlib.sha256(read_bytes(self._file)).hexdigest()}"

    def reach(self, frame: int) -> bool:
        self._file = self._files[min(frame, self.count) - 1]
        return frame <= self.count

    def _decoded(self) -> np.ndarray:
        raw = read_bytes(self._file)
        try:
            return decode(raw, _MAX_PIXELS)
        except InputError as error:
            raise InputError(f"{self._file}: {error}. Replace that frame.") from None

    def pixels(self) -> np.ndarray:
        image = self._decoded()
        if image.shape[1::-1] != self.size:
            raise InputError(f"{self._file} differs in size from the first frame. Give one camera's frames.")
        return image[..., ::-1]


def _in_sequence(folder: Path) -> list[str]:
    def numbers(file: str) -> list[int]:
        return [int(digits) for digits in re.findall(r"[0-9]+", Path(file).stem)]

    files = sorted(images_in(folder), key=numbers)
    if not files:
        raise InputError(f"{folder} holds no frames. Give the folder of the images themselves, or a video.")
    if stray := next((file for file in files if not numbers(file)), None):
        raise InputError(f"{stray} has no frame number in its name. Number it, or move it elsewhere.")
    steps = [after[-1] - before[-1] for before, after in pairwise(map(numbers, files))]
    # One missing or doubled frame would move every later box onto the wrong picture.
    if len(steps) / 2 <= steps.count(1) < len(steps):
        odd = next(n for n, step in enumerate(steps) if step != 1)
        raise InputError(
            f"In {folder}, {os.path.basename(files[odd])} is followed by {os.path.basename(files[odd + 1])}, "
            "so a frame is missing or doubled. Give each frame once."
        )
    if steps.count(1) == len(steps) and numbers(files[0])[-1] > 1:
        log.warning(f"{files[0]} is taken for frame 1. If the tracks count by the file names, renumber them.")
    return files


def _sequence_info(source: Path) -> tuple[Path, Mapping[str, str]]:
    """MOTChallenge's seqinfo.ini, in a sequence's folder or beside its frames or its video."""
    for file in (source / "seqinfo.ini", source.parent / "seqinfo.ini"):
        if file.is_file():
            parser = configparser.ConfigParser(interpolation=None, strict=False)
            try:
                parser.read_string(read_text(file, 1_000_000), file.name)
            except configparser.Error as error:
                raise InputError(f"{file}: {first_line(error)} Correct or remove the file.") from None
            return file, {key: value for section in parser.values() for key, value in section.items()}
    return source, {}


def camera_of(source: Path) -> str:
    """The name of the video or of the sequence."""
    if not source.is_dir():
        return source.stem
    return source.parent.name if source.name.lower() in ("img1", "img", "images", "frames") else source.name


@contextmanager
def open_frames(source: Path, fps: float | None = None) -> Iterator[Frames]:
    """The rate is `fps`, or else that of seqinfo.ini, or else the video's own."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a video or a folder of frames.")
    file, info = _sequence_info(source)
    capture = cv2.VideoCapture()
    try:
        frames: Frames
        if source.is_dir():
            inner = source / info.get("imdir", "img1")
            frames = _Folder(inner if inner.is_dir() else source)
        else:
            capture.open(str(source))
            frames = _Video(source, capture)
        stated = tuple(number_of(info.get(key, "")) for key in ("imwidth", "imheight"))
        if min(stated) > 0 and stated != frames.size:
            raise InputError(
                f"{file} gives a size of {stated[0]:g}x{stated[1]:g}, but the frames are "
                f"{frames.size[0]}x{frames.size[1]}, so the boxes would not fit. Give the original footage."
            )
        frames.fps = fps or (number_of(info["framerate"]) if "framerate" in info else frames.fps)
        if not frames.fps > 0:
            raise InputError(f"The frame rate of {source} is not known. Give it with --fps, as in --fps 25.")
        yield frames
    finally:
        capture.release()
