"""Writes a run's report.html from whatever its folder holds so far, and the page for checking links."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from reid_nas.arch import Architecture
from reid_nas.config import Config
from reid_nas.config_files import read_stored_config, save_config
from reid_nas.data.dataset import Crop
from reid_nas.data.tracks import track_of
from reid_nas.models.attention import ATTENTIONS
from reid_nas.models.file import describe_model, load_model, parse_calibration
from reid_nas.models.network import Network
from reid_nas.models.operations import OPERATIONS
from reid_nas.report import charts, template
from reid_nas.report.figure import draw_architecture
from reid_nas.report.inspection import activation_map, inspect_run, kinds_in
from reid_nas.report.pictures import Pictures
from reid_nas.report.search import MEANINGS, choices_of, expert_loads, limit_to_suggest, scored_candidates
from reid_nas.results import MAP_TOLERANCE, Result, front_of
from reid_nas.retrieval.loader import open_model
from reid_nas.run_folder import Curves, RunFolder
from reid_nas.system import plugins
from reid_nas.system.errors import InputError
from reid_nas.system.files import read_text, write_text

_MARKET_TEST = (3_368, 15_913)
_GROUPS = {"searched": "searched", "random": "random", "plain": "baseline", "baselines": "hand-designed"}
_MOST_PEOPLE = 5000


class Published(NamedTuple):
    system: str
    start: str
    rank1: float
    mAP: float


_MARKET = (
    Published("OSNet", "scratch", 93.6, 81.0),
    Published("CDNet", "scratch", 93.7, 83.7),
    Published("Bag of Tricks, ResNet-18", "ImageNet", 91.7, 77.8),
    Published("Bag of Tricks, ResNet-50", "ImageNet", 94.5, 85.9),
    Published("fast-reid SBS, ResNet-50", "ImageNet", 95.4, 88.2),
    Published("LightMBN", "ImageNet", 96.3, 91.5),
)
_MARKET_TRACKS = Published("Precise-ICS, ResNet-50 (labels within a camera)", "ImageNet", 93.1, 83.6)


def published_scores(dataset: Result) -> tuple[Published, ...]:
    """Return the published scores on a dataset of a run's record, if it has the whole test split."""
    test = dataset["query"]["images"], dataset["gallery"]["images"]
    if (dataset["layout"], test) != ("Market-1501", _MARKET_TEST):
        return ()
    return (_MARKET_TRACKS, *_MARKET) if dataset.get("tracks") else _MARKET


def refresh_page(run: RunFolder) -> None:
    """Write the report, unless it is newer than all that it shows."""
    shown = filter(Path.exists, (run.metrics.path, run.search.path, run.config_file))
    last_change = max(path.stat().st_mtime for path in shown)
    if not run.report_file.exists() or run.report_file.stat().st_mtime < last_change:
        write_page(run)


def write_page(run: RunFolder, images: bool | None = None, embed_images: bool = False) -> Path:
    """Write the report. A choice of `images` is kept in the run's config, so no later rewrite undoes it."""
    run.read_record()
    config = read_stored_config(run.config_file)
    if images not in (None, config.report.images):
        config = config.changed(report={"images": images})
        save_config(config, run.config_file)
    with Pictures(run.report_file, embed_images) as pictures:
        shows_people = config.report.images or embed_images
        write_text(run.report_file, _page(run, config, pictures if shows_people else None))
    return run.report_file


def _page(run: RunFolder, config: Config, pictures: Pictures | None) -> str:
    record = run.read_record()
    search, metrics, queries, comparison = (
        Result(file.read() or {}) for file in (run.search, run.metrics, run.queries, run.comparison)
    )
    curves = {stage: run.curves(stage).read() for stage in ("search", "train")}
    arch = run.read_arch() if run.arch_file.exists() or search else None
    space = describe_model(run.supernet_file)[0] if run.supernet_file.exists() else None
    candidates = scored_candidates(run, search)
    front = front_of(candidates)
    # The result can be the user's own ONNX file, of which there are no PyTorch weights.
    kept = open_model(run.onnx_file) if run.onnx_file.exists() and not run.model_file.exists() else None
    if pictures and kept:
        pictures.levels = parse_calibration(kept.metadata, kept.path).levels
    folder = RunFolder(run.path.resolve())
    return template("page.html").render(
        name=folder.path.name,
        folder=folder,
        plugins=record.get("plugins") or plugins.imported,
        has_own_operations=bool(record.get("plugins") or OPERATIONS.users_own or ATTENTIONS.users_own),
        record=record,
        config=config,
        config_text=read_text(run.config_file, 10_000_000),
        search=search,
        metrics=metrics,
        queries=queries,
        comparison=comparison,
        groups=_GROUPS,
        arch=arch,
        figure=arch and _figure(arch),
        kept=kept,
        tolerance=MAP_TOLERANCE,
        candidates=candidates,
        front=front,
        suggested_limit=front and limit_to_suggest(front, search.get("winner")),
        choices=choices_of(curves["search"], search, space),
        temperature=curves["search"].get("search/lmda", {}),
        meanings=MEANINGS,
        kinds={kind for one in (arch, space) if one for kind in kinds_in(one)},
        loads=expert_loads(curves["train"], "train") or expert_loads(curves["search"], "search"),
        training=_training_charts(curves),
        published={dataset["name"]: published_scores(dataset) for dataset in record["datasets"]},
        charts=charts,
        pictures=pictures,
        **(_with_people(run, queries, search, pictures) if pictures and queries else {}),
    )


