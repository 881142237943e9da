"""Prepares the report's account of a search: how each choice went, and how the candidate networks scored."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

from reid_nas.arch import KEEP, SKIP, Architecture, load_architecture
from reid_nas.report.charts import Curve
from reid_nas.results import Result, ScoredPath
from reid_nas.run_folder import Curves, RunFolder

MEANINGS = {
    "centre": "replaces the mean of each channel by the usual one, which removes a colour cast",
    "instance": "is an instance norm, which also evens out the contrast of each channel",
    "switch": "has a gate that reads each image, and decides which of several experts handle it",
    "channel": "is channel attention, which weighs whole channels",
    "self_attention": "lets each position of the image gather from all the others",
    "max": "pools each row of the image by its strongest response",
    "attention": "pools the image by learnt weights",
    "skip": "leaves the operation or the block out",
}
"""What the candidates do, where their names do not say it."""


class Choice(NamedTuple):
    """Describes one choice of a search, such as the norm of a cell."""

    name: str
    curves: Curves
    """Each candidate's probability, by step."""
    pick: str | None
    is_near_tie: bool
    is_inactive: bool

    @property
    def final(self) -> dict[str, float]:
        """Return each candidate's last probability."""
        return {name: list(curve.values())[-1] for name, curve in self.curves.items()}


def choices_of(curves: Curves, search: Result, space: Architecture | None = None) -> list[Choice]:
    """Return the choices whose probabilities the search learnt. `search` is empty while it is unfinished."""
    picks = search.get("picks", {})
    inactive = [name for name in space.choices() if space.is_inactive(name, picks)] if space else []
    return [
        Choice(name, candidates, picks.get(name), name in search.get("near_ties", ()), name in inactive)
        for name, candidates in _grouped(curves, "choice/").items()
    ]


def scored_candidates(run: RunFolder, search: Result) -> list[Any]:
    """Return the networks that the search scored, best first, with their `cells` and their `parts`."""
    scored = [path for path in search.get("paths", ()) if path["val_mAP"] is not None]
    candidates = []
    for path in sorted(scored, key=lambda path: (-path["val_mAP"], path["latency_ms"])):
        file = run.path / path["arch"]
        candidates.append(path | _summary(load_architecture(str(file))) if file.exists() else path)
    return candidates


def _summary(arch: Architecture) -> Result:
    """Count a network's cells, and what they hold besides an unchanged pretrained block."""
    cells = [cell for _, cell in arch.cells()]
    parts: Counter[str] = Counter()
    for cell in cells:
        labels = {
            f"{cell.block[0]} block": cell.block != (KEEP,),
            cell.operation[0]: cell.operation != (SKIP,),
            f"{cell.norm[0]} norm": cell.norm != ("none",),
            "instance norm": "instance" in (*cell.inner, *cell.outer, *cell.norm),
            f"{cell.attention[0].removesuffix('_attention')} attention": cell.attention != ("none",),
        }
        parts.update(label for label, applies in labels.items() if applies)
    parts[f"{arch.head.pool[0]} pooling"] += 1
    return {"cells": len(cells), "parts": parts}


def limit_to_suggest(front: Sequence[ScoredPath], winner: str | None) -> float:
    """Return a latency at which `derive` gives a good network other than the winner, if there is one.

    The fastest network of a Pareto front is also its worst, so it is never suggested in place of another.
    """
    others = [path for path in front[1:] if path["name"] != winner]
    return (others or front)[-1]["latency_ms"]


def expert_loads(curves: Curves, stage: str) -> list[dict[str, Any]]:
    """Return how each top-1 switch shared out the training images, over a stage and by camera."""
    cells = []
    for cell, loads in sorted(_grouped(curves, f"{stage}/load/").items()):
        cameras: dict[str, list[float]] = {}
        for routes in _grouped(curves, f"{stage}/route/{cell}/").values():
            for camera, curve in routes.items():
                cameras.setdefault(camera, []).append(_mean_of_last_fifth(curve))
        shares = loads | {"dropped": curves[f"{stage}/dropped/{cell}"]}
        cells.append(
            {
                "name": cell,
                "stage": stage,
                "curves": list(shares.values()),
                "shares": {name: _mean_of_last_fifth(curve) for name, curve in shares.items()},
                "experts": list(loads),
                "cameras": cameras,
            }
        )
    return cells


def _grouped(curves: Curves, prefix: str) -> dict[str, Curves]:
    """Return the curves whose tags start with `prefix`, by the tag's next part and then by the rest."""
    grouped: dict[str, Curves] = {}
    for tag, curve in curves.items():
        if tag.startswith(prefix):
            group, _, rest = tag.removeprefix(prefix).partition("/")
            grouped.setdefault(group, {})[rest] = curve
    return grouped


def _mean_of_last_fifth(curve: Curve) -> float:
    values = list(curve.values())
    return mean(values[-max(1, len(values) // 5) :])
