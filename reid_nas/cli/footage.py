"""Commands for a site's own footage."""

from pathlib import Path
from typing import Annotated

from typer import Option

import reid_nas
from reid_nas.cli.options import Json, Model, Out, Targets, Torchreid, Words, overrides_of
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


def print_links(result: Result) -> None:
    say(
        f"{result['tracks']:,} tracks are taken for {result['people']:,} people, "
        f"at a cosine of {result['threshold']:.2f}."
    )
    say(f"Wrote {result['path']}. These are guesses from clothing: check them in {result['page']}.")
