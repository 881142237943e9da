"""Results as text, on standard output."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

Result = dict[str, Any]
_SCORES = {
    "rank1": "Rank-1",
    "rank5": "Rank-5",
    "rank10": "Rank-10",
    "rank20": "Rank-20",
    "mAP": "mAP",
    "mINP": "mINP",
}


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text)


def show(result: Result, as_json: bool, as_text: Callable[[Result], None]) -> None:
    if as_json:
        say(json.dumps(result))
    else:
        as_text(result)


def table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
        say("  ".join([first.ljust(widths[0]), *cells]).rstrip())


def print_scores(datasets: dict[str, Result], before: dict[str, Result] | None = None) -> None:
    rows = [["Scores (%)", *_SCORES.values()]]
    for name, scores in datasets.items():
        rows.append([name, *(f"{100 * scores[key]:.1f}" for key in _SCORES)])
        if before:
            rows.append(["  before this training", *(f"{100 * before[name][key]:.1f}" for key in _SCORES)])
        if "reranked" in scores:
            label = f"  re-ranked ({scores['rerank']})"
            rows.append([label, *(f"{100 * scores['reranked'][key]:.1f}" for key in _SCORES)])
    table(rows)
    _print_thresholds(datasets)
    for name, scores in datasets.items():
        if gap := scores.get("min_gap_seconds"):
            say(
                f"{name}: a match from the same camera within {gap:g} seconds is not counted "
                "(evaluation.min_gap_seconds)."
            )
        if cameras := scores.get("camera_statistics"):
            say(f"{name}: these cameras were scored with their own statistics: {', '.join(cameras)}.")
        if scores["queries_without_match"]:
            say(f"{name}: {scores['queries_without_match']} of {scores['queries']} queries have no match.")
    if any(scores.get("generated") for scores in datasets.values()):
        say("The data is generated, so these scores say nothing about real people.")


def _print_thresholds(datasets: dict[str, Result]) -> None:
    rows = [
        [name, f"{100 * float(rate):g}%"]
        + ([f"{at['cosine']:.3f}", f"{at['true_accept']:.1%}"] if at else ["-", "too few pairs"])
        for name, scores in datasets.items()
        for rate, at in scores.get("thresholds", {}).items()
    ]
    if rows:
        say("")
        table([["Thresholds", "False accepts", "Cosine", "True accepts"], *rows])


def cost_of(result: Result) -> str:
    return f"{result['params'] / 1e6:.2f}M parameters, {result['macs'] / 1e6:.1f}M multiply-adds"
