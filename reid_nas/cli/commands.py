"""The list of commands. Each imports its heavy modules itself, so that `--help` is instant."""

from typing import Annotated

import typer
from typer import Option

from reid_nas import __version__
from reid_nas.cli import bench, crops, datasets, export, footage, inference, runs, settings, training
from reid_nas.cli.help import Command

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
) -> None:
    """Architecture search for person re-identification. Try `reid-nas run`: it needs no data."""


for command in (
    *(training.run, training.search, training.train, datasets.data, crops.crops, footage.adapt, footage.link),
    *(inference.evaluate, inference.embed, footage.query, export.export),
    *(runs.front, runs.derive, runs.runs, runs.compare, runs.report, settings.config, bench.bench),
):
    app.command(cls=Command)(command)
