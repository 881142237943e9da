"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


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
        metavar="[KEY=VALUE]...",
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
    list[Path] | None, Option("--data", help="A dataset folder or CSV manifest; several are joined.")
]
Targets = Annotated[list[Path] | None, Option("--target", help="A dataset that is only evaluated.")]
Out = Annotated[Path | None, Option("--out", help="The run folder. Default: runs/<dataset>.")]
Model = Annotated[Path, Argument(help="A run folder, a .safetensors or an .onnx.")]
Run = Annotated[Path, Argument(help="A run folder.")]
Torchreid = Annotated[
    str | None, Option(metavar="NAME", help="MODEL is a torchreid checkpoint of this kind.")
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
    from reid_nas.config_files import parse_overrides

    return parse_overrides(words or ())


def paths_and_overrides(words: list[str]) -> tuple[list[Path], dict[str, Any]]:
    """For commands that take both in one list. A file's name may hold `=` too."""
    paths = [
        word for word in words if "=" not in word or os.path.exists(word) or os.sep in word.partition("=")[0]
    ]
    return [Path(word) for word in paths], overrides_of([word for word in words if word not in paths])
