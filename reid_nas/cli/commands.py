"""Declares the commands. Each passes its parameters to its public function by name, with `locals()`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import reid_nas
from reid_nas.cli import options as o
from reid_nas.cli import printing
from reid_nas.cli.app import PLUGIN_HELP, app, call, command
from reid_nas.preprocessing import InputKind


def _show_version(asked: bool) -> None:
    if asked:
        print(reid_nas.__version__)
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
    # It is only listed here: `import_plugins` has taken it from wherever it stood.
    plugin: Annotated[str | None, Option(metavar="MODULE|FILE", help=PLUGIN_HELP)] = None,
) -> None:
    """Architecture search for person re-identification. Try `reid-nas run`: it needs no data."""


@command(
    "run --data Market-1501-v15.09.15 --out runs/market",
    "run --data people.csv --config cross_domain train.minutes=30",
    "run --data site --from osnet_x0_25_msmt17.pth --speedup 3",
)
def run(
    words: o.Words = None,
    start_from: Annotated[
        list[Path] | None,
        Option("--from", metavar="MODEL", help="A model of yours to improve on; several are compared."),
    ] = None,
    speedup: o.Speedup = None,
    config: o.Preset = None,
    data: o.Sources = None,
    targets: o.Targets = None,
    out: o.Out = None,
    time_on: o.TimeOn = None,
    as_json: o.Json = False,
) -> None:
    """Search, train, evaluate and export. With no --data, a demo on generated pedestrians."""
    call("run", printing.trained, **locals())


@command("search --data DIR search.minutes=20 search.max_latency_ms=0.5")
def search(
    words: o.Words = None,
    config: o.Preset = None,
    data: o.Sources = None,
    targets: o.Targets = None,
    out: o.Out = None,
    time_on: o.TimeOn = None,
    as_json: o.Json = False,
) -> None:
    """Search, and stop after arch.json."""
    call("search", printing.searched, **locals())


@command(
    "train --data DIR --arch hand_cut train.epochs=18",
    "train --data DIR --backbone resnet18.a1_in1k",
    "train --data DIR --from runs/market",
)
def train(
    words: o.Words = None,
    arch: Annotated[
        str | None, Option(help="An arch.json, or a shipped name such as hand_cut or osnet.")
    ] = None,
    inherit: Annotated[Path | None, Option(help="Start from the supernet of this run.")] = None,
    start_from: Annotated[Path | None, Option("--from", help="Fine-tune this trained model.")] = None,
    torchreid: o.Torchreid = None,
    backbone: Annotated[str | None, Option(metavar="NAME", help="Fine-tune this timm model.")] = None,
    config: o.Preset = None,
    data: o.Sources = None,
    targets: o.Targets = None,
    out: o.Out = None,
    time_on: o.TimeOn = None,
    as_json: o.Json = False,
) -> None:
    """Train one architecture, then evaluate and export it."""
    call("train", printing.trained, **locals())


@command(
    "compress osnet_x0_25_msmt17.pth --data crops --speedup 3 --out runs/fast",
    "compress theirs.onnx --data people.csv search.max_latency_ms=1",
)
def compress(
    model: o.Model,
    data: o.Sources,
    words: o.Words = None,
    speedup: o.Speedup = None,
    torchreid: o.Torchreid = None,
    input: o.Input = None,
    config: o.Preset = None,
    targets: o.Targets = None,
    out: o.Out = None,
    time_on: o.TimeOn = None,
    as_json: o.Json = False,
) -> None:
    """Make a trained model faster: `run --from` with a limit. The crops need no labels."""
    call("compress", printing.trained, **locals())


@command("data people.csv", takes_plugins=False)
def data(
    location: Annotated[Path, Argument(help="A folder or CSV manifest of people, tracks or bare crops.")],
    words: o.Words = None,
    as_json: o.Json = False,
) -> None:
    """Show what a dataset holds, and what is wrong with it."""
    call("inspect_data", printing.dataset, **locals())


@command("crops door.mp4 --tracks door.txt --out site", "crops demo --out site", takes_plugins=False)
def crops(
    footage: Annotated[Path, Argument(help="A video, a folder of frames, or `demo` for generated footage.")],
    out: Annotated[Path, Option(help="The dataset's folder. Several cameras may add to one.")],
    tracks: Annotated[
        Path | None, Option(help="A text table of tracks, or Ultralytics' labels folder.")
    ] = None,
    camera: Annotated[str | None, Option(help="The camera's name. Default: the footage's.")] = None,
    fps: Annotated[float | None, Option(help="Frames per second. Default: the footage's own times.")] = None,
    every: Annotated[float, Option(help="Seconds between the crops of a track; 0 keeps all.")] = 0.33,
    min_height: Annotated[int, Option(help="Drop boxes of fewer pixels.")] = 50,
    max_hidden: Annotated[float, Option(help="The share of a box that may be cut off or covered.")] = 0.3,
    person_class: Annotated[
        int | None, Option(help="The class of people. Default: the one named so, else 0, else 1.")
    ] = None,
    boxes: Annotated[str, Option(help="A box's four numbers: ltwh, centres or corners.")] = "ltwh",
    scale: Annotated[str, Option(metavar="X[,Y]", help="The footage's size over the tracked size.")] = "1",
    rotate: Annotated[int, Option(help="Degrees clockwise from the tracked picture to the upright.")] = 0,
    stride: Annotated[float, Option(help="The footage's frames for each of the tracker's.")] = 1,
    first_frame: Annotated[int, Option(help="The footage's frame at which the tracker began.")] = 1,
    check: Annotated[bool, Option(help="Check that the tracks fit the footage, and correct them.")] = True,
    replace: Annotated[bool, Option("--replace", help="Replace this camera's earlier crops.")] = False,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Cut a tracker's boxes out of footage, as a dataset."""
    arguments: dict[str, Any] = locals() | {"scale": _two_scales(scale)}
    call("crops", printing.crops, **arguments)


