"""The command that makes a dataset from footage."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reid_nas
from reid_nas.cli.options import Json, Overwrite
from reid_nas.cli.printing import Result, say, show, table

_REASONS = {
    "ignored": "marked to be ignored",
    "other_class": "not a person",
    "untracked": "no track number",
    "repeated": "a track's two boxes in one frame",
    "tiny": "tiny",
    "cut_off": "cut off by the frame's edge",
    "covered": "covered",
    "thinned": "thinned, as near-identical",
    "damaged": "in a damaged frame",
    "past_end": "beyond the footage",
}


def crops(
    footage: Annotated[
        Path,
        Argument(
            metavar="VIDEO|FRAMES", help="A video, a folder of frames, or `demo` for generated footage."
        ),
    ],
    out: Annotated[Path, Option(help="The dataset's folder. Several cameras may add to one.")],
    tracks: Annotated[
        Path | None, Option(help="A text table of tracks, or Ultralytics' labels folder.")
    ] = None,
    camera: Annotated[str | None, Option(help="The camera's name. Default: the footage's.")] = None,
    fps: Annotated[
        float | None,
        Option(help="The footage's frames per second. Default: seqinfo.ini's, or the video's times."),
    ] = None,
    every: Annotated[float, Option(help="Seconds between the crops of a track; 0 keeps all.")] = 0.33,
    min_height: Annotated[int, Option(help="Drop boxes of fewer pixels.")] = 50,
    max_hidden: Annotated[
        float, Option(help="The share of a box that may be outside the frame, or covered.")
    ] = 0.3,
    person_class: Annotated[
        int | None, Option(help="The class of people. Default: the one named so, else 0, else 1.")
    ] = None,
    boxes: Annotated[str, Option(help="A box's four numbers: ltwh, centres or corners.")] = "ltwh",
    scale: Annotated[str, Option(metavar="X[,Y]", help="The footage's size over the tracked size.")] = "1",
    rotate: Annotated[int, Option(help="Degrees clockwise from the tracked picture to the upright.")] = 0,
    stride: Annotated[float, Option(help="The footage's frames for each of the tracker's.")] = 1,
    first_frame: Annotated[int, Option(help="The footage's frame at which the tracker began.")] = 1,
    check: Annotated[bool, Option(help="Check the tracks against the pixels, and mend a misfit.")] = True,
    replace: Annotated[bool, Option("--replace", help="Cut this camera afresh.")] = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Cut a tracker's boxes out of footage, as a dataset."""
    try:
        across, down = map(float, scale.split(",") if "," in scale else [scale, scale])
    except ValueError:
        raise reid_nas.InputError(f"--scale must be like 1.5 or 3,2.25, not {scale}.") from None
    result = reid_nas.crops(
        footage,
        tracks,
        out,
        camera=camera,
        fps=fps,
        every=every,
        min_height=min_height,
        max_hidden=max_hidden,
        person_class=person_class,
        boxes=boxes,
        scale=(across, down),
        rotate=rotate,
        stride=stride,
        first_frame=first_frame,
        check=check,
        replace=replace,
        overwrite=overwrite,
    )
    show(result, as_json, print_crops)


def print_crops(result: Result) -> None:
    say(
        f"{', '.join(result['cameras'])}: kept {result['crops']:,} crops of {result['tracks']:,} tracks, "
        f"from {result['boxes']:,} boxes."
    )
    if result["person_class"] is not None:
        say(f"Class {result['person_class']} was taken for people (--person-class).")
    dropped = [[f"  {_REASONS[why]}", f"{count:,}"] for why, count in result["dropped"].items() if count]
    if dropped:
        table([["Dropped", "boxes"], *dropped])
    if "footage" in result:
        say(f"The generated videos and their tracks are in {result['footage']}")
    checked = "bear the tracks out" if result["confirmed"] else "have not confirmed the tracks"
    say(f"The pixels {checked}. The boxes are drawn in {' and '.join(result['previews'])}")
    say(f"Wrote {result['manifest']}")
