"""report.html, from whatever a run folder holds so far."""

import os
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import jinja2

from reid_nas.models.file import load_model
from reid_nas.report import charts, pictures
from reid_nas.runs.metrics_log import Curves, MetricsLog
from reid_nas.runs.results import COMPARISON, METRICS, QUERIES, SEARCH, Result, read_record, read_result
from reid_nas.spec.architecture import ARCH_FILE, is_moot, load_architecture
from reid_nas.spec.loading import CONFIG_FILE, load_config, save_config
from reid_nas.system.files import read_text, write_text

REPORT_FILE = "report.html"
_GROUPS = {
    "searched": "searched",
    "random": "random",
    "plain": "first candidates",
    "baselines": "hand-designed",
}


def write_page(run: Path, images: bool | None = None) -> Path:
    """A choice of `images` is kept in the run's config, so that no later rewrite undoes it."""
    record, config = read_record(run), load_config(run / CONFIG_FILE)
    if images not in (None, config.report.images):
        config = config.changed(report={"images": images})
        save_config(config, run / CONFIG_FILE)
    search, metrics, queries, comparison = (
        read_result(run / n) for n in (SEARCH, METRICS, QUERIES, COMPARISON)
    )
    curves = {stage: MetricsLog(run, stage).read() for stage in ("search", "train")}
    page = _template().render(
        name=run.resolve().name,
        record=record,
        config=config,
        config_text=read_text(run / CONFIG_FILE, 10_000_000),
        search=search,
        metrics=metrics,
        arch=load_architecture(str(run), "architectures") if (run / ARCH_FILE).exists() else None,
        choices=_choices(curves["search"], search),
        training=_training(curves),
        experts=_experts(curves["train"], "train") or _experts(curves["search"], "search"),
        queries=queries,
        cmc=queries
        and charts.lines([{n: 100 * v for n, v in enumerate(queries["cmc"], 1)}], "matched (%)", "rank"),
        examples=_examples(run, queries) if config.report.images and queries else None,
        comparison=comparison,
        groups=_GROUPS,
        scatter=comparison and charts.cost_against_accuracy([comparison[group] for group in _GROUPS]),
    )
    write_text(run / REPORT_FILE, page)
    return run / REPORT_FILE


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reid_nas.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "points": lambda score: f"{100 * score:.1f}",
        "words": lambda name: name.replace("_", " "),
        "count": lambda number: f"{number:,}",
        "colour": charts.colour,
        "mean": mean,
        "stdev": stdev,
    }
    return environment.get_template("page.html")


def _below(curves: Curves, prefix: str) -> dict[str, Curves]:
    """The curves whose tags start with `prefix`, by the tag's next part and then by the rest."""
    grouped: dict[str, Curves] = {}
    for tag, curve in curves.items():
        if tag.startswith(prefix):
            group, _, rest = tag.removeprefix(prefix).partition("/")
            grouped.setdefault(group, {})[rest] = curve
    return grouped


def _late(curve: charts.Curve) -> float:
    """The mean over the last fifth."""
    values = list(curve.values())
    return mean(values[-max(1, len(values) // 5) :])


def _choices(curves: Curves, search: Result) -> list[dict[str, Any]]:
    return [
        {
            "name": choice,
            "last": {name: list(curve.values())[-1] for name, curve in candidates.items()},
            "chart": charts.probabilities(list(candidates.values()), curves["search/lmda"]),
            "pick": search.get("picks", {}).get(choice),
            "near_tie": choice in search.get("near_ties", ()),
            "moot": is_moot(choice, search.get("picks", {})),
        }
        for choice, candidates in _below(curves, "choice/").items()
    ]


def _training(curves: dict[str, Curves]) -> dict[str, str]:
    titles = {"loss": "loss", "acc": "accuracy (%)", "lr": "learning rate"}
    return {
        f"{stage.capitalize()}: {title}": charts.lines([of[f"{stage}/{tag}"]], title)
        for stage, of in curves.items()
        for tag, title in titles.items()
        if of
    }


def _experts(curves: Curves, stage: str) -> list[dict[str, Any]]:
    cells = []
    for cell, loads in sorted(_below(curves, f"{stage}/load/").items()):
        cameras: dict[str, list[float]] = {}
        for routes in _below(curves, f"{stage}/route/{cell}/").values():
            for camera, curve in routes.items():
                cameras.setdefault(camera, []).append(_late(curve))
        shares = loads | {"dropped": curves[f"{stage}/dropped/{cell}"]}
        cells.append(
            {
                "name": f"{cell}, {'in the supernet' if stage == 'search' else 'in training'}",
                "shares": {name: _late(curve) for name, curve in shares.items()},
                "chart": charts.lines(list(shares.values()), "share of images"),
                "experts": list(loads),
                "cameras": cameras,
            }
        )
    return cells


def _examples(run: Path, queries: Result) -> dict[str, list[Result]]:
    network, size = load_model(run)

    def shown(item: Result) -> Result:
        return item | {"name": os.path.basename(item["path"]), "picture": pictures.thumbnail(item["path"])}

    return {
        kind: [
            shown(query)
            | {
                "matches": list(map(shown, query["matches"])),
                "looks": pictures.activation(network, size, query["path"]),
            }
            for query in queries[kind]
        ]
        for kind in ("best", "worst")
    }
