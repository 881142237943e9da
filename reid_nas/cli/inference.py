"""Commands that use a trained model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import reid_nas
from reid_nas.cli.options import (
    Camera,
    Json,
    Model,
    Torchreid,
    paths_and_overrides,
)
from reid_nas.cli.printing import Result, print_scores, say, show


def evaluate(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL] [KEY=VALUE]...",
            help="A run folder, a .safetensors or an .onnx; then config overrides.",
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
    as_json: Json = False,
) -> None:
    """Score a model, or saved features: CMC, mAP and mINP."""
    models, overrides = paths_and_overrides(words or [])
    if len(models) > 1:
        raise typer.BadParameter(f"give one MODEL; '{models[1]}' is neither that nor key=value.")
    model = models[0] if models else None
    result = reid_nas.evaluate(
        model, data, features=features, metric=metric, rerank=rerank, torchreid=torchreid, overrides=overrides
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
) -> None:
    """Turn images into features."""
    images, overrides = paths_and_overrides(words)
    result = reid_nas.embed(
        model, images, out, batch_size=batch_size, camera=camera, torchreid=torchreid, overrides=overrides
    )
    say(f"Wrote the features of {result['images']:,} images to {out}")


def print_evaluation(result: Result) -> None:
    print_scores({result["dataset"]: result})
