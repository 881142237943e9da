"""Builds a config from layers of values by dotted key: the defaults, a preset, a file, and overrides."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import yaml
from pydantic import BaseModel

from reid_nas import migrate
from reid_nas.config import LENGTH_KEYS, Config
from reid_nas.system.errors import InputError, did_you_mean
from reid_nas.system.files import PathLike, shipped_configs, write_text
from reid_nas.system.parsing import parse_yaml, read_mapping, validate

Overrides = Mapping[str, Any]
"""Values by dotted key, in the order in which they were given."""
_SECTIONS = [name for name, field in Config.model_fields.items() if isinstance(field.default, BaseModel)]
_PATH_KEYS = (
    *("data.sources", "data.targets", "starts.models"),
    *("loss.teacher", "train.inherit", "train.start_from"),
)
_NAME_OR_PATH_KEYS = ("model.space", "model.weights", "train.arch")
log = logging.getLogger("reid_nas")


class Request(NamedTuple):
    """What a user asked for: a preset, and values that depart from it."""

    preset: str | None
    values: dict[str, Any]
    """Those of their own file, and then the overrides."""

    def value(self, key: str) -> Any:
        """Return the value that the user or their preset gives to a key, if any."""
        return self.values.get(key, _preset_values(self.preset).get(key) if self.preset else None)

    @property
    def is_complete(self) -> bool:
        """Whether it has every setting, as a run's own config file does."""
        return self.values.keys() >= flattened(Config()).keys() - {"version", "starts.shared_keys"}

    def config(self, default_preset: str = "cpu", source: str = "Config") -> Config:
        """Build the config. A complete request owes nothing to a preset."""
        preset = {} if self.is_complete else _preset_values(self.preset or default_preset)
        return override(Config(), preset, self.values, source=source)


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_configs().glob("*.yaml"))}


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.strip()):
            raise InputError(
                f"'{word}' is not an override. Write key=value, as in train.minutes=8, or --data DIR."
            )
        overrides.pop(key.strip(), None)  # a repeated key takes its later place
        overrides[key.strip()] = parse_yaml(text, f"The value of {key}")
    return overrides


def read_request(source: PathLike | None, overrides: Overrides | None = None) -> Request:
    """Read what a user asks for. `source` is a preset's name, or a file that builds on its `base`."""
    name, own = source and os.fspath(source), dotted(overrides or {})
    if not name or name in presets():
        return Request(name or None, own)
    if not os.path.exists(name):
        raise InputError(f"'{name}' is neither a config file nor a preset; {did_you_mean(name, presets())}")
    values = _read_values(Path(name), warns=True)
    if (base := values.pop("base", None)) is not None and str(base) not in presets():
        raise InputError(f"{name}: base names no preset; {did_you_mean(str(base), presets())}")
    anchored = {key: _anchored(key, value, Path(name).parent) for key, value in values.items()}
    request = Request(base, {key: value for key, value in anchored.items() if key not in own} | own)
    request.config(source=f"Config '{name}'")
    return request


def load_config(source: PathLike | None = None, overrides: Overrides | None = None) -> Config:
    return read_request(source, overrides).config()


def read_stored_config(path: Path, warns: bool = False) -> Config:
    return override(Config(), _read_values(path, warns), source=str(path))


def _read_values(path: Path, warns: bool) -> dict[str, Any]:
    values, lost = migrate.config(dotted(read_mapping(path)), path)
    if lost and warns:
        log.warning(
            f"{path}: these settings are of an earlier release, and have no effect: {', '.join(lost)}"
        )
    return values


def override(config: Config, *layers: Overrides, source: str = "Config") -> Config:
    """Return the config with these layers of values on top, and validate it."""
    content = config.model_dump()
    for key, value in (item for layer in layers for item in dotted(layer).items()):
        section, _, name = key.partition(".")
        if section not in _SECTIONS or not name:
            content[key] = value
        elif isinstance(content[section], dict):
            if name in LENGTH_KEYS and section in ("search", "train") and value is not None:
                content[section] |= dict.fromkeys(LENGTH_KEYS)
            content[section][name] = value
    migrate.version_of(content, migrate.CONFIG_VERSION, source)
    return validate(Config, content | {"version": migrate.CONFIG_VERSION}, source)


