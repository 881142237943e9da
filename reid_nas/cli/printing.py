"""Results as text, on standard output."""

import json
import os
from collections.abc import Callable, Sequence
from statistics import mean, stdev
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


def _table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
        say("  ".join([first.ljust(widths[0]), *cells]).rstrip())


def _scores(datasets: dict[str, Result]) -> None:
    rows = [["", *_SCORES.values()]]
    for name, scores in datasets.items():
        rows.append([name, *(f"{100 * scores[key]:.1f}" for key in _SCORES)])
        if "reranked" in scores:
            label = f"  re-ranked ({scores['rerank']})"
            rows.append([label, *(f"{100 * scores['reranked'][key]:.1f}" for key in _SCORES)])
    _table(rows)
    for name, scores in datasets.items():
        if scores["queries_without_match"]:
            say(f"{name}: {scores['queries_without_match']} of {scores['queries']} queries have no match.")
    if any(scores.get("generated") for scores in datasets.values()):
        say("The data is generated, so these scores say nothing about real people.")


def _cost(result: Result) -> str:
    return f"{result['params'] / 1e6:.2f}M parameters, {result['macs'] / 1e6:.1f}M multiply-adds"


def evaluation(result: Result) -> None:
    _scores({result["dataset"]: result})


def metrics(result: Result) -> None:
    _scores(result["datasets"])
    say(f"{_cost(result)}, {result['latency_ms']:.2f} ms an image in ONNX Runtime on one thread")
    say(f"{result['folder']}: arch.json, model.safetensors, model.onnx, metrics.json, report.html")


def search(result: Result) -> None:
    _table(
        [
            [choice, pick, f"{result['probabilities'][choice][pick]:.0%}"]
            for choice, pick in result["picks"].items()
        ]
    )
    say(_cost(result))
    say(f"{result['folder']}: arch.json, search.json, report.html")


def export(result: Result) -> None:
    say(f"Wrote {result['path']}")
    if "error" in result:
        say(f"It matches its source at several batch sizes, to {result['error']:.0e} of the features' size.")
    if "cosine" in result:
        gain = result["float_latency_ms"] / result["latency_ms"]
        say(f"Its features have a mean cosine of {result['cosine']:.4f} to the source's.")
        say(f"It runs at {gain:.2f} times the speed of fp32 ({result['float_latency_ms']:.2f} ms).")
    if "latency_ms" in result:
        say(f"Latency: {result['latency_ms']:.2f} ms for one image on one thread.")
        if result["has_switch"]:
            say("An exported switch runs every expert and keeps the routed one; that is in this latency.")


def matches(result: Result) -> None:
    for match in result["matches"]:
        say(f"{match['rank']:>3}  {match['distance']:.4f}  {match['path']}")


def dataset(result: Result) -> None:
    say(f"{result['name']} ({result['layout']}): {result['path']}")
    columns = ("images", "identities", "cameras")
    splits = [
        [split, *(f"{result[split][key]:,}" for key in columns)] for split in ("train", "query", "gallery")
    ]
    _table([["", *columns], *splits])
    say(
        f"{result['junk']:,} junk images are left out; the gallery has {result['distractors']:,} distractors."
    )
    for line in [*result["notes"], *(f"Problem: {p}" for p in result["problems"])]:
        say(line)
    if not result["problems"]:
        say("No problems found.")


def comparison(result: Result) -> None:
    rows = [["", "parameters", "multiply-adds", "mAP", "spread"]]
    for entry in (entry for group in ("searched", "random", "plain", "baselines") for entry in result[group]):
        spread = f"{100 * stdev(entry['mAP']):.1f}" if len(entry["mAP"]) > 1 else "-"
        costs = f"{entry['params'] / 1e6:.2f}M", f"{entry['macs'] / 1e6:.1f}M"
        rows.append([entry["name"], *costs, f"{100 * mean(entry['mAP']):.1f}", spread])
    _table(rows)
    if result["rank_correlation"] is not None:
        say(
            f"Rank correlation of the supernet's estimates with the results: {result['rank_correlation']:.2f}"
        )
    say(result["verdict"])


def benchmark(result: Result) -> None:
    say(f"{result['work']}: {result['description']}")
    say(f"{result['hardware']}; {result['threads']} threads; {result['rounds']} interleaved rounds")
    rows = [["", "median s", "fastest", "slowest", "peak MB"]]
    for name, of in result["contenders"].items():
        rows.append(
            [
                name,
                *(f"{of[key]:#.3g}" for key in ("median", "fastest", "slowest")),
                f"{of['peak_bytes'] / 1e6:.0f}",
            ]
        )
    _table(rows)
    _table([[name, f"{value:.3f}"] for name, value in result["figures"].items()])
