"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Option

from reid_nas.preprocessing import InputKind
from reid_nas.system.errors import InputError


def preset_names() -> list[str]:
    from reid_nas.config_files import presets

    return list(presets())


def _key_names() -> list[str]:
    from reid_nas.config import Config
    from reid_nas.config_files import flattened

    return [f"{key}=" for key in flattened(Config())]


Words = Annotated[
    list[str] | None,
    Argument(
        metavar="KEY=VALUE",
        help="Config overrides; `reid-nas config cpu` lists the keys.",
        autocompletion=_key_names,
    ),
]
Preset = Annotated[
    str | None,
    Option(
        "--config",
        metavar="PRESET|FILE",
        help="A YAML file, or a preset that `reid-nas config` lists.",
        autocompletion=preset_names,
    ),
]
Sources = Annotated[
    list[Path] | None,
    Option("--data", metavar="DIR|F.csv", help="A dataset folder or CSV manifest; several are joined."),
]
Targets = Annotated[
    list[Path] | None, Option("--target", metavar="DIR|F.csv", help="A dataset that is only evaluated.")
]
Out = Annotated[Path | None, Option("--out", help="The run folder. Default: runs/<dataset>.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A run, a .safetensors, a checkpoint or any .onnx.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Torchreid = Annotated[
    str | None, Option(metavar="NAME", help="The kind of checkpoint, where its weights fit several.")
]
Input = Annotated[
    InputKind | None, Option(help="What another program's .onnx takes. Default: normalised, as boxmot's do.")
]
Camera = Annotated[
    str | None, Option(metavar="NAME", help="With an adapted MODEL, the camera that the crops come from.")
]
Metric = Annotated[str, Option(help="cosine or euclidean.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a file that is not this command's own untouched output.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


def overrides_of(words: list[str] | None) -> dict[str, Any]:
    """A mistyped key or value is refused here, before torch takes seconds to load."""
    from reid_nas.config_files import load_config, parse_overrides

    overrides = parse_overrides(words or ())
    try:
        load_config("cpu", overrides)
    except InputError as error:
        # A `value_error` may be a clash between keys, which depends on the preset. The job judges those.
        cause = error.__context__
        if isinstance(cause, ValidationError) and any(one["type"] != "value_error" for one in cause.errors()):
            raise
    return overrides


def paths_and_overrides(words: list[str]) -> tuple[list[Path], dict[str, Any]]:
    """For commands that take both in one list. A file's name may hold `=` too."""
    paths = [
        word for word in words if "=" not in word or os.path.exists(word) or os.sep in word.partition("=")[0]
    ]
    return [Path(word) for word in paths], overrides_of([word for word in words if word not in paths])
