"""Commands that search and train."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import reid_nas
from reid_nas.cli.options import (
    Input,
    Json,
    Model,
    Out,
    Preset,
    Sources,
    Targets,
    Torchreid,
    Words,
    overrides_of,
)
from reid_nas.cli.printing import Result, cost_of, print_scores, say, show, table


def run(
    words: Words = None,
    config: Preset = None,
    data: Sources = None,
    target: Targets = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Search, train, evaluate and export. With no --data, a demo on generated pedestrians."""
    overrides = overrides_of(words)
    result = reid_nas.run(data or (), out=out, config=config, targets=target or (), overrides=overrides)
    show(result, as_json, print_metrics)


def search(
    words: Words = None,
    config: Preset = None,
    data: Sources = None,
    target: Targets = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Search, and stop after arch.json."""
    overrides = overrides_of(words)
    result = reid_nas.search(data or (), out=out, config=config, targets=target or (), overrides=overrides)
    show(result, as_json, print_search)


def train(
    words: Words = None,
    arch: Annotated[
        str | None, Option(help="An arch.json, or a shipped name such as osnet or osnet_ain.")
    ] = None,
    inherit: Annotated[Path | None, Option(help="Start from the supernet of this run.")] = None,
    start_from: Annotated[Path | None, Option("--from", help="Fine-tune this trained model.")] = None,
    torchreid: Annotated[
        str | None, Option(metavar="NAME", help="--from is a torchreid checkpoint of this kind.")
    ] = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="Fine-tune this timm model.")] = None,
    config: Preset = None,
    data: Sources = None,
    target: Targets = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Train one architecture, then evaluate and export it."""
    overrides = overrides_of(words)
    result = reid_nas.train(
        data or (),
        arch=arch,
        inherit=inherit,
        start_from=start_from,
        torchreid=torchreid,
        backbone=backbone,
        out=out,
        config=config,
        targets=target or (),
        overrides=overrides,
    )
    show(result, as_json, print_metrics)


def compress(
    model: Model,
    data: Sources,
    words: Words = None,
    speedup: Annotated[float | None, Option(help="How many times as fast the result is to be.")] = None,
    torchreid: Torchreid = None,
    input: Input = None,
    config: Preset = None,
    target: Targets = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Make a trained model quicker. The crops need no labels."""
    overrides = overrides_of(words)
    result = reid_nas.compress(
        model,
        data or (),
        speedup=speedup,
        torchreid=torchreid,
        input=input,
        out=out,
        config=config,
        targets=target or (),
        overrides=overrides,
    )
    show(result, as_json, print_metrics)


def print_metrics(result: Result) -> None:
    folder = result["folder"]
    if result["datasets"]:
        print_scores(result["datasets"], result.get("before"))
    if (scores := result.get("validation")) and (result["datasets"] or "original" not in result):
        say(f"Validation identities: rank-1 {scores['rank1']:.1%}, mAP {scores['mAP']:.1%}")
    if site := result.get("site"):
        _print_site(site)
    say(f"{cost_of(result)}, {result['latency_ms']:.2f} ms an image in ONNX Runtime on one thread")
    say(f"{folder}: arch.json, model.safetensors, model.onnx, metrics.json, report.html")
    say("model.onnx suits boxmot. Other trackers supply other pixels, and need a file of their own:")
    for tracker, kind in {"Ultralytics": "rgb01", "OpenCV, OpenVINO": "bgr255"}.items():
        say(f"  {tracker}: reid-nas export {shlex.quote(folder)} --input {kind} --out {kind}.onnx")
    if "original" in result:
        _print_against_original(result)


def _print_against_original(result: Result) -> None:
    original, speedup, latency = result["original"], result["speedup"], result["latency_ms"]
    say(f"\nSpeed-up: {speedup:.2f} times, from {original['latency_ms']:.2f} ms to {latency:.2f}.")
    if asked := result["asked"]["speedup"]:
        say(f"The speed-up of {asked:g} was {'reached' if speedup >= asked else 'not reached'}.")
    if asked := result["asked"]["max_latency_ms"]:
        say(f"The limit of {asked:g} ms was {'met' if latency <= asked else 'not met'}.")
    for name, before in original["datasets"].items():
        old, new = before["mAP"], result["datasets"][name]["mAP"]
        say(f"{name}: mAP went from {100 * old:.1f} to {100 * new:.1f}, {new / old:.0%} of the original's.")
    if result["agreement"] is not None:
        say(f"Agreement with the original's ranking of held-out crops: {result['agreement']:.1%}.")
    if not original["datasets"]:
        say("With no labels, the cost in accuracy is unknown. Score both models with `reid-nas evaluate`.")
    say(
        "Its features cannot be compared with the original's: embed galleries again, and set thresholds anew."
    )


def _print_site(site: Result) -> None:
    if len(site["cameras"]) > 1:
        say(f"Give --camera to embed, query and export, for the statistics of: {', '.join(site['cameras'])}")
    if site["threshold"] is None:
        say("No threshold is stored: too few tracks share a frame to show how alike strangers are.")
    else:
        own = f", or {site['camera_threshold']:.3f} with --camera" if len(site["cameras"]) > 1 else ""
        cosine = f"{site['threshold']:.3f}{own}"
        say(f"The stored threshold lets in 1% of strangers at this site: a cosine of {cosine}.")


def print_search(result: Result) -> None:
    if result["picks"]:
        table(
            [
                [choice, pick, f"{result['probabilities'][choice][pick]:.0%}"]
                for choice, pick in result["picks"].items()
            ]
        )
    scores = {path["name"]: path["val_mAP"] for path in result["paths"] if path["val_mAP"] is not None}
    if scores:
        by_hand = f" The hand-cut network has {scores[name]:.1%}." if (name := result.get("hand_cut")) else ""
        say(
            f"The best of {len(scores)} finalists has {result['val_mAP']:.1%} validation mAP so far.{by_hand}"
        )
    timing = (
        f", {result['latency_ms']:.2f} ms an image in ONNX Runtime on one thread" if result["paths"] else ""
    )
    say(cost_of(result) + timing)
    say(f"{result['folder']}: arch.json, search.json, report.html. See also `reid-nas front`.")
