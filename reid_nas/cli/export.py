"""The command that writes files for other runtimes."""

from pathlib import Path
from typing import Annotated

from typer import Option

import reid_nas
from reid_nas.cli.options import Camera, Model, Overwrite, Torchreid, Words, overrides_of
from reid_nas.cli.printing import Result, say
from reid_nas.preprocessing import InputKind

_TAKES = {
    "normalised": "RGB normalised by ImageNet's mean and deviation",
    "rgb01": "RGB in [0, 1]",
    "rgb255": "RGB in [0, 255]",
    "bgr255": "BGR in [0, 255], as OpenCV reads it",
}
_ANY_RGB = "RGB that is normalised (boxmot), in [0, 1] (Ultralytics) or in [0, 255]"


def export(
    model: Model,
    out: Annotated[Path, Option(help="A name ending in .onnx, .pt2, .py, .json or .svg.")],
    words: Words = None,
    input: Annotated[
        InputKind | None,
        Option(
            help="What the ONNX file takes: rgb01, rgb255, bgr255 (OpenCV), or by default normalised, "
            "which recognises RGB at any of the three scales."
        ),
    ] = None,
    int8: Annotated[bool, Option("--int8", help="Quantise the ONNX file to 8 bits.")] = False,
    data: Annotated[
        Path | None, Option(help="With --int8, a dataset or a folder of crops to calibrate on.")
    ] = None,
    torchreid: Torchreid = None,
    camera: Camera = None,
    overwrite: Overwrite = False,
) -> None:
    """Export a model, after checking the export against it."""
    print_export(
        reid_nas.export_model(
            model,
            out,
            input=input,
            int8=int8,
            data=data,
            torchreid=torchreid,
            camera=camera,
            overwrite=overwrite,
            overrides=overrides_of(words),
        )
    )


def print_export(result: Result) -> None:
    say(f"Wrote {result['path']}")
    if "weights" in result:
        say(f"Its load() reads {result['weights']}, so keep the two together.")
    if "input" in result:
        height, width = result["size"]
        takes = _ANY_RGB if result["recognises_input"] else _TAKES[result["input"]]
        say(f"It takes crops {height} high and {width} wide: {takes}.")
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
