"""The JSON results in a run folder. Scores are fractions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, NotRequired, TypedDict, TypeVar, cast

from pydantic import Field

from reid_nas import migrate
from reid_nas.arch import Architecture
from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text, write_json
from reid_nas.system.parsing import Frozen, parse_json

Result = dict[str, Any]
"""What a public function returns, and `--json` prints."""
HAND_CUT = "hand_cut"
MAP_TOLERANCE = 0.01
"""Two scores that are nearer than this do not show which model is better."""
_MAX_BYTES = 200_000_000


class Identities(Frozen):
    """The people who are held out from a supernet's weights. Each is named `<source's number>/<label>`."""

    logits: tuple[str, ...] = ()
    validation: tuple[str, ...] = ()


class Route(Frozen):
    """One way from the user's models to a result."""

    name: str
    kind: Literal["kept", "fine-tuned", "shrunk", "new"]
    model: int | None = None
    """The number, from 0, of the given model whose weights it begins with."""
    latency_ms: float = 0.0
    is_within_limits: bool = True
    changes: dict[str, Any] = Field(default_factory=dict)
    """The values in which its config departs from the run's, by dotted key."""
    arch: Architecture | None = None
    """The network of its short fits."""
    plan: "Plan | None" = None
    """The limits of its search, if it has one."""


class Plan(Frozen):
    """What a run drew or measured as it began, so that it continues in the same way."""

    version: int = migrate.PLAN_VERSION
    identities: Identities = Identities()
    limits: dict[str, float] | None = None
    """The search's limits, by the name of the cost."""
    latency_scale: float = 1.0
    latency_offset: float = 0.0
    """These two turn a path's estimated latency into milliseconds on the device."""
    timed_elsewhere: bool = False
    """Whether the run has a `--time-on`. The command itself is never read from a file."""
    routes: tuple[Route, ...] = ()
    """With `--from`: each given model as it is, and then the routes that train."""
    folds: tuple[tuple[str, ...], ...] = ()
    """The site's people on whom the routes are compared. Each fold is left out of one short fit of each."""


class Record(TypedDict):
    """`run.json`: the command, the software and the data with which a run began."""

    command: str
    versions: dict[str, str]
    hardware: str
    datasets: list[Result]
    fingerprints: dict[str, str]
    job: NotRequired[str]
    base: NotRequired[str]
    """The preset that the config built on."""
    plugins: NotRequired[list[str]]
    """The plugins' names, for the commands that the report suggests. Nothing imports them from here."""
    models: NotRequired[dict[str, str]]
    """A checksum of each model and plugin that the run depends on, by its key."""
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


class ScoredPath(Cost):
    """One finalist of a search. Its files are named relative to the run folder."""

    name: str
    arch: str
    weights: str
    input: str
    latency_ms: float
    val_mAP: float | None
    val_rank1: float | None


class SearchResult(Length, Cost):
    """`search.json`: what a search chose, and the finalists that it scored."""

    picks: dict[str, str]
    probabilities: dict[str, dict[str, float]]
    near_ties: list[str]
    warnings: list[str]
    limits: dict[str, dict[str, float]]
    paths: NotRequired[list[ScoredPath]]
    winner: NotRequired[str]
    """The name of the path that was chosen."""
    hand_cut: NotRequired[str | None]
    """The name of the space's first path, at its best size within the limits."""
    val_mAP: NotRequired[float | None]
    latency_ms: NotRequired[float]
    speedup_limit_ms: NotRequired[float]
    """The latency at which `search.speedup` is reached."""
    timing: NotRequired[Result]
    """What the latencies are: their `device`, `runtime`, `precision`, `batch` and `threads`."""


class Threshold(TypedDict):
    cosine: float
    true_accept: float
    """The share of matching pairs that reach it."""


class Distributions(TypedDict):
    """Histograms of the cosines of matching and of other pairs, as shares of those pairs."""

    edges: list[float]
    matches: list[float]
    strangers: list[float]


class Metrics(Cost):
    """`metrics.json`: a run's scores and latency. The first dataset's scores also stand at the top level."""

    datasets: dict[str, Result]
    latency_ms: float
    timing: NotRequired[Result]
    """What the latency is: its `device`, `runtime`, `precision`, `batch` and `threads`."""
    train: Length
    validation: NotRequired[Validation]
    warnings: NotRequired[list[str]]
    shortfalls: NotRequired[list[str]]
    """Those of the warnings that name a missed limit, or a lower score than the user's own model has."""
    before: NotRequired[dict[str, Result]]
    """By dataset, the scores of the model that was fine-tuned or adapted."""
    site: NotRequired[Result]
    """An adapted model's `cameras`, `threshold`, `camera_threshold`, and its scores on `held_out` tracks."""
    original: NotRequired[Result]
    """The `latency_ms` and scores of the first given model or the teacher, at its own input size."""
    speedup: NotRequired[float]
    agreement: NotRequired[float | None]
    asked: NotRequired[Result]
    """The `speedup` and `max_latency_ms` that were asked for."""
    verdict: NotRequired[str]
    """What the result is, and how it compares with the original, in a sentence or two."""
    difference: NotRequired[Result | None]
    """The `mAP` above the original's and its `mAP_interval`, on so many `people` of a `dataset`."""
    starts: NotRequired[list[Result]]
    """Each route's `name`, `score` in the short fits and `latency_ms`, and whether it was `chosen`."""


class Queries(TypedDict):
    """`queries.json`: the details of the first dataset's ranking, which the report shows."""

    dataset: str
    cmc: list[float]
    cameras: dict[str, dict[str, float]]
    best: list[Result]
    worst: list[Result]
    cosines: NotRequired[Distributions]


class Comparison(TypedDict):
    """`compare.json`: the searched network beside its baselines."""

    searched: list[Result]
    random: list[Result]
    plain: list[Result]
    baselines: list[Result]
    dataset: str
    budget: dict[str, float]
    rank_correlation: float | None
    verdict: str
    left_out: NotRequired[dict[str, str]]
    rows: NotRequired[list[Result]]


T = TypeVar("T", bound=Mapping[str, object])


@dataclass(frozen=True)
class ResultFile(Generic[T]):
    """Writes and reads one of these JSON files, with its version."""

    path: Path
    kind: type[T]

    def exists(self) -> bool:
        return self.path.exists()

    def write(self, content: T) -> T:
        versioned = {"version": migrate.RESULTS_VERSION, **content}
        write_json(self.path, versioned)
        return cast(T, versioned)

    def read(self) -> T | None:
        """Return the content, or None if the run has not come that far."""
        content = read_json(self.path) if self.exists() else None
        if content is not None:
            migrate.version_of(content, migrate.RESULTS_VERSION, self.path)
            if missing := sorted(cast(Any, self.kind).__required_keys__ - content.keys()):
                raise InputError(f"{self.path} lacks '{missing[0]}'. Restore the file, or start a new run.")
        return cast(
            T, migrate.search_result(content, self.path.parent) if self.kind is SearchResult else content
        )


def read_json(path: Path) -> dict[str, Any]:
    content = parse_json(read_text(path, _MAX_BYTES), str(path), _MAX_BYTES)
    return content if isinstance(content, dict) else {}


def is_within(costs: Mapping[str, Any], limits: Mapping[str, float]) -> bool:
    return all(costs[key] <= limit for key, limit in limits.items())


def best_scored(paths: Sequence[ScoredPath], limits: Mapping[str, float]) -> ScoredPath | None:
    """Return the path with the best validation score within the limits. `run` and `derive` both choose so.

    Of equal scores the faster path wins, as on the Pareto front. Without scores, the first one does.
    """
    within = [path for path in paths if is_within(path, limits)]
    scored = [path for path in within if path["val_mAP"] is not None]
    return max(
        scored, key=lambda path: (path["val_mAP"], -path["latency_ms"]), default=next(iter(within), None)
    )


def front_of(paths: Sequence[ScoredPath]) -> list[ScoredPath]:
    """Return the Pareto front: by rising latency, each path that scores above all the faster ones."""
    front: list[ScoredPath] = []
    for path in sorted(paths, key=lambda path: (path["latency_ms"], -(path["val_mAP"] or 0))):
        if path["val_mAP"] is not None and (not front or path["val_mAP"] > (front[-1]["val_mAP"] or 0)):
            front.append(path)
    return front


def describe_timing(timing: Mapping[str, Any] | None) -> str:
    """Say what a latency is, as in "16 images in int8 on 4 threads, ONNX Runtime 1.20.0, AMD EPYC"."""
    if timing is None:  # earlier versions could time nothing else
        return "1 image in fp32 on 1 thread, ONNX Runtime"
    images, threads = timing["batch"], timing["threads"]
    return (
        f"{images} image{'s' * (images != 1)} in {timing['precision']} "
        f"on {threads} thread{'s' * (threads != 1)}, {timing['runtime']}, {timing['device']}"
    )
