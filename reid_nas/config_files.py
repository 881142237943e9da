"""A config is the defaults, then a preset or file, then overrides."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from reid_nas.config import CONFIG_VERSION, LENGTH_KEYS, Config
from reid_nas.system.errors import InputError, did_you_mean
from reid_nas.system.files import PathLike, shipped_configs, write_text
from reid_nas.system.parsing import MAX_DEPTH, parse_yaml, read_mapping, require_version, validate

_PATH_KEYS = (
    *("data.sources", "data.targets", "model.space", "model.weights", "loss.teacher", "search.survey"),
    *("train.arch", "train.inherit", "train.start_from"),
)
_SINCE_VERSION_1 = {
    "data.validation": 0,
    "search.validate_every": 0,
    "train.validate_every": 0,
    "search.strategy": "supernet",
}
"""The later keys, at the values under which a file of version 1 means what it did."""
Overrides = Mapping[str, Any]
"""Values by dotted key, in the order in which they were given."""


def presets(version: int = CONFIG_VERSION) -> dict[str, Path]:
    folders = shipped_configs(), shipped_configs() / f"version_{version}"
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"'{word}' is not an override. Write key=value, as in train.minutes=8.")
        overrides.pop(key.strip(), None)  # a repeated key takes its later place
        overrides[key.strip()] = parse_yaml(text, f"The value of {key}")
    return overrides


def load_config(
    source: PathLike,
    overrides: Overrides | None = None,
    default_preset: str = "cpu",
    version: int = CONFIG_VERSION,
) -> Config:
    """`source` is a preset's name or a file. A file builds on its `base`, or else on `default_preset`.

    A preset is as it was in `version`, so that the command which began a run also continues it.
    """
    content = Config().model_dump()
    for layer in _layers(os.fspath(source), default_preset, version):
        _merge(content, layer)
    return _overridden(content, overrides or {}, f"Config '{source}'")


def keys_given(source: PathLike | None, overrides: Overrides, default_preset: str) -> list[str]:
    """The keys of `overrides`, and those by which a config file departs from the preset that it builds on."""
    named: dict[str, Any] = {name: {} for name, section in Config() if isinstance(section, BaseModel)}
    _merge(named, overrides)
    keys = [
        f"{name}.{key}" for name, section in named.items() if isinstance(section, dict) for key in section
    ]
    keys += [name for name, value in named.items() if not isinstance(value, dict)]
    if source is not None and os.fspath(source) not in presets():
        base = flattened(load_config(read_mapping(Path(source)).get("base") or default_preset))
        own = flattened(load_config(source, {}, default_preset))
        keys += [key for key, value in own.items() if value not in (base[key], None)]
    return list(dict.fromkeys(keys))


def sets_input_size(source: PathLike) -> bool:
    content: dict[str, Any] = {"data": {}}
    for layer in _layers(os.fspath(source), "cpu"):
        _merge(content, layer)
    return "height" in content["data"] or "width" in content["data"]


def override(config: Config, overrides: Overrides) -> Config:
    return _overridden(config.model_dump(), overrides, "Config")


def _overridden(content: dict[str, Any], overrides: Overrides, source: str) -> Config:
    _merge(content, overrides)
    require_version(content["version"], CONFIG_VERSION, source)
    return validate(Config, content | {"version": CONFIG_VERSION}, source)


def _layers(source: str, default_preset: str, version: int = CONFIG_VERSION) -> Iterator[dict[str, Any]]:
    shipped = presets(version)
    if source not in shipped and not os.path.exists(source):
        raise InputError(f"'{source}' is neither a config file nor a preset; {did_you_mean(source, shipped)}")
    path = shipped.get(source, Path(source))
    content = read_mapping(path)
    base = content.pop("base", None if source in shipped else default_preset)
    if base is not None:
        if str(base) not in shipped:
            raise InputError(f"{path}: base names no preset; {did_you_mean(str(base), shipped)}")
        yield from _layers(base, default_preset, 1 if content.get("version") == 1 else version)
    if content.get("version") == 1:
        yield _SINCE_VERSION_1
    yield content if source in shipped else _anchored(content, path.parent)


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """A path in a config file means what lies beside the file; failing that, in the working folder."""
    if key in _PATH_KEYS and isinstance(value, list):
        return [_anchored(one, folder, key) if isinstance(one, str) else one for one in value]
    if key in _PATH_KEYS and isinstance(value, str):
        names = {"hub", "none", "auto", "shipped", *(path.stem for path in shipped_configs().glob("*/*"))}
        is_name = value in names and key.startswith(("model.", "train.arch", "search.survey"))
        return str(folder / value) if value and not is_name and os.path.exists(folder / value) else value
    if isinstance(value, dict) and "." not in key:
        return {name: _anchored(one, folder, f"{key}.{name}".lstrip(".")) for name, one in value.items()}
    return value


def _as_text(value: Any) -> Any:
    """From Python, a path may come as a `Path`."""
    if isinstance(value, list | tuple):
        return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _merge(content: dict[str, Any], layer: Mapping[Any, Any], is_top: bool = True) -> None:
    for dotted, value in layer.items():
        key, *deeper = str(dotted).split(".", MAX_DEPTH)
        for part in reversed(deeper):
            value = {part: value}
        is_section = isinstance(content.get(key), dict) and (is_top or bool(deeper))
        if is_section and isinstance(value, Mapping):
            _merge(content[key], value, is_top=False)
        elif not (is_section and value is None):  # a section with every line commented out
            if key in LENGTH_KEYS and key in content and value is not None:
                content |= dict.fromkeys(LENGTH_KEYS)
            content[key] = _as_text(value)


def save_config(config: Config, path: Path) -> None:
    content = config.model_dump(mode="json")
    write_text(path, yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True))


def flattened(config: Config) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, section in config.model_dump(mode="json").items():
        values |= (
            {f"{name}.{k}": v for k, v in section.items()} if isinstance(section, dict) else {name: section}
        )
    return values