def _two_scales(text: str) -> tuple[float, float]:
    try:
        across, down = map(float, text.split(",") if "," in text else [text, text])
    except ValueError:
        raise reid_nas.InputError(f"--scale must be like 1.5 or 3,2.25, not {text}.") from None
    return across, down


@command("adapt runs/market --data site --out runs/site")
def adapt(
    model: o.Model,
    data: o.Site,
    words: o.Words = None,
    config: Annotated[Path | None, Option(help="A YAML file, which builds on the `adapt` preset.")] = None,
    targets: o.Targets = None,
    out: o.Out = None,
    torchreid: o.Torchreid = None,
    as_json: o.Json = False,
) -> None:
    """Fit a trained model to a site's cameras, with no labels."""
    call("adapt", printing.trained, **locals())


@command("link runs/site --data site --out people.csv")
def link(
    model: o.Model,
    data: o.Site,
    out: Annotated[Path, Option(help="The .csv to write, with the columns camid,track,person.")],
    words: o.Words = None,
    threshold: o.Threshold = None,
    embed_images: o.EmbedImages = False,
    overwrite: o.Overwrite = False,
    torchreid: o.Torchreid = None,
    input: o.Input = None,
    as_json: o.Json = False,
) -> None:
    """Give tracks lasting person numbers, across visits and cameras."""
    call("link", printing.links, **locals())


@command(
    "evaluate theirs.onnx runs/market --data DIR",
    'evaluate runs/market --data DIR --time-on "ssh pi python3" latency.batch=16',
    "evaluate --features features.npz --rerank graph",
)
def evaluate(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL|KEY=VALUE", help="Runs, .safetensors, checkpoints or .onnx files; then overrides."
        ),
    ] = None,
    data: Annotated[Path | None, Option(help="The dataset to score on.")] = None,
    features: Annotated[Path | None, Option(help="Score the features in this .npz instead.")] = None,
    metric: Annotated[str | None, Option(help="cosine or euclidean. Default: the run's, or cosine.")] = None,
    rerank: Annotated[str | None, Option(help="graph or k-reciprocal, beside the plain scores.")] = None,
    torchreid: o.Torchreid = None,
    input: o.Input = None,
    time_on: o.TimeOn = None,
    csv: o.Csv = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Score and time models side by side, or score saved features."""
    model, words = o.paths_and_words(words)
    call("evaluate", printing.evaluation, **locals())


@command("embed runs/market crops --out gallery.npz")
def embed(
    model: o.Model,
    words: Annotated[
        list[str], Argument(metavar="IMAGES|KEY=VALUE", help="Crops or folders; then overrides.")
    ],
    out: Annotated[Path, Option(help="The .npz to write, with `paths` and `features`.")],
    batch_size: Annotated[int | None, Option(min=1, help="Default: what suits the device.")] = None,
    camera: o.Camera = None,
    torchreid: o.Torchreid = None,
    input: o.Input = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Turn images into features."""
    images, words = o.paths_and_words(words)
    call("embed", lambda result: [f"Wrote the features of {result['images']:,} images to {out}"], **locals())


