"""Formats the figures of a result, alike for the terminal and for the tables of a sweep."""

from typing import NamedTuple

from reid_nas.results import Result

GENERATED = "The data is generated, so these scores say nothing about real people."


class Column(NamedTuple):
    """Says how one figure is shown in a table."""

    title: str
    factor: float
    decimals: int

    def format(self, value: float) -> str:
        return f"{self.factor * value:.{self.decimals}f}"


COLUMNS = {
    "mAP": Column("mAP (%)", 100, 1),
    "rank1": Column("rank-1 (%)", 100, 1),
    "val_mAP": Column("validation mAP (%)", 100, 1),
    "latency_ms": Column("latency (ms)", 1, 3),
    "params": Column("parameters (M)", 1e-6, 2),
    "macs": Column("multiply-adds (M)", 1e-6, 1),
    "epochs": Column("epochs", 1, 1),
}
RUN_FIGURES = ("val_mAP", "latency_ms", "params", "macs", "epochs")
"""The figures of a run that belong to no dataset."""


def format_difference(scores: Result) -> str:
    """Format the `difference` in mAP from a table's first row, with its interval if it has one."""
    if "difference" not in scores:
        return ""
    text = f"{100 * scores['difference']['mAP']:+.1f}"
    if interval := scores["difference"]["mAP_interval"]:
        text += f" ({100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})"
    return text
