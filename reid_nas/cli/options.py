"""Declares the arguments that commands share. The config is imported only on use, so `--help` is fast."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Option

import reid_nas
from reid_nas.preprocessing import InputKind
from reid_nas.system.errors import InputError


def preset_names() -> list[str]:
    return list(reid_nas.describe_config()["presets"])


def _key_names() -> list[str]:
    return [f"{key}=" for key in reid_nas.describe_config()["keys"]]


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
        metavar="PRESET|FILE", help="A preset (see `reid-nas config`) or a file.", autocompletion=preset_names
    ),
]
Sources = Annotated[
    list[Path] | None,
    Option(metavar="DIR|F.csv", help="A dataset folder or CSV manifest; several are joined."),
]
Targets = Annotated[
    list[Path] | None, Option("--target", metavar="DIR|F.csv", help="A dataset that is only evaluated.")
]
Site = Annotated[Path, Option(help="A folder from `crops`, or a CSV manifest.")]
Out = Annotated[Path | None, Option(help="The run folder. Default: runs/<dataset>.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A run, a .safetensors, a checkpoint or any .onnx.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Torchreid = Annotated[
    str | None, Option(metavar="NAME", help="The kind of checkpoint, where its weights fit several.")
]
Input = Annotated[
    InputKind | None,
    Option(help="The values that another program's .onnx takes. Default: found from the crops."),
]
Speedup = Annotated[float | None, Option(help="How many times as fast as your model the result must be.")]
TimeOn = Annotated[
    str | None,
    Option(metavar="COMMAND", help='Time on the device where this starts Python, as in "ssh pi python3".'),
]
Camera = Annotated[
    str | None, Option(metavar="NAME", help="With an adapted MODEL, the camera that the crops come from.")
]
Threshold = Annotated[
    float | None, Option(help="The least cosine that counts as one person. Default: set from the data.")
]
Csv = Annotated[Path | None, Option(help="Also write the table to this .csv.")]
EmbedImages = Annotated[
    bool, Option("--embed-images", help="Put the pictures into the page, and not in a folder beside it.")
]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace a file that this command did not write, or that was edited since."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


def overrides_of(words: list[str] | None) -> dict[str, Any]:
    """Parse `key=value` words. A mistyped one is refused here, before torch takes seconds to load."""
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


def paths_and_words(words: list[str] | None) -> tuple[list[Path], list[str]]:
    """Split a list of words into paths and overrides. A file's name may hold `=` too."""
    words = words or []
    paths = [
        word for word in words if "=" not in word or os.path.exists(word) or os.sep in word.partition("=")[0]
    ]
    return [Path(word) for word in paths], [word for word in words if word not in paths]
