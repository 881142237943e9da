"""Commands that search and train."""

from pathlib import Path
from typing import Annotated

from typer import Option

import reid_nas
from reid_nas.cli.options import (
    Out,
    Preset,
    Sources,
    Targets,
    Words,
    overrides_of,
)
from reid_nas.cli.printing import Result, cost_of, print_scores, say, table


def run(
    words: Words = None, config: Preset = None, data: Sources = None, target: Targets = None, out: Out = None
) -> None:
    """Search, train, evaluate and export. With no --data, a demo on generated pedestrians."""
    print_metrics(
        reid_nas.run(data or (), out=out, config=config, targets=target or (), overrides=overrides_of(words))
    )


def search(
    words: Words = None, config: Preset = None, data: Sources = None, target: Targets = None, out: Out = None
) -> None:
    """Search, and stop after arch.json."""
    print_search(
        reid_nas.search(
            data or (), out=out, config=config, targets=target or (), overrides=overrides_of(words)
        )
    )


def train(
    words: Words = None,
    arch: Annotated[
        str | None, Option(help="An arch.json, or a shipped name such as osnet or osnet_ain.")
    ] = None,
    inherit: Annotated[Path | None, Option(help="Start from the supernet of this run.")] = None,
    start_from: Annotated[Path | None, Option("--from", help="Fine-tune this trained model.")] = None,
    config: Preset = None,
    data: Sources = None,
    target: Targets = None,
    out: Out = None,
) -> None:
    """Train one architecture, then evaluate and export it."""
    print_metrics(
        reid_nas.train(
            data or (),
            arch=arch,
            inherit=inherit,
            start_from=start_from,
            out=out,
            config=config,
            targets=target or (),
            overrides=overrides_of(words),
        )
    )


def print_metrics(result: Result) -> None:
    print_scores(result["datasets"])
    if scores := result.get("validation"):
        say(f"Validation identities: rank-1 {100 * scores['rank1']:.1f}, mAP {100 * scores['mAP']:.1f}")
    say(f"{cost_of(result)}, {result['latency_ms']:.2f} ms an image in ONNX Runtime on one thread")
    say(f"{result['folder']}: arch.json, model.safetensors, model.onnx, metrics.json, report.html")


def print_search(result: Result) -> None:
    if "winner" in result:
        say(
            f"The best of {result['trials']} trials is {result['winner']}, "
            f"with {100 * result['val_mAP']:.1f} validation mAP."
        )
        say(f"{cost_of(result)}, {result['latency_ms']:.2f} ms an image in ONNX Runtime on one thread")
        say(f"{result['folder']}: arch.json, search.json, report.html. See also `reid-nas front`.")
        return
    table(
        [
            [choice, pick, f"{result['probabilities'][choice][pick]:.0%}"]
            for choice, pick in result["picks"].items()
        ]
    )
    say(cost_of(result))
    say(f"{result['folder']}: arch.json, search.json, report.html")