def dotted(content: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the values by dotted key, with any `Path` as a string."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    values: dict[str, Any] = {}
    for key, value in content.items():
        if key in _SECTIONS and isinstance(value, Mapping | None):  # None has every line commented out
            values |= {f"{key}.{name}": plain(one) for name, one in (value or {}).items()}
        else:
            values[str(key)] = plain(value)
    return values


def flattened(config: Config) -> dict[str, Any]:
    return dotted(config.model_dump(mode="json"))


def _preset_values(name: str) -> dict[str, Any]:
    values = dotted(read_mapping(presets()[name]))
    base = values.pop("base", None)
    return {k: v for k, v in _preset_values(base).items() if k not in values} | values if base else values


def _anchored(key: str, value: Any, folder: Path) -> Any:
    """Make a path relative to the config file's `folder` if it exists there, and leave it otherwise."""
    if key in _PATH_KEYS and isinstance(value, list):
        return [_anchored(key, one, folder) for one in value]
    names = {"hub", "none", *(path.stem for path in shipped_configs().glob("*/*"))}
    is_path = isinstance(value, str) and (
        key in _PATH_KEYS or (key in _NAME_OR_PATH_KEYS and value not in names)
    )
    files = (value, value.rpartition("#")[0]) if is_path else ()  # a model may be given as FILE#NAME
    return str(folder / value) if any(file and os.path.exists(folder / file) for file in files) else value


def save_config(config: Config, path: Path) -> None:
    content = config.model_dump(mode="json")
    write_text(path, yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True))


def describe_config(config: PathLike = "cpu", *, overrides: Overrides | None = None) -> dict[str, Any]:
    """List the presets, and every config key with its value.

    Args:
        config: A preset's name or a YAML file.
        overrides: Config values by dotted key, which take the place of its own.

    Returns:
        `presets`, with what each is for, and `keys`, each with its `value` and `meaning`.
    """
    purposes = {name: path.read_text("utf-8").splitlines()[0][2:] for name, path in presets().items()}
    values = flattened(load_config(config, overrides))
    return {"presets": purposes, "keys": {k: {"value": v, "meaning": _meaning(k)} for k, v in values.items()}}


def _meaning(key: str) -> str:
    section, _, name = key.rpartition(".")
    fields = type(getattr(Config(), section)).model_fields if section else Config.model_fields
    if name not in fields:
        return f"The search's own value of `train.{name}`."
    options = (
        list(get_args(fields[name].annotation)) if get_origin(fields[name].annotation) is Literal else []
    )
    listed = f" One of {', '.join(f'`{option}`' for option in options)}." if len(options) > 2 else ""
    return f"{fields[name].description}{listed}"


def as_written(value: Any) -> str:
    """Return a value as it is written in an override."""
    return value if isinstance(value, str) else json.dumps(value)


def reference() -> Iterator[str]:
    """Yield the lines of docs/configuration.md, which `make docs` writes."""
    described = describe_config()
    yield from ("# Presets and keys", "", "<!-- Generated from reid_nas/config.py by `make docs`. -->", "")
    yield from ("| Preset | For |", "|---|---|")
    yield from (f"| `{name}` | {purpose} |" for name, purpose in described["presets"].items())
    yield from ("", "These are the values in the preset `cpu`. `reid-nas config NAME` shows another's.")
    yield from ("", "| Key | Value | Meaning |", "|---|---|---|")
    for key, about in described["keys"].items():
        yield f"| `{key}` | `{as_written(about['value'])}` | {about['meaning']} |"


if __name__ == "__main__":
    print(*reference(), sep="\n")