def _figure(arch: Architecture) -> dict[str, str]:
    try:
        return {"url": charts.svg_url(draw_architecture(arch))}
    except InputError as error:  # `--no-images` must work even without the network's plugin
        return {"fault": str(error)}


def _training_charts(curves: dict[str, Curves]) -> dict[str, str]:
    """Return the charts of each stage's loss, accuracy, learning rate and validation scores, by title."""
    titles = {"loss": "loss", "acc": "accuracy (%)", "lr": "learning rate"}
    drawn = {}
    for stage, of in curves.items():
        prefix, whose = ("val", "") if stage == "train" else (f"{stage}/val", ", with the supernet's weights")
        for tag, title in {"mAP": "mAP", "rank1": "rank-1"}.items():
            if curve := of.get(f"{prefix}/{tag}"):
                points = {step: 100 * score for step, score in curve.items()}
                caption = f"{stage.capitalize()}: validation {title}{whose}"
                drawn[caption] = charts.lines([points], f"{title} (%)")
        for tag, title in titles.items():
            if curve := of.get(f"{stage}/{tag}"):
                drawn[f"{stage.capitalize()}: {title}"] = charts.lines([curve], title)
    return drawn


def _with_people(run: RunFolder, queries: Result, search: Result, pictures: Pictures) -> dict[str, Any]:
    """Return the parts of the page that show people: the `examples`, and the network's `inspection`."""
    if not run.model_file.exists():
        return {"examples": _examples(queries, None, pictures)}
    network = load_model(run.model_file)[0]
    pictures.levels = network.levels
    asked = [query for pair in zip(queries["best"], queries["worst"], strict=False) for query in pair]
    paths = dict.fromkeys(one["path"] for one in (*asked, *(m for query in asked for m in query["matches"])))
    crops = [crop for crop in map(pictures.read, paths) if crop is not None]
    return {
        "examples": _examples(queries, network, pictures),
        "inspection": crops and inspect_run(run, network, search.get("picks", {}), crops, pictures),
    }


def _examples(queries: Result, network: Network | None, pictures: Pictures) -> dict[str, list[Result]]:
    """Return the best and the worst queries, with pictures of them and of their matches."""

    def shown(item: Result) -> Result:
        return item | {"name": os.path.basename(item["path"]), "picture": pictures.thumbnail(item["path"])}

    def activation(path: str) -> str | None:
        if network is None or (crop := pictures.read(path)) is None:
            return None
        return pictures.heat_map(crop, activation_map(network, crop), network.arch)

    def example(query: Result, kind: str) -> Result:
        has_true_match = kind == "worst" and "true_match" in query
        return shown(query) | {
            "matches": list(map(shown, query["matches"])),
            "true_match": shown(query["true_match"]) if has_true_match else None,
            "activation": activation(query["path"]),
        }

    return {kind: [example(query, kind) for query in queries[kind]] for kind in ("best", "worst")}


class Linked(NamedTuple):
    person: int
    crop: Crop
    cosine: float
    """The track's mean cosine to its person's other tracks."""


def links_page(tracks: Iterable[Linked], name: str, pictures: Pictures) -> bytes:
    """Render the page. The people with the weakest links come first, since those are the ones to check."""
    by_person: dict[int, list[Linked]] = {}
    for track in sorted(tracks, key=lambda track: track.cosine):
        by_person.setdefault(track.person, []).append(track)
    people = [own for own in by_person.values() if len(own) > 1]
    page = template("links.html").render(
        name=name, total=len(people), people=people[:_MOST_PEOPLE], pictures=pictures, track_of=track_of
    )
    return page.encode(errors="backslashreplace")
