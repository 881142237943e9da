"""Read the frames of a video or of a folder, counted from 1 and in rising order."""

import configparser
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from reid_nas.data.files import is_image_name
from reid_nas.data.folders import images_in
from reid_nas.data.images import read_extent, read_image
from reid_nas.data.levels import joined, with_levels
from reid_nas.data.manifest import number_of
from reid_nas.system.errors import InputError, first_line
from reid_nas.system.files import read_text

_MAX_FAILED_GRABS, _AT_STATED_END = 10_000, 100
"""OpenCV fails alike at a damaged frame and at the end, so only a long run of failures is the end."""
_MAX_FPS, _USUAL_FPS = 500, 30.0
"""A header with a higher rate, as in a browser's recording, gives its clock's rate and not the frames'."""


class Frames(ABC):
    files: list[str]
    size: tuple[int, int]
    """The width and height."""
    count: int
    """Until a video's end is reached this is what its header says, which may be wrong or 0."""
    fps: float
    """For a video this is the nominal rate, and the frames' own timestamps give the times."""
    seconds = 0.0
    """The time of the frame that was reached."""

    rotation = 0
    """The degrees clockwise by which a video's tag turns its frames upright."""
    _image: np.ndarray | None = None

    @abstractmethod
    def reach(self, frame: int) -> bool:
        """Move forward to this frame, and return False if it is damaged or past the end."""

    @abstractmethod
    def _decode(self) -> np.ndarray: ...

    def pixels(self) -> np.ndarray:
        """Return the frame that was reached, as BGR [H, W, 3]."""
        if self._image is None:
            self._image = self._decode()
        return self._image


class _Video(Frames):
    def __init__(self, path: Path, capture: cv2.VideoCapture, fps: float | None):
        self.files, self._capture, self._uses_stamps = [str(path)], capture, not fps
        name = cast(str, os.fsencode(path))  # OpenCV takes bytes, and crashes on a str that is not UTF-8
        if is_image_name(path.name) or not capture.open(name) or not capture.grab():
            raise InputError(
                f"{path} is not a video that can be decoded. Give an MP4 or AVI file, or a folder of frames."
            )
        self.count = self._stated_end = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        self._rate = capture.get(cv2.CAP_PROP_FPS)
        self.fps = fps or (self._rate if 0 < self._rate <= _MAX_FPS else _USUAL_FPS)
        self.rotation = round(capture.get(cv2.CAP_PROP_ORIENTATION_META)) % 360
        self._at, self._stamp, self._start = 1, 0.0, capture.get(cv2.CAP_PROP_POS_MSEC)
        self._has_constant_rate = self._is_intact = True
        self._has_failed = self._has_ended = False
        height, width = self.pixels().shape[:2]
        self.size = width, height

    def reach(self, frame: int) -> bool:
        # Seeking is not exact in every format, and a frame that is only grabbed is not converted to colour.
        while self._at < frame and not self._has_ended:
            self._advance()
        return self._at == frame and self._is_intact

    def _advance(self) -> None:
        tries = _AT_STATED_END if self._at == self._stated_end else _MAX_FAILED_GRABS
        lost = next((n for n in range(tries) if self._capture.grab()), None)
        if lost is None:
            self.count, self._has_ended = self._at, True
            return
        stamp = (self._capture.get(cv2.CAP_PROP_POS_MSEC) - self._start) / 1000
        frame_by_stamp = round(stamp * self._rate) + 1
        self._has_failed |= lost > 0
        if not self._has_failed:
            self._has_constant_rate &= frame_by_stamp == self._at + 1
        elif self._has_constant_rate:
            # The timestamps count lost frames better, since one failure may stand for several frames.
            lost = max(0, frame_by_stamp - self._at - 1)
        self._at += 1 + lost
        self.count = max(self.count, self._at)
        # Until the next key frame, pictures are predicted from those that were lost.
        is_key = self._capture.get(cv2.CAP_PROP_FRAME_TYPE) == ord("I")
        self._is_intact = is_key or (self._is_intact and not lost)
        has_stamp = self._uses_stamps and stamp > self._stamp
        self.seconds += stamp - self._stamp if has_stamp else (1 + lost) / self.fps
        self._stamp, self._image = stamp, None

    def _decode(self) -> np.ndarray:
        decoded, image = self._capture.retrieve()
        if not decoded:
            raise InputError(f"{self.files[0]}: frame {self._at} cannot be decoded. Give a whole copy.")
        return image


class _Folder(Frames):
    def __init__(self, folder: Path, fps: float):
        self.files, self.fps = _in_sequence(folder), fps
        self._file, self.count = self.files[0], len(self.files)
        extent = read_extent(self._file) and joined(map(read_extent, self.files[:: self.count // 16 + 1]))
        self._levels = extent.levels() if extent else None
        height, width = self.pixels().shape[:2]
        self.size = width, height

    def reach(self, frame: int) -> bool:
        self._file, self._image = self.files[(frame - 1) % self.count], None
        self.seconds = (frame - 1) / self.fps
        return 1 <= frame <= self.count

    def _decode(self) -> np.ndarray:
        try:
            image = read_image(with_levels(self._file, self._levels))
        except InputError as error:
            raise InputError(f"{error}. Replace that frame.") from None
        if self._file != self.files[0] and image.shape[1::-1] != self.size:
            raise InputError(f"{self._file} differs in size from the first frame. Give one camera's frames.")
        return cv2.cvtColor(image, cv2.COLOR_RGB2BGR)


def _in_sequence(folder: Path) -> list[str]:
    """List a folder's frames in the order of their numbers, and refuse a missing or doubled one."""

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
    return files


def _sequence_info(source: Path) -> Mapping[str, str]:
    """Read MOTChallenge's seqinfo.ini, in a sequence's folder or beside its frames or its video."""
    for file in (source / "seqinfo.ini", source.parent / "seqinfo.ini"):
        if file.is_file():
            parser = configparser.ConfigParser(interpolation=None, strict=False)
            try:
                parser.read_string(read_text(file, 1_000_000), file.name)
            except configparser.Error as error:
                raise InputError(f"{file}: {first_line(error)} Correct or remove the file.") from None
            return {key: value for section in parser.values() for key, value in section.items()}
    return {}


def camera_of(source: Path) -> str:
    """Return the name of the video or of the sequence."""
    if not source.is_dir():
        return source.stem
    return source.parent.name if source.name.lower() in ("img1", "img", "images", "frames") else source.name


@contextmanager
def open_frames(source: Path, fps: float | None = None) -> Iterator[Frames]:
    """Open a video or a folder of frames. Times follow `fps`, or seqinfo.ini, or the video's timestamps."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a video or a folder of frames.")
    info, capture = _sequence_info(source), cv2.VideoCapture()
    stated_fps = number_of(info.get("framerate", ""))
    fps = fps or (stated_fps if stated_fps > 0 else None)
    try:
        frames: Frames
        if not source.is_dir():
            frames = _Video(source, capture, fps)
        elif fps:
            inner = source / info.get("imdir", "img1")
            frames = _Folder(inner if inner.is_dir() else source, fps)
        else:
            raise InputError(f"The frame rate of {source} is not known. Give it with --fps, as in --fps 25.")
        stated = tuple(number_of(info.get(key, "")) for key in ("imwidth", "imheight"))
        if min(stated) > 0 and stated != frames.size:
            raise InputError(
                f"The seqinfo.ini of {source} gives {stated[0]:g}x{stated[1]:g}, but the frames are "
                f"{frames.size[0]}x{frames.size[1]}, so the boxes would not fit. Give the original footage."
            )
        yield frames
    finally:
        capture.release()
