"""Commands for a site's own footage."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reid_nas
from reid_nas.cli.options import (
    Camera,
    Input,
    Json,
    Metric,
    Model,
    Out,
    Overwrite,
    Targets,
    Torchreid,
    Words,
    overrides_of,
)
from reid_nas.cli.printing import Result, say, show, table
from reid_nas.cli.training import print_metrics

Site = Annotated[Path, Option("--data", help="A folder from `crops`, or a CSV manifest.")]
Threshold = Annotated[
    float | None, Option(help="The least cosine that counts as one person. Default: set from the data.")
]


def adapt(
    model: Model,
    data: Site,
    words: Words = None,
    config: Annotated[Path | None, Option(help="A YAML file, which builds on the `adapt` preset.")] = None,
    target: Targets = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Fit a trained model to a site's cameras, with no labels."""
    result = reid_nas.adapt(
        model, data, out=out, config=config, targets=target or (), overrides=overrides_of(words)
    )
    show(result, as_json, print_metrics)


def link(
    model: Model,
    data: Site,
    out: Annotated[Path, Option(help="The .csv to write, with the columns camid,track,person.")],
    words: Words = None,
    threshold: Threshold = None,
    embed_images: Annotated[
        bool, Option("--embed-images", help="Put the pictures into the page, and not in a folder beside it.")
    ] = False,
    overwrite: Overwrite = False,
    torchreid: Torchreid = None,
    input: Input = None,
    as_json: Json = False,
) -> None:
    """Give tracks lasting person numbers, across visits and cameras."""
    result = reid_nas.link(
        model,
        data,
        out,
        threshold=threshold,
        embed_images=embed_images,
        overwrite=overwrite,
        torchreid=torchreid,
        input=input,
        overrides=overrides_of(words),
    )
    show(result, as_json, print_links)


def query(
    model: Model,
    image: Annotated[Path, Argument(help="A crop of the person, or FRAME#xywh=LEFT,TOP,WIDTH,HEIGHT.")],
    gallery: Annotated[Path, Option(help="A folder of crops, a site, or an .npz from `embed`.")],
    words: Words = None,
    top: Annotated[int, Option(min=1, help="How many matches to show.")] = 10,
    threshold: Threshold = None,
    sheet: Annotated[Path | None, Option(help="Draw the matches in this .png.")] = None,
    overwrite: Overwrite = False,
    camera: Camera = None,
    metric: Metric = "cosine",
    torchreid: Torchreid = None,
    input: Input = None,
    as_json: Json = False,
) -> None:
    """Find a person in a gallery, or where and when they appear at a site."""
    result = reid_nas.query(
        model,
        image,
        gallery,
        top=top,
        threshold=threshold,
        camera=camera,
        sheet=sheet,
        overwrite=overwrite,
        metric=metric,
        torchreid=torchreid,
        input=input,
        overrides=overrides_of(words),
    )
    show(result, as_json, print_matches)


def print_links(result: Result) -> None:
    if (threshold := result["threshold"]) is None:
        say("Too few tracks could be one person to show how alike strangers are. To link, give --threshold.")
    at = "" if threshold is None else f", at a cosine of about {threshold:.2f}"
    say(f"{result['tracks']:,} tracks are taken for {result['people']:,} people{at}.")
    say(f"Wrote {result['path']}. These are guesses from clothing: check them in {result['page']}.")


def print_matches(result: Result) -> None:
    of_site = any("track" in match for match in result["matches"])
    rows = [
        ["Rank", "Distance", "Cosine", "Passes", *["Camera", "Track", "First", "Last"] * of_site, "Image"]
    ]
    for m in result["matches"]:
        scores = [
            str(m["rank"]),
            f"{m['distance']:.4f}",
            f"{m['cosine']:.4f}",
            "yes" if m["passes"] else "no",
        ]
        place = [m.get("camera", "-"), m.get("track", "-"), _moment(m, "first"), _moment(m, "last")]
        rows.append([*scores, *place * of_site, m["path"]])
    table(rows)
    among = f"{result['appearances']:,} {'appearances' if of_site else 'images'}"
    if result["threshold"] is None:
        return say(f"No match is claimed: {among} are too few to show how alike strangers are.")
    limit = f"the threshold, a cosine of {result['threshold']:.3f}"
    if result["passing"]:
        say(f"{result['passing']:,} of the {among} pass {limit}.")
    else:
        say(f"Nothing passes {limit}. The person may still be among the {among}: look at the nearest.")
    if rate := result["false_alarms"]:
        say(f"It is set so that something passes for at most {100 * rate:g} of 100 people who are not there.")


def _moment(match: Result, end: str) -> str:
    seconds, frame = match.get(f"{end}_seconds"), match.get(f"{end}_frame")
    return f"{seconds:.1f} s" if seconds is not None else "-" if frame is None else f"frame {frame}"
