"""The command that makes a dataset from footage."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reid_nas
from reid_nas.api.crops import EVERY, MAX_HIDDEN, MIN_HEIGHT
from reid_nas.cli.options import Json
from reid_nas.cli.printing import Result, say, show, table

_REASONS = {
    "ignored": "marked to be ignored",
    "other_class": "not a person",
    "untracked": "no track number",
    "repeated": "a track's second box in a frame",
    "tiny": "tiny",
    "cut_off": "cut off by the frame's edge",
    "covered": "covered",
    "thinned": "thinned, as near-identical",
    "past_end": "past the end of the footage",
}


def crops(
    footage: Annotated[
        Path,
        Argument(
            metavar="VIDEO|FRAMES", help="A video, a folder of frames, or `demo` for generated footage."
        ),
    ],
    out: Annotated[Path, Option(help="The dataset's folder. Several cameras may add to one.")],
    tracks: Annotated[Path | None, Option(help="Tracks or ground truth in MOTChallenge's format.")] = None,
    camera: Annotated[str | None, Option(help="The camera's name. Default: the footage's.")] = None,
    fps: Annotated[
        float | None, Option(help="The footage's frames per second. Default: seqinfo.ini's, or the video's.")
    ] = None,
    every: Annotated[float, Option(help="Seconds between the crops of a track; 0 keeps all.")] = EVERY,
    min_height: Annotated[int, Option(help="Drop boxes of fewer pixels.")] = MIN_HEIGHT,
    max_hidden: Annotated[
        float, Option(help="The share of a box that may be outside the frame, or covered.")
    ] = MAX_HIDDEN,
    person_class: Annotated[
        int | None, Option(help="The class of people in the tracks. Default: 0 if it occurs, or else 1.")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Replace this camera's earlier crops.")] = False,
    as_json: Json = False,
) -> None:
    """Cut a tracker's boxes out of footage, as a dataset."""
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
        replace=replace,
    )
    show(result, as_json, print_crops)


def print_crops(result: Result) -> None:
    say(
        f"{', '.join(result['cameras'])}: kept {result['crops']:,} crops of {result['tracks']:,} tracks, "
        f"from {result['boxes']:,} boxes."
    )
    dropped = [[f"  {_REASONS[why]}", f"{count:,}"] for why, count in result["dropped"].items() if count]
    if dropped:
        table([["Dropped", "boxes"], *dropped])
    if "footage" in result:
        say(f"The generated videos and their tracks are in {result['footage']}")
    say(f"Wrote {result['manifest']}")
