"""A survey: networks with their measured scores and latencies, and no weights. One JSON object to a line."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from reid_nas.arch import Architecture
from reid_nas.system.files import read_text, shipped_configs, write_text
from reid_nas.system.parsing import Frozen, parse_json, require_version, validate

SURVEY_VERSION = 1
_MAX_BYTES = 20_000_000


class Surveyed(Frozen):
    version: int = SURVEY_VERSION
    val_mAP: float = Field(ge=0, le=1)
    steps: int = Field(ge=1)
    seed: int = 0
    latency: float = Field(gt=0)
    """As a multiple of `market_10min`'s on the same machine."""
    arch: Architecture

    @field_validator("version", mode="before")
    @classmethod
    def _is_not_from_the_future(cls, version: Any) -> Any:
        require_version(version, SURVEY_VERSION, "the survey")
        return version

    @field_validator("arch")
    @classmethod
    def _is_one_network(cls, arch: Architecture) -> Architecture:
        if arch.input is None or arch.choices():
            raise ValueError("it needs its input size, and one candidate in each choice")
        return arch


def read_survey(source: str | None) -> list[Surveyed]:
    if source is None:
        return []
    path = shipped_configs() / "survey.jsonl" if source == "shipped" else Path(source)
    lines = (
        (f"{path}, line {n}", line) for n, line in enumerate(read_text(path, _MAX_BYTES).splitlines(), 1)
    )
    return [validate(Surveyed, parse_json(line, where), where) for where, line in lines if line.strip()]


def write_survey(rows: Iterable[Surveyed], path: Path) -> None:
    lines = (
        row.model_dump(mode="json") | {"arch": row.arch.model_dump(mode="json", exclude_defaults=True)}
        for row in rows
    )
    write_text(path, "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
