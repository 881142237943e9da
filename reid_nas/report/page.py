"""report.html, from whatever a run folder holds so far."""

import os
import shlex
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import jinja2

from reid_nas.arch import Architecture
from reid_nas.config import Config
from reid_nas.config_files import read_stored_config, save_config
from reid_nas.models.file import load_model
from reid_nas.report import charts
from reid_nas.report.pictures import Pictures
from reid_nas.report.published import published_scores
from reid_nas.results import Result, ScoredPath, front_of
from reid_nas.run_folder import Curves, RunFolder
from reid_nas.system.files import read_text, write_text

_GROUPS = {
    "searched": "searched",
    "random": "random",
    "plain": "first candidates",
    "baselines": "hand-designed",
}


def refresh_page(run: RunFolder) -> None:
    """Write the report, unless it is newer than all that it shows."""
    shown = filter(Path.exists, (run.metrics.path, run.search.path, run.config_file))
    if not run.report_file.exists() or run.report_file.stat().st_mtime < max(
        path.stat().st_mtime for path in shown
    ):
        write_page(run)


def write_page(run: RunFolder, images: bool | None = None, embed_images: bool = False) -> Path:
    """A choice of `images` is kept in the run's config, so that no later rewrite undoes it."""
    run.read_record()
    config = read_stored_config(run.config_file)
    if images not in (None, config.report.images):
        config = config.changed(report={"images": images})
        save_config(config, run.config_file)
    with Pictures(run.report_file, embed_images) as pictures:
        write_text(
            run.report_file, _page(run, config, pictures if config.report.images or embed_images else None)
        )
    return run.report_file


def _page(run: RunFolder, config: Config, pictures: Pictures | None) -> str:
    record = run.read_record()
    search, metrics, queries = run.search.read(), run.metrics.read(), run.queries.read()
    comparison: Result = dict(run.comparison.read() or {})
    curves = {stage: run.curves(stage).read() for stage in ("search", "train")}
    arch = run.read_arch() if run.arch_file.exists() else None
    trials = [path for path in search["paths"] if path["val_mAP"] is not None] if search else []
    return template("page.html").render(
        name=run.path.resolve().name,
        record=record,
        config=config,
        config_text=read_text(run.config_file, 10_000_000),
        search=search,
        metrics=metrics,
        arch=arch,
        front=trials
        and {
            "front": front_of(trials),
            "trial_steps": dict(search or {}).get("trial_steps", search and search["steps"]),
        },
        front_chart=trials and charts.front(*(list(map(_point, of)) for of in (trials, front_of(trials)))),
        choices=_choices(curves["search"], dict(search or {}), config.model.space),
        training=_training(curves),
        experts=_experts(curves["train"], "train") if arch else _experts(curves["search"], "search"),
        queries=queries,
        cmc=queries
        and charts.lines([{n: 100 * v for n, v in enumerate(queries["cmc"], 1)}], "matched (%)", "rank"),
        cosines=_cosines(dict(queries or {}), dict(metrics or {})),
        published={dataset["name"]: published_scores(dataset) for dataset in record["datasets"]},
        folder=run.path.resolve().as_posix(),
        examples=_examples(run, dict(queries), pictures)
        if pictures and queries and run.model_file.exists()
        else None,
        comparison=comparison,
        groups=_GROUPS,
        scatter=comparison and charts.cost_against_accuracy([comparison[group] for group in _GROUPS]),
    )


def template(name: str) -> jinja2.Template:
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
        "python": repr,
        "shell": shlex.quote,
        "mean": mean,
        "stdev": stdev,
    }
    return environment.get_template(name)


def _point(trial: ScoredPath) -> tuple[float, float]:
    return trial["latency_ms"], 100 * (trial["val_mAP"] or 0)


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


def _choices(curves: Curves, search: Result, space: Architecture | str) -> list[dict[str, Any]]:
    return [
        {
            "name": choice,
            "last": {name: list(curve.values())[-1] for name, curve in candidates.items()},
            "chart": charts.probabilities(list(candidates.values()), curves["search/lmda"]),
            "pick": search.get("picks", {}).get(choice),
            "near_tie": choice in search.get("near_ties", ()),
            "moot": isinstance(space, Architecture) and space.is_moot(choice, search.get("picks", {})),
        }
        for choice, candidates in _below(curves, "choice/").items()
    ]


def _training(curves: dict[str, Curves]) -> dict[str, str]:
    titles = {"loss": "loss", "acc": "accuracy (%)", "lr": "learning rate"}
    drawn = {}
    for stage, of in curves.items():
        prefix, whose = ("val", "") if stage == "train" else (f"{stage}/val", ", with the supernet's weights")
        for tag, title in {"mAP": "mAP", "rank1": "rank-1"}.items():
            if curve := of.get(f"{prefix}/{tag}"):
                points = {step: 100 * score for step, score in curve.items()}
                drawn[f"{stage.capitalize()}: validation {title}{whose}"] = charts.lines(
                    [points], f"{title} (%)"
                )
        for tag, title in titles.items():
            if curve := of.get(f"{stage}/{tag}"):
                drawn[f"{stage.capitalize()}: {title}"] = charts.lines([curve], title)
    return drawn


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


def _cosines(queries: Result, metrics: Result) -> str | None:
    if "cosines" not in queries:
        return None
    thresholds = metrics.get("thresholds", {}).values()
    return charts.cosines(queries["cosines"], [at["cosine"] for at in thresholds if at])


def _examples(run: RunFolder, queries: Result, pictures: Pictures) -> dict[str, list[Result]]:
    network, size = load_model(run.model_file)

    def shown(item: Result) -> Result:
        return item | {"name": os.path.basename(item["path"]), "picture": pictures.thumbnail(item["path"])}

    return {
        kind: [
            shown(query)
            | {
                "matches": list(map(shown, query["matches"])),
                "true_match": shown(query["true_match"])
                if kind == "worst" and "true_match" in query
                else None,
                "looks": pictures.activation(network, size, query["path"]),
            }
            for query in queries[kind]
        ]
        for kind in ("best", "worst")
    }
