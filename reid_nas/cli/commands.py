"""The list of commands. Each imports its heavy modules itself, so that `--help` is instant."""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

from reid_nas import __version__
from reid_nas.cli import bench, crops, datasets, export, footage, inference, runs, settings, training

_PLUGIN = "Import your own operations first."

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
    # It is only listed here: `import_plugins` has taken it from wherever it stood.
    plugin: Annotated[str | None, Option(metavar="MODULE|FILE", help=_PLUGIN)] = None,
) -> None:
    """Architecture search for person re-identification. Try `reid-nas run`: it needs no data."""


def _add(command: Callable[..., None], *examples: str, takes_plugins: bool = True) -> None:
    lines = "\n".join(f"reid-nas {command.__name__} {example}".rstrip() for example in examples)
    plugin = f"--plugin MODULE|FILE  {_PLUGIN}\n\n" if takes_plugins else ""
    app.command(epilog=f"{plugin}\b\nExamples:\n{lines}")(command)  # \b keeps the lines as they are


_add(
    training.run,
    "--data Market-1501-v15.09.15 --out runs/market",
    "--data people.csv --config cross_domain train.minutes=30",
)
_add(training.search, "--data DIR search.minutes=20 search.max_latency_ms=0.5")
_add(
    training.train,
    "--data DIR --arch market_10min train.epochs=18",
    "--data DIR --backbone resnet18.a1_in1k",
    "--data DIR --from runs/market",
)
_add(
    training.compress,
    "osnet_x0_25_msmt17.pth --data crops --speedup 3 --out runs/quick",
    "theirs.onnx --input bgr255 --data people.csv search.max_latency_ms=1",
)
_add(datasets.data, "people.csv", takes_plugins=False)
_add(crops.crops, "door.mp4 --tracks door.txt --out site", "demo --out site", takes_plugins=False)
_add(footage.adapt, "runs/market --data site --out runs/site")
_add(footage.link, "runs/site --data site --out people.csv")
_add(inference.evaluate, "runs/market --data DIR --rerank graph", "--features features.npz --json")
_add(inference.embed, "runs/market crops --out gallery.npz")
_add(footage.query, "runs/market person.jpg --gallery gallery.npz --sheet matches.png")
_add(
    export.export,
    "runs/market --out bgr255.onnx --input bgr255",
    "runs/market --out int8.onnx --int8 --data DIR",
)
_add(runs.front, "runs/market --csv front.csv", takes_plugins=False)
_add(runs.derive, "runs/market --out small.json search.max_latency_ms=0.3")
_add(runs.runs, "runs/first runs/second --csv table.csv", takes_plugins=False)
_add(runs.compare, "runs/market --random 5 --seeds 3 train.steps=1000")
_add(runs.report, "runs/market --no-images", "runs/market --embed-images")
_add(settings.config, "", "gpu train.epochs=100", takes_plugins=False)
_add(bench.bench, "search --data DIR")
