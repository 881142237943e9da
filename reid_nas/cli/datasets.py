"""The command that looks at a dataset."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import reid_nas
from reid_nas.cli.options import Json, Words, overrides_of
from reid_nas.cli.printing import Result, say, show, table


def data(
    location: Annotated[Path, Argument(help="A folder or CSV manifest of people, tracks or bare crops.")],
    words: Words = None,
    as_json: Json = False,
) -> None:
    """Show what a dataset holds, and what is wrong with it."""
    show(reid_nas.inspect_data(location, overrides=overrides_of(words)), as_json, print_dataset)


def print_dataset(result: Result) -> None:
    say(f"{result['name']} ({result['layout']}): {result['path']}")
    columns = ("images", "identities", "cameras")
    shown = [split for split in ("train", "validation", "query", "gallery") if result[split]["images"]]
    table([["", *columns], *([split, *(f"{result[split][key]:,}" for key in columns)] for split in shown)])
    if not result["labelled"]:
        say("The crops have no labels. They serve adapt, compress and export --int8, but give no score.")
    elif result["tracks"]:
        say("Each training identity is a track of one camera.")
    else:
        say("Each identity is a person.")
    if result["junk"] or result["distractors"]:
        say(f"{result['junk']:,} junk images are left out; {result['distractors']:,} distractors are kept.")
    for line in [*(f"Warning: {n}" for n in result["notes"]), *(f"Problem: {p}" for p in result["problems"])]:
        say(line)
    if not result["problems"] and not result["warnings"]:
        say("No problems found.")
