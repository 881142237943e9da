"""The command that looks at a dataset."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import reid_nas
from reid_nas.cli.options import (
    Json,
    Words,
    overrides_of,
)
from reid_nas.cli.printing import Result, say, show, table


def data(
    location: Annotated[Path, Argument(help="A dataset folder or CSV manifest.")],
    words: Words = None,
    as_json: Json = False,
) -> None:
    """Show what a dataset holds, and what is wrong with it."""
    show(reid_nas.inspect_data(location, overrides=overrides_of(words)), as_json, print_dataset)


def print_dataset(result: Result) -> None:
    say(f"{result['name']} ({result['layout']}): {result['path']}")
    columns = ("images", "identities", "cameras")
    shown = ["train", *["validation"] * bool(result["validation"]["images"]), "query", "gallery"]
    splits = [[split, *(f"{result[split][key]:,}" for key in columns)] for split in shown]
    table([["", *columns], *splits])
    if result["tracks"]:
        say("Each training identity is a track of one camera.")
    say(
        f"{result['junk']:,} junk images are left out; the gallery has {result['distractors']:,} distractors."
    )
    for line in [*(f"Warning: {n}" for n in result["notes"]), *(f"Problem: {p}" for p in result["problems"])]:
        say(line)
    if not result["problems"] and not result["warnings"]:
        say("No problems found.")
