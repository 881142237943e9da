"""From a camera's footage and its tracks to crops in a manifest."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from reid_nas.data.dataset import GENERATED_MARK
from reid_nas.footage.crop_folder import MANIFEST, CameraCrops, adding_camera, camera_in, listed_rows
from reid_nas.footage.frames import Frames, open_frames
from reid_nas.footage.generated import PEOPLE_FILE, Recording, demo_footage
from reid_nas.footage.mot import Tracks, open_tracks
from reid_nas.footage.selection import Rules, Selector
from reid_nas.results import Result
from reid_nas.system.errors import InputError
from reid_nas.system.files import write_bytes, write_text
from reid_nas.system.progress import Progress, log

_MOST_PAST_END = 0.05
"""Decoders differ by a few frames at the end; a larger share of the boxes means other footage."""


def cut_crops(
    recording: Recording, out: Path, rules: Rules, fps: float | None, person_class: int | None, replace: bool
) -> Result:
    with open_frames(recording.video, fps) as frames, open_tracks(recording.tracks, person_class) as tracks:
        tracks.check_fit(*frames.size)
        with recording.tracks.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        work = repr((frames.digest, frames.fps, content, rules, person_class))
        selector = Selector(rules, frames.size, frames.fps)
        with adding_camera(out, recording.camera, work, replace) as crops:
            _cut(frames, tracks, selector, crops)
            warnings = [*tracks.warnings, *_check_outcome(frames, tracks, selector)]
            crops.commit(selector.spans)
    (out / GENERATED_MARK).unlink(missing_ok=True)
    for warning in warnings:
        log.warning(warning)
    return {
        "manifest": str(out / MANIFEST),
        "cameras": [recording.camera],
        "boxes": tracks.count,
        "crops": crops.count,
        "tracks": len(selector.last_kept),
        "dropped": dict(selector.dropped),
        "warnings": warnings,
    }


def _cut(frames: Frames, tracks: Tracks, selector: Selector, crops: CameraCrops) -> None:
    with Progress("Crops") as progress:
        for frame, boxes in tracks.by_frame():
            if not frames.reach(frame):
                selector.dropped["past_end"] += len(boxes)
                continue
            image = None
            for track, box in selector.select(boxes).items():
                if not crops.has(track, frame):
                    image = frames.pixels() if image is None else image
                    crops.save(track, frame, image[box.y : box.y + box.height, box.x : box.x + box.width])
                crops.add_row(track, frame, (frame - 1) / frames.fps)
            if image is not None:
                progress.update(frame / tracks.last_frame, f"{crops.count:,} crops")


def _check_outcome(frames: Frames, tracks: Tracks, selector: Selector) -> list[str]:
    warnings = []
    lengths = f"The tracks end at frame {tracks.last_frame:,}, and the footage at frame {frames.count:,}."
    if selector.dropped["past_end"] > _MOST_PAST_END * tracks.count:
        raise InputError(
            f"The boxes of {tracks.path} do not fit the footage. {lengths} "
            "Give the whole of the footage that was tracked."
        )
    if not selector.last_kept:
        counts = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in selector.dropped.items() if n)
        raise InputError(
            f"No box of {tracks.path} is fit for a crop ({counts}). "
            "Lower --min-height, raise --max-hidden, or give the --person-class."
        )
    if selector.dropped["past_end"]:
        warnings.append(f"{lengths} The boxes past its end are left out.")
    elif tracks.last_frame <= frames.count / 2:
        warnings.append(f"{lengths} If the tracker skipped frames, the boxes do not fit: track every frame.")
    if lost := sorted(selector.spans.keys() - selector.last_kept.keys()):
        warnings.append(f"{len(lost):,} tracks, such as {lost[0]}, have no box that is fit for a crop.")
    return warnings


def cut_demo(out: Path, rules: Rules, replace: bool) -> Result:
    recordings = demo_footage()
    results = [cut_crops(recording, out, rules, None, None, replace) for recording in recordings]
    total = _summed(results)
    write_bytes(out / f"demo-{PEOPLE_FILE}", recordings[0].video.with_name(PEOPLE_FILE).read_bytes())
    if set(map(camera_in, listed_rows(out))) == set(total["cameras"]):
        write_text(out / GENERATED_MARK, "These pedestrians were drawn by reid-nas. None is a real person.\n")
    return total | {"footage": str(recordings[0].video.parent)}


def _summed(results: Sequence[Result]) -> Result:
    return (
        results[0]
        | {key: sum(result[key] for result in results) for key in ("boxes", "crops", "tracks")}
        | {key: [item for result in results for item in result[key]] for key in ("cameras", "warnings")}
        | {
            "dropped": {
                why: sum(result["dropped"][why] for result in results) for why in results[0]["dropped"]
            }
        }
    )