@command("query runs/market person.jpg --gallery gallery.npz --sheet matches.png")
def query(
    model: o.Model,
    image: Annotated[Path, Argument(help="A crop of the person, or FRAME#xywh=LEFT,TOP,WIDTH,HEIGHT.")],
    gallery: Annotated[Path, Option(help="A folder of crops, a site, or an .npz from `embed`.")],
    words: o.Words = None,
    top: Annotated[int, Option(min=1, help="How many matches to show.")] = 10,
    threshold: o.Threshold = None,
    sheet: Annotated[Path | None, Option(help="Draw the matches in this .png.")] = None,
    overwrite: o.Overwrite = False,
    camera: o.Camera = None,
    metric: Annotated[str, Option(help="cosine or euclidean.")] = "cosine",
    torchreid: o.Torchreid = None,
    input: o.Input = None,
    as_json: o.Json = False,
) -> None:
    """Find a person in a gallery, or where and when they appear at a site."""
    call("query", printing.matches, **locals())


@command(
    "export runs/market --out bgr255.onnx --input bgr255",
    "export runs/market --out int8.onnx --int8 --data DIR",
    "export runs/market --out arch.svg",
)
def export(
    model: o.Model,
    out: Annotated[Path, Option(help="A name ending in .onnx, .pt2, .py, .json or .svg.")],
    words: o.Words = None,
    input: Annotated[
        InputKind | None, Option(help="The values that the .onnx takes. Default: as its source does.")
    ] = None,
    int8: Annotated[bool, Option("--int8", help="Quantise the .onnx to 8 bits.")] = False,
    data: Annotated[
        Path | None, Option(help="Crops that calibrate --int8, and show what another program's .onnx takes.")
    ] = None,
    torchreid: o.Torchreid = None,
    camera: o.Camera = None,
    time_on: o.TimeOn = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Export a model and check the export against it, or draw it."""
    call("export_model", printing.exported, **locals())


@command("front runs/market --csv front.csv", 'front runs/market --time-on "ssh pi python3" latency.batch=20')
def front(
    run: o.Run,
    words: o.Words = None,
    csv: o.Csv = None,
    overwrite: o.Overwrite = False,
    time_on: o.TimeOn = None,
    as_json: o.Json = False,
) -> None:
    """List the Pareto front of accuracy and latency that a search found."""
    call("front", printing.front, **locals())


@command("derive runs/market --out small.json search.max_latency_ms=0.3")
def derive(
    run: o.Run,
    out: Annotated[Path, Option(help="The .json to write, for `train --arch`.")],
    words: o.Words = None,
    overwrite: o.Overwrite = False,
    time_on: o.TimeOn = None,
    as_json: o.Json = False,
) -> None:
    """Take a search's best network within other limits."""
    call("derive", printing.derived, **locals())


@command("report runs/market --no-images", "report runs/market --embed-images")
def report(
    run: o.Run,
    images: Annotated[bool | None, Option(help="Pictures of people; the run keeps this choice.")] = None,
    embed_images: o.EmbedImages = False,
    as_json: o.Json = False,
) -> None:
    """Rewrite a run's report.html, finished or not."""
    page = reid_nas.write_report(run, images=images, embed_images=embed_images)
    printing.show({"path": str(page)}, dict.values, as_json)


@command("config", "config gpu train.epochs=100", takes_plugins=False)
def config(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="PRESET|FILE|KEY=VALUE",
            help="A preset or a file whose keys to list; then overrides.",
            autocompletion=o.preset_names,
        ),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """List the presets, or the keys and values of one."""
    sources, overrides = o.paths_and_words(words)
    if len(sources) > 1:
        raise typer.BadParameter(f"give one preset or file; '{sources[1]}' is neither that nor key=value.")
    as_text = printing.keys if words else printing.presets
    call("describe_config", as_text, as_json, config=next(iter(sources), None), words=overrides)


@command("bench search --data DIR")
def bench(
    work: Annotated[
        Literal["search", "train", "embed", "evaluate", "rerank"], Argument(help="What to time.")
    ],
    words: o.Words = None,
    data: Annotated[Path | None, Option(help="Default: generated pedestrians.")] = None,
    features: Annotated[Path | None, Option(help="An .npz to rank. Default: drawn for the labels.")] = None,
    rounds: Annotated[int, Option(min=1, help="Timed turns of each contender.")] = 3,
    as_json: o.Json = False,
) -> None:
    """Time reid-nas beside torchreid and plain timm."""
    overrides = o.overrides_of(words)
    from reid_nas.bench import runner

    printing.show(runner.bench(work, data, features, rounds, overrides), printing.benchmark, as_json)
