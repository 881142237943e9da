"""Commands for a site's own footage."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reid_nas
from reid_nas.cli.options import Camera, Json, Metric, Model, Out, Targets, Torchreid, Words, overrides_of
from reid_nas.cli.printing import Result, say, show
from reid_nas.cli.training import print_metrics

Site = Annotated[Path, Option("--data", help="A folder from `crops`, or a CSV manifest.")]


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
    threshold: Annotated[
        float | None, Option(help="The least cosine between one person's tracks. Default: set from the data.")
    ] = None,
    torchreid: Torchreid = None,
    as_json: Json = False,
) -> None:
    """Give tracks lasting person numbers, across visits and cameras."""
    result = reid_nas.link(
        model, data, out, threshold=threshold, torchreid=torchreid, overrides=overrides_of(words)
    )
    show(result, as_json, print_links)


def query(
    model: Model,
    image: Annotated[Path, Argument(help="A crop of the person to find.")],
    gallery: Annotated[Path, Option(help="A folder of crops, or an .npz from `embed`.")],
    words: Words = None,
    top: Annotated[int, Option(min=1, help="How many matches to show.")] = 10,
    threshold: Annotated[
        float | None, Option(help="The least cosine that passes. Default: an adapted model's own.")
    ] = None,
    sheet: Annotated[Path | None, Option(help="Draw the matches in this .png.")] = None,
    camera: Camera = None,
    metric: Metric = "cosine",
    torchreid: Torchreid = None,
    as_json: Json = False,
) -> None:
    """Find a person in a gallery."""
    result = reid_nas.query(
        model,
        image,
        gallery,
        top=top,
        threshold=threshold,
        camera=camera,
        sheet=sheet,
        metric=metric,
        torchreid=torchreid,
        overrides=overrides_of(words),
    )
    show(result, as_json, print_matches)


def print_links(result: Result) -> None:
    say(
        f"{result['tracks']:,} tracks are taken for {result['people']:,} people, "
        f"at a cosine of {result['threshold']:.2f}."
    )
    say(f"Wrote {result['path']}. These are guesses from clothing: check them in {result['page']}.")


def print_matches(result: Result) -> None:
    threshold = result["threshold"]
    say(f"Rank  Distance   Cosine  {'' if threshold is None else 'Passes  '}Image")
    for match in result["matches"]:
        mark = "" if threshold is None else f"{'yes' if match['passes'] else 'no':>6}  "
        say(f"{match['rank']:>4}  {match['distance']:>8.4f}  {match['cosine']:>7.4f}  {mark}{match['path']}")
    if threshold is not None:
        limit = f"the threshold, a cosine of {threshold:.3f}"
        if result["passing"]:
            say(f"{result['passing']:,} of the gallery's images pass {limit}.")
        else:
            say(f"Nothing passes {limit}: nobody in the gallery seems to be this person.")
