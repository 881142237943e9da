"""What the keys and presets mean. Run as a script, it writes docs/configuration.md."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from reid_nas.config import Config, StageConfig
from reid_nas.config_files import presets

_INTRODUCTION = """# Configuration

<!-- Generated from reid_nas/spec/config.py by `make docs`. -->

Any setting can be changed on the command line, as in `reid-nas run train.minutes=30`. `reid-nas config`
lists the presets, and `reid-nas config PRESET` the value of every key in one.

A run's settings are the defaults below, then `--config`, then `key=value` overrides from left to right.
Values are YAML. `--config` takes a preset or a file. A file holds only what differs from its `base`;
without one it builds on the preset that the command would have used: `finetune`, `backbone` or `adapt`
for those jobs, `demo` with no data, and otherwise `gpu` if there is a CUDA device and `cpu` if not.
A relative path in a file is looked for beside that file,
and then in the working folder.

```yaml
base: cross_domain
train:
  minutes: 30
```

Each run saves its `config.yaml` with its precision and sizes settled and the space written
out, so `reid-nas run --config RUN/config.yaml --out NEW` repeats it.
"""


def _literals(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{value}`" for value in get_args(annotation)]
    return [value for part in get_args(annotation) for value in _literals(part)]


def as_written(value: Any) -> str:
    """In an override."""
    return value if isinstance(value, str) else json.dumps(value)


def purposes() -> dict[str, str]:
    """Of each preset: its first line."""
    return {
        name: path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
        for name, path in presets().items()
    }


def meaning_of(key: str) -> str:
    section, _, name = key.rpartition(".")
    owner = type(getattr(Config(), section)) if section else Config
    return str(owner.model_fields[name].description)


def _table(title: str, keys: list[str], sections: list[BaseModel]) -> Iterator[str]:
    yield from ("", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|")
    for key in keys:
        field = type(sections[0]).model_fields[key]
        defaults = " / ".join(dict.fromkeys(f"`{as_written(getattr(section, key))}`" for section in sections))
        options = _literals(field.annotation) if field.annotation and "|" not in str(field.annotation) else []
        listed = f" One of {', '.join(options)}." if len(options) > 2 else ""
        yield f"| `{key}` | {defaults} | {field.description}{listed} |"


def reference() -> str:
    lines = [_INTRODUCTION, "| Preset | For |", "|---|---|"]
    lines += (f"| `{name}` | {purpose} |" for name, purpose in purposes().items())
    config, shared = Config(), list(StageConfig.model_fields)
    sections = {name: value for name, value in config if isinstance(value, BaseModel)}
    lines += _table("Top level", [name for name in Config.model_fields if name not in sections], [config])
    for name, section in sections.items():
        if name == "search":
            lines += _table("`search` and `train`, each with its own value", shared, [section, config.train])
        own = [
            key
            for key in type(section).model_fields
            if key not in shared or not isinstance(section, StageConfig)
        ]
        lines += _table(f"`{name}`", own, [section])
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
