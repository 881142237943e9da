"""Draws the shipped survey, for the README."""

import matplotlib
from matplotlib.figure import Figure

from reid_nas.nas.costs import reference_network
from reid_nas.nas.survey import read_survey

rows = sorted(read_survey("shipped"), key=lambda row: (row.latency, -row.val_mAP))
front = [row for n, row in enumerate(rows) if all(row.val_mAP > quicker.val_mAP for quicker in rows[:n])]
widths = [reference_network().widened(width) for width in (0.5, 1)]
groups = (
    (rows, "a measured network", {"color": "#aab0b8", "linestyle": "", "marker": "o", "markersize": 4}),
    (front, "the front", {"color": "#0072b2", "marker": "o", "drawstyle": "steps-post"}),
    (
        [row for row in rows if row.arch in widths],
        "market_10min, at half and full width",
        {"color": "#d55e00", "linestyle": "", "marker": "D"},
    ),
)
with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "front", "font.size": 10}):
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="latency, as a multiple of market_10min's")
    for group, label, style in groups:
        axes.plot([row.latency for row in group], [100 * row.val_mAP for row in group], label=label, **style)
    axes.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
    axes.minorticks_off()
    axes.set_ylabel("validation mAP (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig("docs/front.svg", metadata={"Date": None, "Creator": None})
