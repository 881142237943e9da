"""Draws charts as SVG data URLs. A browser runs no script in an image, so any name is safe to show."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import mean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reid_nas.results import Distributions, Result

Curve = Mapping[int, float]
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7f7f7f")  # Okabe and Ito's
STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "reid-nas",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "axes.grid": True,
    "grid.color": "#e8ebef",
    "axes.axisbelow": True,
}


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def svg_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _chart(
    draw: Callable[[Axes], object], xlabel: str, ylabel: str, height: float = 2.3, right: float = 0.96
) -> str:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3.8, height))
        figure.subplots_adjust(left=0.19, right=right, bottom=0.46 / height, top=1 - 0.08 / height)
        axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        draw(axes)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return svg_url(buffer.getvalue())


def _plot(axes: Axes, curves: Sequence[Curve]) -> None:
    for number, curve in enumerate(curves):
        axes.plot(
            list(curve), list(curve.values()), color=colour(number), marker="o" if len(curve) < 3 else ""
        )


def lines(curves: Sequence[Curve], ylabel: str, xlabel: str = "step") -> str:
    return _chart(lambda axes: _plot(axes, curves), xlabel, ylabel)


def cmc(shares: Sequence[float]) -> str:
    return lines([{rank: 100 * share for rank, share in enumerate(shares, 1)}], "matched (%)", "rank")


def plot_probabilities(axes: Axes, curves: Sequence[Curve], temperature: Curve) -> Axes:
    """Plot the probabilities of one choice's candidates. Return the second axes, of the temperature."""
    _plot(axes, curves)
    axes.set_ylim(-0.02, 1.02)
    beside = axes.twinx()
    beside.plot(list(temperature), list(temperature.values()), ":", color="#6b7480", drawstyle="steps-pre")
    beside.set_ylim(0, 1.05 * max(temperature.values(), default=1))
    beside.set_ylabel("temperature (dotted)", color="#6b7480")
    beside.grid(False)
    return beside


def probabilities(curves: Sequence[Curve], temperature: Curve) -> str:
    return _chart(
        lambda axes: plot_probabilities(axes, curves, temperature), "step", "probability", 2.0, right=0.86
    )


def cosines(shares: Distributions, thresholds: Sequence[float]) -> str:
    def draw(axes: Axes) -> None:
        for number, values in enumerate((shares["matches"], shares["strangers"])):
            axes.stairs(
                [100 * v for v in values], shares["edges"], fill=True, alpha=0.6, color=colour(number)
            )
        for cosine in thresholds:
            axes.axvline(cosine, color="#1b222c", linestyle=":", linewidth=1)
        axes.xaxis.set_major_locator(MaxNLocator(6))

    return _chart(draw, "cosine", "share of pairs (%)")


def cost_against_accuracy(comparison: Result, groups: Iterable[str]) -> str:
    def draw(axes: Axes) -> None:
        for number, group in enumerate(groups):
            for entry in comparison[group]:
                cost, scores = entry["macs"] / 1e6, [100 * score for score in entry["mAP"]]
                axes.plot([cost, cost], [min(scores), max(scores)], color=colour(number))
                axes.plot(cost, mean(scores), "o", color=colour(number))

    return _chart(draw, "million multiply-adds", "mAP", height=2.8)


def pareto_front(candidates: Sequence[Result], front: Sequence[Result], winner: str | None) -> str:
    """Plot each candidate's score against its latency. The front's points are labelled with their sizes."""

    def points(paths: Sequence[Result]) -> tuple[list[float], list[float]]:
        return [path["latency_ms"] for path in paths], [100 * path["val_mAP"] for path in paths]

    def draw(axes: Axes) -> None:
        axes.plot(*points(candidates), "o", color=colour(6), alpha=0.5, markersize=4)
        axes.plot(*points(front), "o-", color=colour(0), drawstyle="steps-post")
        chosen = [path for path in candidates if path["name"] == winner]
        axes.plot(*points(chosen), "*", color=colour(4), markersize=13)
        for path, x, y in zip(front, *points(front), strict=True):
            axes.annotate(path["input"], (x, y), (-3, 5), textcoords="offset points", ha="right", size=7)
        axes.margins(0.16, 0.1)
        axes.xaxis.set_major_locator(MaxNLocator(5))

    return _chart(draw, "latency (ms)", "validation mAP", height=2.8)
