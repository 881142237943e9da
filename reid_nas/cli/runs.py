"""Commands on runs that exist."""

from pathlib import Path
from statistics import mean, stdev
from typing import Annotated

from typer import Argument, Option

import reid_nas
from reid_nas.cli.options import (
    Json,
    Overwrite,
    Run,
    Words,
    overrides_of,
)
from reid_nas.cli.printing import Result, say, show, table

Csv = Annotated[Path | None, Option(help="Also write the table to this .csv.")]


def compare(
    run: Run,
    words: Words = None,
    random: Annotated[int, Option(help="How many random networks.")] = 5,
    seeds: Annotated[int, Option(help="How often each network is trained.")] = 3,
    without: Annotated[
        list[str] | None, Option(help="A rival to leave out, such as pruned or osnet. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train the searched network beside random and hand-designed ones."""
    result = reid_nas.compare_run(
        run, random=random, seeds=seeds, without=without or (), overrides=overrides_of(words)
    )
    show(result, as_json, print_comparison)


def report(
    run: Run,
    images: Annotated[
        bool | None, Option("--images/--no-images", help="Pictures of people; the run keeps this choice.")
    ] = None,
    embed_images: Annotated[
        bool, Option("--embed-images", help="Put the pictures into the page, and not in a folder beside it.")
    ] = False,
) -> None:
    """Rewrite a run's report.html, finished or not."""
    print(reid_nas.write_report(run, images=images, embed_images=embed_images))


def front(run: Run, csv: Csv = None, overwrite: Overwrite = False, as_json: Json = False) -> None:
    """List the accuracy-latency front that a search found."""
    show(reid_nas.front(run, csv=csv, overwrite=overwrite), as_json, print_front)


def derive(
    run: Run,
    out: Annotated[Path, Option(help="The .json to write, for `train --arch`.")],
    words: Words = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Take a search's best network within other limits."""
    show(
        reid_nas.derive(run, out, overwrite=overwrite, overrides=overrides_of(words)), as_json, print_derived
    )


def runs(
    folders: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders.")],
    csv: Csv = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Set runs side by side, with the settings that differ."""
    show(reid_nas.tabulate_runs(folders, csv=csv, overwrite=overwrite), as_json, print_runs)


_COLUMNS = {
    "mAP": ("mAP (%)", 100, ".1f"),
    "rank1": ("rank-1 (%)", 100, ".1f"),
    "val_mAP": ("validation mAP (%)", 100, ".1f"),
    "latency_ms": ("latency (ms)", 1, ".3f"),
    "params": ("parameters (M)", 1e-6, ".2f"),
    "macs": ("multiply-adds (M)", 1e-6, ".1f"),
    "epochs": ("epochs", 1, ".1f"),
}


def _cell(row: Result, key: str) -> str:
    _, factor, form = _COLUMNS[key]
    return "-" if row[key] is None else format(factor * row[key], form)


def print_front(result: Result) -> None:
    keys = ("latency_ms", "val_mAP", "params", "macs")
    rows = [[row["arch"], row["input"], *(_cell(row, key) for key in keys)] for row in result["front"]]
    table([["", "input", *(_COLUMNS[key][0] for key in keys)], *rows])
    say(f"Each has the weights of {result['trial_steps']:,} steps of search. These are not test scores.")


def print_derived(result: Result) -> None:
    say(f"Wrote {result['arch']}")
    table([[title, _cell(result, key)] for key, (title, *_) in _COLUMNS.items() if key in result])


def print_runs(result: Result) -> None:
    each = result["runs"]
    rows = [["", *(run["run"] for run in each)], ["dataset", *(run["dataset"] or "-" for run in each)]]
    rows += [[title, *(_cell(run, key) for run in each)] for key, (title, *_) in _COLUMNS.items()]
    table(rows + [[key, *(str(run["settings"][key]) for run in each)] for key in each[0]["settings"]])


def print_comparison(result: Result) -> None:
    def points(scores: list[float]) -> str:
        spread = f" ± {100 * stdev(scores):.1f}" if len(scores) > 1 else ""
        return f"{100 * mean(scores):.1f}{spread}" if scores else "-"

    rows = [["", "parameters", "multiply-adds", "latency", "val mAP (%)", "test mAP (%)", "test rank-1 (%)"]]
    for entry in (entry for group in ("searched", "random", "plain", "baselines") for entry in result[group]):
        costs = (
            f"{entry['params'] / 1e6:.2f}M",
            f"{entry['macs'] / 1e6:.1f}M",
            f"{entry['latency_ms']:.2f} ms",
        )
        rows.append([entry["name"], *costs, *(points(entry[key]) for key in ("val_mAP", "mAP", "rank1"))])
    table(rows)
    for name, reason in result["left_out"].items():
        say(f"{name} is left out: {reason}.")
    if (correlation := result["rank_correlation"]) is not None:
        say(f"Rank correlation of the search's estimates with the results: {correlation:.2f}")
    say(result["verdict"])
