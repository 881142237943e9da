"""The commands. Heavy modules are imported inside them, so that `--help` and config errors are instant."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from reid_nas import __version__
from reid_nas.cli import printing

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Work(StrEnum):
    search = "search"
    train = "train"
    embed = "embed"
    evaluate = "evaluate"
    rerank = "rerank"


Words = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Config overrides.")]
Preset = Annotated[
    str | None,
    Option("--config", help="A YAML file, or a preset: demo, cpu, gpu, cross_domain, pretrained, osnet_ain."),
]
Sources = Annotated[
    list[Path] | None, Option("--data", help="A dataset folder or CSV manifest; several are joined.")
]
Targets = Annotated[list[Path] | None, Option("--target", help="A dataset that is only evaluated.")]
Out = Annotated[Path | None, Option("--out", help="The run folder. Default: runs/<dataset>.")]
Model = Annotated[Path, Argument(help="A run folder, a .safetensors or an .onnx.")]
Run = Annotated[Path, Argument(help="A run folder.")]
Torchreid = Annotated[
    str | None, Option(metavar="NAME", help="MODEL is a torchreid checkpoint of this kind.")
]
Metric = Annotated[str, Option(help="cosine or euclidean.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


def _overrides(words: list[str] | None) -> dict[str, Any]:
    from reid_nas.config.loading import parse_overrides

    return parse_overrides(words or ())


def _paths_and_overrides(words: list[str]) -> tuple[list[Path], dict[str, Any]]:
    """For commands that take both in one list. A file's name may hold `=` too."""
    paths = [
        word for word in words if "=" not in word or os.path.exists(word) or os.sep in word.partition("=")[0]
    ]
    return [Path(word) for word in paths], _overrides([word for word in words if word not in paths])


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Architecture search for person re-identification. Try `reid-nas run`: it needs no data."""


@app.command()
def run(
    words: Words = None, config: Preset = None, data: Sources = None, target: Targets = None, out: Out = None
) -> None:
    """Search, train, evaluate and export. With no --data, a demo on generated pedestrians."""
    from reid_nas import api

    printing.metrics(
        api.run(data or (), out=out, config=config, targets=target or (), overrides=_overrides(words))
    )


@app.command()
def search(
    words: Words = None, config: Preset = None, data: Sources = None, target: Targets = None, out: Out = None
) -> None:
    """Search, and stop after arch.json."""
    from reid_nas import api

    printing.search(
        api.search(data or (), out=out, config=config, targets=target or (), overrides=_overrides(words))
    )


@app.command()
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
    from reid_nas import api

    printing.metrics(
        api.train(
            data or (),
            arch=arch,
            inherit=inherit,
            start_from=start_from,
            out=out,
            config=config,
            targets=target or (),
            overrides=_overrides(words),
        )
    )


@app.command()
def evaluate(
    words: Annotated[list[str] | None, Argument(metavar="[MODEL] [KEY=VALUE]...")] = None,
    data: Annotated[Path | None, Option(help="The dataset to score on.")] = None,
    features: Annotated[
        Path | None, Option(help="Score the features in this .npz instead of a model.")
    ] = None,
    metric: Metric = "cosine",
    rerank: Annotated[
        str | None, Option(help="graph or k-reciprocal; shown beside the plain scores.")
    ] = None,
    torchreid: Torchreid = None,
    as_json: Json = False,
) -> None:
    """Score a model, or saved features: CMC, mAP and mINP."""
    from reid_nas import api

    models, overrides = _paths_and_overrides(words or [])
    if len(models) > 1:
        raise typer.BadParameter(f"give one MODEL; '{models[1]}' is neither that nor key=value.")
    model = models[0] if models else None
    result = api.evaluate(
        model, data, features=features, metric=metric, rerank=rerank, torchreid=torchreid, overrides=overrides
    )
    printing.show(result, as_json, printing.evaluation)


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Option(help="A name ending in .onnx, .pt2 or .json.")],
    words: Words = None,
    int8: Annotated[bool, Option("--int8", help="Quantise the ONNX file to 8 bits.")] = False,
    data: Annotated[
        Path | None, Option(help="With --int8, the dataset whose training crops calibrate.")
    ] = None,
) -> None:
    """Export a model, after checking the export against it."""
    from reid_nas import api

    printing.export(api.export_model(model, out, int8=int8, data=data, overrides=_overrides(words)))


@app.command()
def embed(
    model: Model,
    words: Annotated[list[str], Argument(metavar="IMAGES_OR_FOLDERS... [KEY=VALUE]...")],
    out: Annotated[Path, Option(help="The .npz to write, with `paths` and `features`.")],
    batch_size: Annotated[int | None, Option(min=1, help="Default: what suits the device.")] = None,
    torchreid: Torchreid = None,
) -> None:
    """Turn images into features."""
    from reid_nas import api

    images, overrides = _paths_and_overrides(words)
    with api.model_settings(overrides) as settings:
        from reid_nas.pipeline import using

        embedder = api.open_embedder(model, torchreid, settings, overrides)
        count = using.embed(embedder, images, out, batch_size, settings.data.skip_unreadable)
    print(f"Wrote the features of {count:,} images to {out}")


@app.command()
def query(
    model: Model,
    image: Annotated[Path, Argument(help="A crop of the person to find.")],
    gallery: Annotated[Path, Option(help="A folder of crops, or an .npz from `embed`.")],
    words: Words = None,
    top: Annotated[int, Option(min=1, help="How many matches to show.")] = 10,
    sheet: Annotated[Path | None, Option(help="Draw the matches in this .png.")] = None,
    metric: Metric = "cosine",
    torchreid: Torchreid = None,
    as_json: Json = False,
) -> None:
    """Find a person in a gallery."""
    from reid_nas import api

    overrides = {"evaluation.metric": metric} | _overrides(words)
    with api.model_settings(overrides) as settings:
        from reid_nas.pipeline import using

        embedder = api.open_embedder(model, torchreid, settings, overrides)
        result = using.query(
            embedder, image, gallery, top, settings.evaluation.metric, sheet, settings.data.skip_unreadable
        )
    printing.show(result, as_json, printing.matches)


@app.command()
def data(
    location: Annotated[Path, Argument(help="A dataset folder or CSV manifest.")],
    words: Words = None,
    as_json: Json = False,
) -> None:
    """Show what a dataset holds, and what is wrong with it."""
    from reid_nas import api

    with api.model_settings(_overrides(words)) as settings:
        from reid_nas.data.checks import inspect
        from reid_nas.data.discovery import open_dataset

        printing.show(inspect(open_dataset(location, settings.data)), as_json, printing.dataset)


@app.command()
def compare(
    run: Run,
    words: Words = None,
    random: Annotated[int, Option(help="How many random networks.")] = 5,
    seeds: Annotated[int, Option(help="How often each network is trained.")] = 3,
    as_json: Json = False,
) -> None:
    """Train the searched network beside random and hand-designed ones."""
    from reid_nas import api

    result = api.compare_run(run, random=random, seeds=seeds, overrides=_overrides(words))
    printing.show(result, as_json, printing.comparison)


@app.command()
def report(
    run: Run,
    images: Annotated[
        bool | None, Option("--images/--no-images", help="Pictures of people; the run keeps this choice.")
    ] = None,
) -> None:
    """Rewrite a run's report.html, finished or not."""
    from reid_nas import api

    print(api.write_report(run, images=images))


@app.command()
def bench(
    work: Annotated[Work, Argument(help="What to measure.")],
    words: Words = None,
    data: Annotated[Path | None, Option(help="Default: generated pedestrians.")] = None,
    features: Annotated[
        Path | None, Option(help="An .npz to rank; default: features drawn for the labels.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Timed turns of each contender.")] = 3,
    as_json: Json = False,
) -> None:
    """Time reid-nas and torchreid side by side."""
    from reid_nas.config.loading import load_config

    overrides = _overrides(words)
    load_config("cpu", overrides)
    from reid_nas.bench.race import bench

    printing.show(bench(work.value, data, features, rounds, overrides), as_json, printing.benchmark)
