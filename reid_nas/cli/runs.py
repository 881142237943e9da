"""Commands on runs that exist."""

from statistics import mean, stdev
from typing import Annotated

from typer import Option

import reid_nas
from reid_nas.cli.options import (
    Json,
    Run,
    Words,
    overrides_of,
)
from reid_nas.cli.printing import Result, say, show, table


def compare(
    run: Run,
    words: Words = None,
    random: Annotated[int, Option(help="How many random networks.")] = 5,
    seeds: Annotated[int, Option(help="How often each network is trained.")] = 3,
    as_json: Json = False,
) -> None:
    """Train the searched network beside random and hand-designed ones."""
    result = reid_nas.compare_run(run, random=random, seeds=seeds, overrides=overrides_of(words))
    show(result, as_json, print_comparison)


def report(
    run: Run,
    images: Annotated[
        bool | None, Option("--images/--no-images", help="Pictures of people; the run keeps this choice.")
    ] = None,
) -> None:
    """Rewrite a run's report.html, finished or not."""
    print(reid_nas.write_report(run, images=images))


def print_comparison(result: Result) -> None:
    def points(scores: list[float]) -> str:
        spread = f" ± {100 * stdev(scores):.1f}" if len(scores) > 1 else ""
        return f"{100 * mean(scores):.1f}{spread}" if scores else "-"

    rows = [["", "parameters", "multiply-adds", "validation mAP", "test mAP", "test rank-1"]]
    for entry in (entry for group in ("searched", "random", "plain", "baselines") for entry in result[group]):
        costs = f"{entry['params'] / 1e6:.2f}M", f"{entry['macs'] / 1e6:.1f}M"
        rows.append([entry["name"], *costs, *(points(entry[key]) for key in ("val_mAP", "mAP", "rank1"))])
    table(rows)
    for name, reason in result["left_out"].items():
        say(f"{name} is left out: {reason}.")
    if (correlation := result["rank_correlation"]) is not None:
        say(f"Rank correlation of the search's estimates with the results: {correlation:.2f}")
    say(result["verdict"])
