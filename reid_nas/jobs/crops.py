"""Cut the people out of a camera's footage by its tracks, and list the crops in a manifest."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from reid_nas.data.dataset import GENERATED_MARK
from reid_nas.data.files import PREVIEW, Box
from reid_nas.data.generated import mark_generated
from reid_nas.data.manifest import clean
from reid_nas.footage import alignment
from reid_nas.footage.alignment import BOX_FORMS, Evidence, TrackTransform
from reid_nas.footage.crop_folder import MANIFEST, CameraCrops, Manifest
from reid_nas.footage.frames import Frames, camera_of, open_frames
from reid_nas.footage.generated import PEOPLE_FILE, Recording, demo_footage
from reid_nas.footage.mot import BOX, FRAME, TRACK, Tracks, read_tracks
from reid_nas.footage.selection import Rules, Selector, by_frame
from reid_nas.results import Result
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import require_replaceable, write_output
from reid_nas.system.progress import Progress, log

_MOST_PAST_END = 0.05
"""Decoders differ by a few frames at the end; a larger share of the boxes means other footage."""
_PREVIEW_FRAMES, _PREVIEW_WIDTH = 4, 640
_GREEN, _GREY = (0, 255, 0), (200, 200, 200)


def crops(
    footage: PathLike,
    tracks: PathLike | None = None,
    out: PathLike | None = None,
    *,
    camera: str | None = None,
    fps: float | None = None,
    every: float = 0.33,
    min_height: int = 50,
    max_hidden: float = 0.3,
    person_class: int | None = None,
    boxes: str = "ltwh",
    scale: float | tuple[float, float] = 1,
    rotate: int = 0,
    stride: float = 1,
    first_frame: int = 1,
    check: bool = True,
    replace: bool = False,
    overwrite: bool = False,
) -> Result:
    """Cut the people out of one camera's footage, and add them to a dataset.

    The tracks are checked against the pixels. If they clearly fit under other values of `boxes`, `scale`,
    `rotate`, `stride` or `first_frame`, and none of those was changed, those are used, with a warning.

    Args:
        footage: A video, a folder of frames, or a MOTChallenge sequence. `"demo"`, without `tracks`,
            is generated footage from two cameras.
        tracks: A tracker's output or ground truth: a text table, or Ultralytics' folder of labels.
        out: The dataset's folder. Several cameras may add to one.
        camera: The camera's name; by default that of the video or the folder.
        fps: The footage's frames per second; by default `seqinfo.ini`'s, or the video's own times.
        every: Seconds between the crops of a track; 0 keeps every frame.
        min_height: Boxes of fewer pixels are dropped.
        max_hidden: The share of a box that may be outside the frame, or covered.
        person_class: The class of people; by default the one named so, else 0 if that occurs, else 1.
        boxes: `"ltwh"` for left, top, width and height, `"centres"` for a centre and a size, or `"corners"`.
        scale: The footage's size over the size that was tracked; one factor, or one for each of x and y.
        rotate: The degrees clockwise from the picture that was tracked to the upright one.
        stride: The footage's frames for each of the tracker's.
        first_frame: The frame of the footage, counted from 1, at which the tracker began.
        check: Whether to check that the tracks fit the footage.
        replace: Cut the camera afresh, if `out` has it already.
        overwrite: Cut the camera afresh even if its rows or crops were edited.

    Returns:
        The `manifest`'s and `previews`' paths, the `cameras` added, the counts of `boxes`, `crops` and
        `tracks`, the `person_class`, the `reading` of the tracks, and whether the pixels `confirmed` it.
        `dropped` counts the other boxes by reason, and `warnings` lists texts.
    """
    factors = (scale, scale) if isinstance(scale, int | float) else tuple(scale)
    for flag, value, valid, wanted in (
        ("--fps", fps, fps is None or 0 < fps < math.inf, "above 0"),
        ("--every", every, 0 <= every <= 1e6, "0 or more seconds"),
        ("--min-height", min_height, min_height >= 1, "at least 1 pixel"),
        ("--max-hidden", max_hidden, 0 <= max_hidden <= 1, "a share from 0 to 1"),
        ("--boxes", boxes, boxes in BOX_FORMS, " or ".join(BOX_FORMS)),
        ("--scale", scale, len(factors) == 2 and all(0 < n < 1e6 for n in factors), "1 or 2 factors above 0"),
        ("--rotate", rotate, rotate in (0, 90, 180, 270), "0, 90, 180 or 270"),
        ("--stride", stride, 1 <= stride <= 1000, "from 1 to 1000"),
        ("--first-frame", first_frame, abs(first_frame) < 1e9, "a frame's number"),
    ):
        if not valid:
            raise InputError(f"{flag} must be {wanted}, not {value}.")
    if out is None:
        raise InputError("Give --out, the folder for the crops.")
    x_scale, y_scale = map(float, factors)
    transform = TrackTransform(boxes, (x_scale, y_scale), rotate, float(stride), first_frame)
    rules = Rules(float(every), min_height, float(max_hidden))
    job = _Job(
        Path(out).expanduser(), rules, fps and float(fps), person_class, transform, check, replace, overwrite
    )
    if tracks is None:
        if os.fspath(footage) != "demo":
            raise InputError(f"Give --tracks, the MOTChallenge file that a tracker wrote for {footage}.")
        if (camera, fps, person_class, transform) != (None, None, None, TrackTransform()):
            raise InputError(
                "The demo has its own cameras. Leave out --camera and the options that describe them."
            )
        return _cut_demo(job)
    source = Path(os.path.abspath(os.path.expanduser(footage)))
    name = clean(camera_of(source) if camera is None else camera)
    if not name or not name.isprintable():
        raise InputError(f"{name!r} cannot be a camera's name. Give one with --camera.")
    result = _cut_camera(Recording(source, Path(tracks).expanduser(), name), job)
    (job.out / GENERATED_MARK).unlink(missing_ok=True)
    return result


@dataclasses.dataclass(frozen=True)
class _Job:
    out: Path
    rules: Rules
    fps: float | None
    person_class: int | None
    transform: TrackTransform
    check: bool
    replace: bool
    overwrite: bool


def _cut_camera(recording: Recording, job: _Job) -> Result:
    """Cut one camera's crops, unless the folder already has the result of the same cut."""
    with open_frames(recording.video, job.fps) as frames:
        tracks = read_tracks(recording.tracks, frames, recording.camera, job.person_class)
        digest = _inputs_digest(job, tracks, frames)
    folder = CameraCrops(job.out, recording.camera, digest, job.overwrite)
    with folder.locked():
        if not (job.replace or job.overwrite) and (result := folder.earlier_result()):
            result["warnings"] = [f"{job.out} has these crops, and is left as it is. --replace cuts afresh."]
        else:
            folder.require_replaceable(job.replace)
            result = _cut(recording.video, tracks, folder, job)
    for warning in result["warnings"]:
        log.warning(warning)
    return {"manifest": str(job.out / MANIFEST), "previews": [str(folder.folder / PREVIEW)]} | result


