"""The command that lists presets and config keys."""

from typing import Annotated

import typer
from typer import Argument

import reid_nas
from reid_nas.cli.options import Json, paths_and_overrides, preset_names
from reid_nas.cli.printing import Result, say, show


def config(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[PRESET|FILE] [KEY=VALUE]...",
            help="Whose keys to list; then config overrides.",
            autocompletion=preset_names,
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the presets, or the keys and values of one."""
    sources, overrides = paths_and_overrides(words or [])
    if len(sources) > 1:
        raise typer.BadParameter(f"give one preset or file; '{sources[1]}' is neither that nor key=value.")
    result = reid_nas.describe_config(sources[0] if sources else "cpu", overrides=overrides)
    show(result, as_json, print_keys if words else print_presets)


def print_presets(result: Result) -> None:
    width = max(map(len, result["presets"]))
    for name, purpose in result["presets"].items():
        say(f"{name:<{width}}  {purpose}")
    say("\n`reid-nas config PRESET` lists its keys, with their values and meanings.")


def print_keys(result: Result) -> None:
    from reid_nas.config_files import as_written

    for key, about in result["keys"].items():
        say(f"{key + '=' + as_written(about['value']):<36}  {about['meaning']}")
