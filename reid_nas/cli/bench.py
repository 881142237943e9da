"""The command that times reid-nas against torchreid."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reid_nas.cli.options import (
    Json,
    Words,
    overrides_of,
)
from reid_nas.cli.printing import Result, say, show, table


class Work(StrEnum):
    search = "search"
    train = "train"
    embed = "embed"
    evaluate = "evaluate"
    rerank = "rerank"


def bench(
    work: Annotated[Work, Argument(help=f"What to measure: {', '.join(Work)}.")],
    words: Words = None,
    data: Annotated[Path | None, Option(help="Default: generated pedestrians.")] = None,
    features: Annotated[
        Path | None, Option(help="An .npz to rank; default: features drawn for the labels.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Timed turns of each contender.")] = 3,
    as_json: Json = False,
) -> None:
    """Time reid-nas and torchreid side by side."""
    from reid_nas.config_files import load_config

    overrides = overrides_of(words)
    load_config("cpu", overrides)
    from reid_nas.bench.runner import bench

    show(bench(work.value, data, features, rounds, overrides), as_json, print_benchmark)


def print_benchmark(result: Result) -> None:
    say(f"{result['work']}: {result['description']}")
    say(f"{result['hardware']}; {result['threads']} threads; {result['rounds']} interleaved rounds")
    rows = [["", "median s", "fastest s", "slowest s", "peak MB"]]
    for name, of in result["contenders"].items():
        rows.append(
            [
                name,
                *(f"{of[key]:#.3g}" for key in ("median", "fastest", "slowest")),
                f"{of['peak_bytes'] / 1e6:.0f}" if of["peak_bytes"] else "-",
            ]
        )
    table(rows)
    table([[name, f"{value:.3f}"] for name, value in result["figures"].items()])
