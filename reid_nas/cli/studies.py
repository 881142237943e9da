"""Declares the commands that set several runs side by side, and prints their tables."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from reid_nas.cli import options as o
from reid_nas.cli.app import call, command
from reid_nas.cli.printing import Lines, table
from reid_nas.results import Result

_LINE_WIDTH = 120


@command(
    "sweep --data DIR --out runs/draws --seeds 3 search.mc_iter=1,2,4",
    "sweep --data DIR --target OTHER --out runs/parts 'model.without=[],[switch],[switch,attention]'",
    "sweep --data DIR --out runs/networks train.arch=hand_cut,other.json train.steps=1000",
)
def sweep(
    out: Annotated[Path, Option(help="The folder for the runs and their tables.")],
    words: Annotated[
        list[str] | None,
        Argument(metavar="KEY=A,B", help="Config keys with the values to try. `[a,b]` is one value, a list."),
    ] = None,
    seeds: Annotated[int, Option(help="How often each setting is run.")] = 3,
    config: o.Preset = None,
    data: o.Sources = None,
    targets: o.Targets = None,
    time_on: o.TimeOn = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Run each setting with several seeds, and write the table as CSV, Markdown and LaTeX."""
    arguments = dict(locals())
    arguments |= _swept(arguments.pop("words") or ())
    call("sweep", _sweep_as_text, **arguments)


@command("runs runs/first runs/second --csv table.csv", takes_plugins=False)
def runs(
    runs: Annotated[list[Path], Argument(metavar="RUN", help="Run folders.")],
    csv: o.Csv = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Set runs side by side, with the settings that differ. Seeds of one setting share a row."""
    call("tabulate_runs", _rows_as_text, **locals())


@command("compare runs/market --random 5 --seeds 3 train.steps=1000")
def compare(
    run: o.Run,
    words: o.Words = None,
    random: Annotated[int, Option(help="How many random networks.")] = 5,
    seeds: Annotated[int, Option(help="How often each network is trained.")] = 3,
    without: Annotated[
        list[str] | None, Option(metavar="NAME", help="A baseline to leave out, such as osnet. Repeatable.")
    ] = None,
    time_on: o.TimeOn = None,
    as_json: o.Json = False,
) -> None:
    """Train the searched network beside random and hand-designed ones."""
    call("compare_run", _comparison_as_text, **locals())


def _swept(words: Sequence[str]) -> dict[str, Any]:
    """Split `key=a,b` words into the `settings` that vary, and the `overrides` that have one value."""
    from reid_nas.config_files import parse_overrides

    # As YAML, `[a,b]` lists the values, and a value may then be a list or a mapping itself.
    as_lists = [word.replace("=", "=[", 1) + "]" if "=" in word else word for word in words]
    values = {key: listed or [None] for key, listed in parse_overrides(as_lists).items()}
    for key, listed in values.items():
        for value in listed:
            o.overrides_of([f"{key}={json.dumps(value)}"])  # names a mistake before torch loads
    return {
        "settings": {key: listed for key, listed in values.items() if len(listed) > 1},
        "overrides": {key: listed[0] for key, listed in values.items() if len(listed) == 1},
    }


def _wrapped_table(rows: Sequence[Sequence[str]]) -> Lines:
    """Yield a table in as many blocks of columns as the line's width needs. Each block numbers the rows."""
    numbers = ("#", *map(str, range(1, len(rows))))
    block: list[Sequence[str]] = []
    for column in zip(*rows, strict=True):
        widened = table(*zip(numbers, *block, column, strict=True))
        if block and max(map(len, widened)) > _LINE_WIDTH:
            yield from table(*zip(numbers, *block, strict=True))
            yield ""
            block = []
        block.append(column)
    yield from table(*zip(numbers, *block, strict=True))


def _rows_as_text(result: Result) -> Lines:
    from reid_nas.report.tables import cells_of, notes_on

    yield from _wrapped_table(cells_of(result["rows"]))
    yield from notes_on(result["rows"])


def _sweep_as_text(result: Result) -> Lines:
    yield from _rows_as_text(result)
    yield f"Wrote {', '.join(result['tables'])}"


def _comparison_as_text(result: Result) -> Lines:
    yield from _rows_as_text(result)
    yield from (f"{name} is left out: {reason}." for name, reason in result["left_out"].items())
    if (correlation := result["rank_correlation"]) is not None:
        yield f"Rank correlation of the search's estimates with the results: {correlation:.2f}"
    yield result["verdict"]
