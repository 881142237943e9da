"""Commands that use a trained model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reid_nas
from reid_nas.cli.options import (
    Camera,
    Input,
    Json,
    Model,
    Overwrite,
    Torchreid,
    paths_and_overrides,
)
from reid_nas.cli.printing import Result, print_scores, say, show, table


def evaluate(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL]... [KEY=VALUE]...",
            help="Runs, .safetensors, checkpoints or .onnx files; then config overrides.",
        ),
    ] = None,
    data: Annotated[Path | None, Option(help="The dataset to score on.")] = None,
    features: Annotated[
        Path | None, Option(help="Score the features in this .npz instead of a model.")
    ] = None,
    metric: Annotated[str | None, Option(help="cosine or euclidean. Default: the run's, or cosine.")] = None,
    rerank: Annotated[
        str | None, Option(help="graph or k-reciprocal; shown beside the plain scores.")
    ] = None,
    torchreid: Torchreid = None,
    input: Input = None,
    csv: Annotated[Path | None, Option(help="Write a row for each model to this file.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Score and time models side by side, or score saved features."""
    models, overrides = paths_and_overrides(words or [])
    result = reid_nas.evaluate(
        models,
        data,
        features=features,
        metric=metric,
        rerank=rerank,
        torchreid=torchreid,
        input=input,
        csv=csv,
        overwrite=overwrite,
        overrides=overrides,
    )
    show(result, as_json, print_evaluation)


def embed(
    model: Model,
    words: Annotated[
        list[str],
        Argument(metavar="IMAGES... [KEY=VALUE]...", help="Crops or folders of them; then config overrides."),
    ],
    out: Annotated[Path, Option(help="The .npz to write, with `paths` and `features`.")],
    batch_size: Annotated[int | None, Option(min=1, help="Default: what suits the device.")] = None,
    camera: Camera = None,
    torchreid: Torchreid = None,
    input: Input = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn images into features."""
    images, overrides = paths_and_overrides(words)
    result = reid_nas.embed(
        model,
        images,
        out,
        batch_size=batch_size,
        camera=camera,
        torchreid=torchreid,
        input=input,
        overwrite=overwrite,
        overrides=overrides,
    )
    say(f"Wrote the features of {result['images']:,} images to {out}")


def print_evaluation(result: Result) -> None:
    if "models" not in result:
        print_scores({result["dataset"]: result})
        if "latency_ms" in result:
            interval, latency, params, size = _details(result)
            say(f"mAP's 95% interval is {interval}.")
            say(f"The model has {params} parameters, and is given {result['input']} crops of {size}.")
            say(f"Latency: {latency} for one image on one thread.")
        return
    rows = [[result["dataset"], "Rank-1", "mAP", "95% interval", "Latency", "Parameters", "Size", "Input"]]
    for one in result["models"]:
        rows.append([one["model"], *_percentages(one), *_details(one), one["input"]])
        if "reranked" in one:
            rows.append([f"  re-ranked ({one['rerank']})", *_percentages(one["reranked"]), *[""] * 5])
    table(rows)
    say("Latency is for one image on one thread. The interval resamples the tested people.")
    if result["generated"]:
        say("The data is generated, so these scores say nothing about real people.")


def _percentages(scores: Result) -> list[str]:
    return [f"{100 * scores[key]:.1f}" for key in ("rank1", "mAP")]


def _details(scores: Result) -> list[str]:
    (low, high), (height, width), latency = scores["mAP_interval"], scores["size"], scores["latency_ms"]
    return [
        f"{100 * low:.1f} to {100 * high:.1f}",
        "unknown" if latency is None else f"{latency:.2f} ms",
        f"{scores['params'] / 1e6:.2f}M",
        f"{height}x{width}",
    ]
