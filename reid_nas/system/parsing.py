"""Parse untrusted YAML and JSON into validated, frozen objects, with errors that a person can act on."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from reid_nas.system.errors import InputError, did_you_mean, first_line
from reid_nas.system.files import read_text

MAX_DOCUMENT_BYTES = 1_000_000
MAX_EXPANDED_NODES = 100_000
MAX_DEPTH = 32


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("true and false are not allowed here")
        return value


FrozenT = TypeVar("FrozenT", bound=Frozen)


class _Loader(yaml.SafeLoader):
    """Counts aliases at their expanded size while parsing, and refuses repeated keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._nodes = self._depth = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, before = self.check_event(yaml.AliasEvent), self._nodes
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias whose size is not known yet points into itself.
        self._nodes += self._sizes.get(id(node), MAX_EXPANDED_NODES) if is_alias else 1
        self._sizes.setdefault(id(node), self._nodes - before)
        if self._nodes > MAX_EXPANDED_NODES:
            raise yaml.YAMLError(f"it expands to more than {MAX_EXPANDED_NODES:,} values")
        if isinstance(node, yaml.MappingNode) and not is_alias:
            self._refuse_repeated_keys(node)
        return node

    @staticmethod
    def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)


def _number(loader: _Loader, node: yaml.ScalarNode) -> Any:
    """Construct a number in decimal. YAML 1.1 would read `1:30` as 90 and `010` as 8."""
    if ":" in node.value:
        return node.value
    if node.tag.endswith("float"):
        return loader.construct_yaml_float(node)
    return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)
# YAML 1.1 reads `1e-3` as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str, source: str) -> Any:
    # YAML forbids a tab before a comment or a line's end, where editors leave them unseen.
    text = re.sub(r"(?<![ \t])[ \t]++(?=\r|\n|\Z)", "", text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        start = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}{start}. Correct it.") from None
    except Exception as error:  # PyYAML's scalar constructors raise whatever their parsing raised
        raise InputError(f"{source}: not valid YAML: {first_line(error)}. Correct it.") from None


def parse_json(text: str, source: str, max_bytes: int = MAX_DOCUMENT_BYTES) -> Any:
    """Parse JSON under the same limits as YAML, because a run stores its config as YAML.

    A larger `max_bytes` allows more values.
    """
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid JSON: {first_line(error)}. Is the file complete?") from None
    limit = MAX_EXPANDED_NODES * max(1, max_bytes // MAX_DOCUMENT_BYTES)
    level, count = [content], 0
    for _ in range(MAX_DEPTH):
        count += len(level)
        if count > limit:
            raise InputError(f"{source} has more than the limit of {limit:,} values. Shorten it.")
        level = [child for node in level for child in _children(node)]
    if level:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} deep. Correct it.")
    return content


def _children(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return [*node, *node.values()]
    return node if isinstance(node, list) else []


def read_mapping(path: Path, max_bytes: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    text, source = read_text(path, max_bytes), str(path)
    is_json = path.suffix.lower() == ".json"
    content = parse_json(text, source, max_bytes) if is_json else parse_yaml(text, source)
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold `key: value` pairs, but holds a {type(content).__name__}.")
    return content


def require_version(version: Any, newest: int, source: object) -> None:
    """Refuse a file whose format version is invalid, or newer than this release reads."""
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        raise InputError(f"{source} has no valid format version. Is it a reid-nas file?")
    if version > newest:
        raise InputError(
            f"{source} has format version {version}, from a newer reid-nas; this one reads up to "
            f"version {newest}. Upgrade reid-nas."
        )


def validate(model: type[FrozenT], content: Any, source: str) -> FrozenT:
    """Build a `model` from parsed content, or raise an InputError that names the faulty keys."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for detail in error.errors():
            key, message = _explain(model, detail)
            problems.setdefault(key, message)  # a union reports once for each of its members
        raise InputError(f"{source}: " + " ".join(list(problems.values())[:5])) from None


def _explain(model: type[BaseModel], detail: Mapping[str, Any]) -> tuple[str, str]:
    """Return the dotted key of one of pydantic's errors, and a message for the user."""
    parts: list[str] = []
    section: type[BaseModel] | None = model
    for part in detail["loc"]:
        if isinstance(part, int):
            parts.append(str(part))
        elif section is not None and part in section.model_fields:
            parts.append(part)
            section = _nested_model(section.model_fields[part].annotation)
        elif section is not None and detail["type"] == "extra_forbidden":
            key = ".".join([*parts, part])
            known = [".".join([*parts, name]) for name in section.model_fields]
            return key, f"unknown key '{key}'; {did_you_mean(key, known)}"
    key = ".".join(parts)
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "should").rstrip(".")
    if not isinstance(detail["input"], dict | list | tuple):
        message += f" (got {detail['input']!r:.60})"
    message += "" if message.endswith("?") else "."
    return key, f"{key}: {message}" if key else message


def _nested_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_nested_model, get_args(annotation))), None)
