"""The command that writes files for other runtimes."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

import reid_nas
from reid_nas.cli.options import Camera, Model, Torchreid, Words, overrides_of
from reid_nas.cli.printing import Result, say

_TAKES = {
    "normalised": "RGB normalised by ImageNet's mean and deviation, as boxmot supplies. "
    "Ultralytics needs an .onnx with --input rgb01",
    "rgb01": "RGB in [0, 1], as Ultralytics supplies",
    "bgr255": "BGR in [0, 255], as OpenCV reads it",
}


class _Input(StrEnum):
    """Typer takes a Literal only in its later versions."""

    normalised = "normalised"
    rgb01 = "rgb01"
    bgr255 = "bgr255"


def export(
    model: Model,
    out: Annotated[Path, Option(help="A name ending in .onnx, .pt2 or .json.")],
    words: Words = None,
    input: Annotated[
        _Input | None,
        Option(
            help="What the ONNX file takes: normalised (the default; boxmot), rgb01 (Ultralytics) "
            "or bgr255 (OpenCV, OpenVINO)."
        ),
    ] = None,
    int8: Annotated[bool, Option("--int8", help="Quantise the ONNX file to 8 bits.")] = False,
    data: Annotated[
        Path | None, Option(help="With --int8, the dataset whose training crops calibrate.")
    ] = None,
    torchreid: Torchreid = None,
    camera: Camera = None,
) -> None:
    """Export a model, after checking the export against it."""
    print_export(
        reid_nas.export_model(
            model,
            out,
            input=input.value if input else None,
            int8=int8,
            data=data,
            torchreid=torchreid,
            camera=camera,
            overrides=overrides_of(words),
        )
    )


def print_export(result: Result) -> None:
    say(f"Wrote {result['path']}")
    if "input" in result:
        height, width = result["size"]
        say(f"It takes crops {height} high and {width} wide: {_TAKES[result['input']]}.")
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
