"""The command that times reid-nas against torchreid and timm."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from reid_nas.cli.options import Json, Words, overrides_of
from reid_nas.cli.printing import Result, say, show, table


def bench(
    work: Annotated[
        Literal["search", "train", "embed", "evaluate", "rerank"], Argument(help="What to measure.")
    ],
    words: Words = None,
    data: Annotated[Path | None, Option(help="Default: generated pedestrians.")] = None,
    features: Annotated[
        Path | None, Option(help="An .npz to rank; default: features drawn for the labels.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Timed turns of each contender.")] = 3,
    as_json: Json = False,
) -> None:
    """Time reid-nas beside torchreid and plain timm."""
    overrides = overrides_of(words)
    from reid_nas.bench.runner import bench

    show(bench(work, data, features, rounds, overrides), as_json, print_benchmark)


def print_benchmark(result: Result) -> None:
    say(f"{result['work']}: {result['description']}")
    say(f"{result['hardware']}; {result['threads']} threads; {result['rounds']} interleaved rounds")
    rows = [["", "median s", "fastest s", "slowest s", "peak MB"]]
    for name, of in result["contenders"].items():
        times = [f"{of[key]:#.3g}" for key in ("median", "fastest", "slowest")]
        rows.append([name, *times, f"{of['peak_bytes'] / 1e6:.0f}" if of["peak_bytes"] else "-"])
    table(rows)
    table([[name, f"{value:.3f}"] for name, value in result["figures"].items()])