def _inputs_digest(job: _Job, tracks: Tracks, frames: Frames) -> str:
    """Hash everything that decides the crops, including all of the footage.

    Stored folders of crops are named after this hash, so the text of the settings must never change.
    """
    rules, transform = job.rules, job.transform
    settings = (
        f"(Rules(every={rules.every!r}, min_height={rules.min_height!r}, max_hidden={rules.max_hidden!r}), "
        f"Reading(boxes={transform.boxes!r}, scale={transform.scale!r}, rotate={transform.rotate!r}, "
        f"stride={transform.stride!r}, first_frame={transform.first_frame!r}), "
        f"{job.check!r}, {job.fps!r}, {frames.fps!r})"
    )
    digest = hashlib.sha256(settings.encode() + tracks.rows.tobytes())
    for path in frames.files:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _cut(video: Path, tracks: Tracks, folder: CameraCrops, job: _Job) -> Result:
    """Check the tracks against the footage, cut the crops, and add them to the manifest."""
    transform, confirmed = job.transform, False
    if job.check and len(tracks.rows):
        with open_frames(video, job.fps) as frames:
            transform, confirmed = alignment.find_transform(tracks, frames, job.transform)
    with open_frames(video, job.fps) as frames:
        tracks.rows = transform.apply(tracks.rows, frames.size)
        if job.check and not confirmed and len(tracks.rows):
            alignment.require_inside(tracks, *frames.size)
        selector = Selector(job.rules, frames.size, frames.fps)
        if not folder.surely_has_room(len(tracks.rows)):
            trial = Selector(job.rules, frames.size, frames.fps)
            kept = sum(len(trial.select(rows, (n - 1) / frames.fps)) for n, rows in by_frame(tracks.rows))
            folder.require_room(kept, len(trial.last_kept))
        pairs = alignment.moving_pairs(tracks.rows, frames.fps)
        evidence = Evidence(pairs if confirmed else pairs[:0], alignment.FRAME_SHIFTS, frames.size)
        missed, previews = _stream(frames, tracks, selector, evidence, folder)
        if confirmed:
            alignment.require_fit_throughout(evidence, tracks)
    damaged = {frame: count for frame, count in missed.items() if 1 <= frame <= frames.count}
    dropped = tracks.dropped | dict(selector.dropped)
    dropped |= {"damaged": sum(damaged.values()), "past_end": sum(missed.values()) - sum(damaged.values())}
    count = sum(dropped.values()) + len(folder)
    if dropped["past_end"]:
        first, last = tracks.rows[[0, -1], FRAME].astype(int)
        lengths = f"The tracks run from {first:,} to frame {last:,}, the footage to frame {frames.count:,}."
        if job.check and transform.first_frame == 1 and dropped["past_end"] > _MOST_PAST_END * count:
            raise InputError(
                f"The boxes of {tracks.path} do not fit the footage. {lengths} {alignment.REMEDY}"
            )
        tracks.warnings.append(f"{lengths} The boxes beyond it are left out.")
    if damaged:
        tracks.warnings.append(
            f"{len(damaged):,} frames from {min(damaged):,} to {max(damaged):,} are damaged and left out."
        )
    if not len(folder):
        counts = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in dropped.items() if n)
        raise InputError(
            f"No box of {tracks.path} is fit for a crop ({counts}). "
            "Lower --min-height, raise --max-hidden, or give the --person-class."
        )
    if lost := sorted(selector.spans.keys() - selector.last_kept.keys()):
        tracks.warnings.append(
            f"{len(lost):,} tracks, such as {lost[0]}, have no box that is fit for a crop."
        )
    result = {
        "cameras": [folder.camera],
        "boxes": count,
        "crops": len(folder),
        "tracks": len(selector.last_kept),
        "person_class": tracks.person_class,
        "reading": dataclasses.asdict(transform),
        "confirmed": confirmed,
        "dropped": dropped,
        "warnings": tracks.warnings,
    }
    folder.commit(selector.spans, np.vstack(previews), result)
    return result


