"""The record of a search by trials. Each round is written before it starts, and again as it ends."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict


class Entry(TypedDict):
    name: str
    origin: str
    """`survey`, `change`, `random`, or `supernet's path`; `supernet` for the supernet itself."""
    arch: dict[str, Any]
    costs: dict[str, float]
    val_mAP: NotRequired[float]
    val_rank1: NotRequired[float]
    error: NotRequired[str]


class Round(TypedDict):
    entries: list[Entry]
    seconds: float
    finished: bool


class Rounds(TypedDict):
    trial_steps: int
    supernet: bool
    rounds: list[Round]
    timed: list[dict[str, Any]]
    """Every network whose latency was measured, those that proved too slow as well."""


def are_within(costs: Mapping[str, float], limits: Mapping[str, float]) -> bool:
    return all(costs[key] <= limit for key, limit in limits.items())


def scored(record: Rounds) -> list[Entry]:
    """The trials that ended well. A supernet's score is not that of a network, so it is not among them."""
    entries = (entry for one in record["rounds"] for entry in one["entries"])
    return [entry for entry in entries if "val_mAP" in entry and entry["origin"] != "supernet"]


def best_within(record: Rounds, limits: Mapping[str, float]) -> Entry | None:
    within = [entry for entry in scored(record) if are_within(entry["costs"], limits)]
    return max(within, key=lambda entry: (entry["val_mAP"], -entry["costs"]["latency_ms"]), default=None)


def front_of(record: Rounds) -> list[Entry]:
    """By rising latency, each trial that scores above all the quicker ones."""
    front: list[Entry] = []
    for entry in sorted(scored(record), key=lambda entry: (entry["costs"]["latency_ms"], -entry["val_mAP"])):
        if not front or entry["val_mAP"] > front[-1]["val_mAP"]:
            front.append(entry)
    return front
