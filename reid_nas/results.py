"""The JSON results in a run folder. Scores are fractions."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NotRequired, TypedDict, TypeVar, cast

from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text, write_json
from reid_nas.system.parsing import parse_json, require_version

RESULTS_VERSION = 1
Result = dict[str, Any]
"""What a public function returns, and `--json` prints."""
_MAX_BYTES = 200_000_000


class Record(TypedDict):
    command: str
    versions: dict[str, str]
    hardware: str
    datasets: list[Result]
    fingerprints: dict[str, str]
    preset: NotRequired[str]
    """The one that the hardware chose, where the command named none."""
    warnings: NotRequired[list[str]]


class Length(TypedDict):
    steps: int
    epochs: float
    seconds: float


class Cost(TypedDict):
    params: int
    macs: int


class Validation(TypedDict):
    mAP: float
    rank1: float


class SearchResult(Length, Cost):
    picks: dict[str, str]
    probabilities: dict[str, dict[str, float]]
    near_ties: list[str]
    warnings: list[str]
    limits: dict[str, dict[str, float]]
    held_out: NotRequired[dict[str, float]]
    winner: NotRequired[str]
    """This and the rest are of a search by trials."""
    val_mAP: NotRequired[float]
    latency_ms: NotRequired[float]
    trials: NotRequired[int]


class Threshold(TypedDict):
    cosine: float
    true_accept: float
    """The share of matching pairs that reach it."""


class Distributions(TypedDict):
    """The shares of pairs whose cosine lies between each two edges."""

    edges: list[float]
    matches: list[float]
    strangers: list[float]


class Metrics(Cost):
    """The first dataset's scores also stand at the top level."""

    datasets: dict[str, Result]
    latency_ms: float
    train: Length
    validation: NotRequired[Validation]
    warnings: NotRequired[list[str]]
    before: NotRequired[dict[str, Result]]
    """By dataset, the scores of the model that was fine-tuned or adapted."""
    site: NotRequired[Result]
    """An adapted model's `cameras`, `threshold` and `camera_threshold`."""


class Queries(TypedDict):
    dataset: str
    cmc: list[float]
    cameras: dict[str, dict[str, float]]
    best: list[Result]
    worst: list[Result]
    cosines: NotRequired[Distributions]


class TrialResult(Length):
    """With the scores of the test split, in a comparison."""

    name: str
    seed: int
    mAP: NotRequired[float]
    rank1: NotRequired[float]
    validation: NotRequired[Validation]


class Comparison(TypedDict):
    searched: list[Result]
    random: list[Result]
    plain: list[Result]
    baselines: list[Result]
    dataset: str
    budget: dict[str, float]
    rank_correlation: float | None
    verdict: str
    left_out: NotRequired[dict[str, str]]


T = TypeVar("T", bound=Mapping[str, object])


@dataclass(frozen=True)
class ResultFile(Generic[T]):
    path: Path
    kind: type[T]

    def exists(self) -> bool:
        return self.path.exists()

    def write(self, content: T) -> T:
        versioned = {"version": RESULTS_VERSION, **content}
        write_json(self.path, versioned)
        return cast(T, versioned)

    def read(self) -> T | None:
        """None if the run has not come that far."""
        if not self.exists():
            return None
        content = read_json(self.path)
        require_version(content.get("version"), RESULTS_VERSION, self.path)
        if missing := sorted(cast(Any, self.kind).__required_keys__ - content.keys()):
            raise InputError(f"{self.path} lacks '{missing[0]}'. Restore the file, or start a new run.")
        return cast(T, content)


def read_json(path: Path) -> dict[str, Any]:
    content = parse_json(read_text(path, _MAX_BYTES), str(path), _MAX_BYTES)
    return content if isinstance(content, dict) else {}