def _stream(
    frames: Frames, tracks: Tracks, selector: Selector, evidence: Evidence, folder: CameraCrops
) -> tuple[dict[int, int], list[np.ndarray]]:
    """Cut the crops. Return the count of boxes in each frame that could not be read, and the previews."""
    missed, previews, done = {}, list[np.ndarray](), 0
    with Progress("Crops") as progress:
        for frame, rows in by_frame(tracks.rows):
            done += len(rows)
            if not frames.reach(frame):
                missed[frame] = len(rows)
                continue
            evidence.record(frames, frame)
            kept = selector.select(rows, frames.seconds)
            for track, (x, y, width, height) in kept.items():
                folder.add(track, frame, frames.seconds, frames.pixels()[y : y + height, x : x + width])
            if kept and len(previews) < _PREVIEW_FRAMES * done / len(tracks.rows):
                previews.append(_preview(frames.pixels(), frame, rows, kept))
            progress.update(done / len(tracks.rows), f"{len(folder):,} crops")
    return missed, previews


def _preview(image: np.ndarray, frame: int, rows: np.ndarray, kept: Mapping[int, Box]) -> np.ndarray:
    """Draw the boxes that gave a crop in green, and the other people's in grey."""
    shrink = min(1, _PREVIEW_WIDTH / image.shape[1])
    picture = cv2.resize(image, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    for track, box in zip(rows[:, TRACK].astype(int).tolist(), rows[:, BOX] * shrink, strict=True):
        colour = _GREEN if track in kept else _GREY
        x, y, width, height = box.clip(-1e5, 1e5).astype(int).tolist()
        cv2.rectangle(picture, (x, y, width, height), colour)
        cv2.putText(picture, str(track), (x + 2, y + 13), cv2.FONT_HERSHEY_PLAIN, 1, colour)
    return cv2.putText(picture, f"frame {frame}", (4, len(picture) - 6), cv2.FONT_HERSHEY_PLAIN, 1, _GREEN)


def _cut_demo(job: _Job) -> Result:
    recordings, people = demo_footage(), job.out / f"demo-{PEOPLE_FILE}"
    require_replaceable(people, "demo", job.overwrite)
    total, *others = (_cut_camera(recording, job) for recording in recordings)
    for result in others:
        for key in ("boxes", "crops", "tracks", "cameras", "previews", "warnings"):
            total[key] += result[key]
        total["dropped"] = {why: count + result["dropped"][why] for why, count in total["dropped"].items()}
    write_output(people, recordings[0].video.with_name(PEOPLE_FILE).read_bytes(), "demo")
    if {cells[2] for _, cells in Manifest(job.out)} == set(total["cameras"]):
        mark_generated(job.out)
    return total | {"footage": str(recordings[0].video.parent)}
