"""Making a dataset from footage."""

import math
import os
from pathlib import Path

from reid_nas.results import Result
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike

EVERY, MIN_HEIGHT, MAX_HIDDEN = 0.33, 50, 0.3


def crops(
    footage: PathLike,
    tracks: PathLike | None = None,
    out: PathLike | None = None,
    *,
    camera: str | None = None,
    fps: float | None = None,
    every: float = EVERY,
    min_height: int = MIN_HEIGHT,
    max_hidden: float = MAX_HIDDEN,
    person_class: int | None = None,
    replace: bool = False,
) -> Result:
    """Cut the people out of one camera's footage, and add them to a dataset.

    Args:
        footage: A video, a folder of frames, or a MOTChallenge sequence. `"demo"`, without `tracks`,
            is generated footage from two cameras.
        tracks: A tracker's output or ground truth, in MOTChallenge's format.
        out: The dataset's folder. Several cameras may add to one.
        camera: The camera's name; by default that of the video or the folder.
        fps: The footage's frames per second; by default from `seqinfo.ini` or the video.
        every: Seconds between the crops of a track; 0 keeps every frame.
        min_height: Boxes of fewer pixels are dropped.
        max_hidden: The share of a box that may be outside the frame, or covered.
        person_class: The class of people in `tracks`; by default 0 if that occurs, and otherwise 1.
        replace: Replace the camera's crops, if `out` has some from other footage, tracks or settings.

    Returns:
        The `manifest`'s path, the `cameras` added, and the counts of `boxes`, `crops` and `tracks`.
        `dropped` counts the other boxes by reason, and `warnings` lists texts.
    """
    for flag, value, valid, wanted in (
        ("--fps", fps, fps is None or 0 < fps < math.inf, "above 0"),
        ("--every", every, 0 <= every <= 1e6, "0 or more seconds"),
        ("--min-height", min_height, min_height >= 1, "at least 1 pixel"),
        ("--max-hidden", max_hidden, 0 <= max_hidden <= 1, "a share from 0 to 1"),
    ):
        if not valid:
            raise InputError(f"{flag} must be {wanted}, not {value}.")
    if out is None:
        raise InputError("Give --out, the folder for the crops.")
    from reid_nas.data.manifest import clean
    from reid_nas.footage.frames import camera_of
    from reid_nas.footage.generated import Recording
    from reid_nas.footage.selection import Rules
    from reid_nas.jobs.crops import cut_crops, cut_demo

    rules, folder = Rules(float(every), min_height, float(max_hidden)), Path(out).expanduser()
    if tracks is None:
        if os.fspath(footage) != "demo":
            raise InputError(f"Give --tracks, the MOTChallenge file that a tracker wrote for {footage}.")
        if (camera, fps, person_class) != (None, None, None):
            raise InputError("The demo has its own cameras. Leave out --camera, --fps and --person-class.")
        return cut_demo(folder, rules, replace)
    source = Path(os.path.abspath(os.path.expanduser(footage)))
    name = clean(camera_of(source) if camera is None else camera)
    if not name or not name.isprintable():
        raise InputError(f"{name!r} cannot be a camera's name. Give one with --camera.")
    return cut_crops(
        Recording(source, Path(tracks).expanduser(), name), folder, rules, fps, person_class, replace
    )
