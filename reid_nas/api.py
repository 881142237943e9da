"""Whole jobs, as the command line runs them.

`overrides` maps dotted config keys to values, as in `{"train.minutes": 8}`. Results are the dicts that
the run folder keeps as JSON. Each function checks its config before it imports torch, which is slow.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reid_nas.config.loading import Overrides, load_config, override, sets_input_size
from reid_nas.config.schema import Config
from reid_nas.errors import InputError
from reid_nas.files import PathLike
from reid_nas.results import Result

if TYPE_CHECKING:
    from reid_nas.retrieval.embedder import Embedder

Locations = PathLike | Sequence[PathLike]
_MODEL_KEYS = (
    *("threads", "device", "data.height", "data.width", "data.test_share", "data.split_seed"),
    *(
        "data.same_camera",
        "data.skip_unreadable",
        "data.distractors",
        "evaluation.metric",
        "evaluation.rerank",
    ),
)


def run(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Search, train, score and export. Returns `metrics.json`, with the run's `folder`.

    With no `data`, this is the demo on generated pedestrians. The same call continues an unfinished run.
    """
    return _job(_job_config(config, data, targets, overrides), out)


def search(
    data: Locations = (),
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """As `run`, but stops after `arch.json`. Returns `search.json`, with the run's `folder`."""
    return _job(_job_config(config, data, targets, overrides), out, stop_after_search=True)


def train(
    data: Locations = (),
    *,
    arch: PathLike | None = None,
    inherit: PathLike | None = None,
    start_from: PathLike | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    overrides: Overrides | None = None,
) -> Result:
    """Train `arch`, from the supernet of `inherit` if given, or fine-tune `start_from`. Then as `run`."""
    given = {"train.arch": arch or inherit, "train.inherit": inherit, "train.start_from": start_from}
    overrides = {key: os.fspath(value) for key, value in given.items() if value} | dict(overrides or {})
    settings = _job_config(config, data, targets, overrides)
    if not (settings.train.arch or settings.train.start_from):
        raise InputError(
            "train needs --arch (an arch.json, osnet or osnet_ain), or --from (a trained model)."
        )
    if start_from and not (config and sets_input_size(config)):
        from reid_nas.pipeline.fitting import size_of_start

        height, width = size_of_start(Path(start_from), _folder(settings, out))
        settings = override(settings, {"data.height": height, "data.width": width} | overrides)
    return _job(settings, out)


def evaluate(
    model: PathLike | None = None,
    data: PathLike | None = None,
    *,
    features: PathLike | None = None,
    metric: str = "cosine",
    rerank: str | None = None,
    torchreid: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Score `model` on `data`, or the `features` of an .npz file. Re-ranked scores are under `reranked`."""
    if not ((model and data and not features) or (features and not (model or data or torchreid))):
        raise InputError("Give either MODEL and --data DIR, or --features F.npz.")
    overrides = {"evaluation.metric": metric, "evaluation.rerank": rerank} | dict(overrides or {})
    with model_settings(overrides) as settings:
        from reid_nas.pipeline import using

        if model and data:
            embedder = open_embedder(model, torchreid, settings, overrides)
            run = Path(model) if os.path.isdir(model) else Path(model).parent
            settings = override(settings, using.split_of(run) | overrides)
            return using.evaluate_model(embedder, Path(data), settings, run)
        return using.evaluate_features(Path(features or ""), settings)


def export_model(
    model: PathLike,
    out: PathLike,
    *,
    int8: bool = False,
    data: PathLike | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Write .onnx, .pt2 or .json, by the suffix of `out`. `int8` calibrates on `data`'s training crops."""
    if int8 != (data is not None):
        raise InputError("--int8 and --data go together: the training crops calibrate the 8-bit ranges.")
    with model_settings(overrides) as settings:
        from reid_nas.pipeline.using import export

        return export(Path(model), Path(out), Path(data) if data else None, settings.data)


def compare_run(
    run: PathLike, *, random: int = 5, seeds: int = 3, overrides: Overrides | None = None
) -> Result:
    """Train the searched network beside random and hand-designed ones. Returns `compare.json`."""
    if random < 1 or seeds < 1:
        raise InputError("--random and --seeds must be at least 1.")
    load_config("cpu", overrides)
    from reid_nas.compare.trials import compare

    return compare(Path(run), random, seeds, overrides or {})


def write_report(run: PathLike, *, images: bool | None = None) -> Path:
    """Rewrite a run's `report.html`. `images=False` leaves out the pictures of people, from now on."""
    from reid_nas.report.page import write_page

    return write_page(Path(run), images=images)


def _listed(locations: Locations) -> list[str]:
    return [
        os.fspath(one) for one in ([locations] if isinstance(locations, str | os.PathLike) else locations)
    ]


def _job_config(
    source: PathLike | None, data: Locations, targets: Locations, overrides: Overrides | None
) -> Config:
    places: dict[str, Any] = {"data.sources": _listed(data), "data.targets": _listed(targets)}
    overrides = {key: value for key, value in places.items() if value} | dict(overrides or {})
    config = load_config(source or "cpu", overrides)
    if not config.data.sources:
        return load_config(source or "demo", overrides, "demo")
    if config.device in ("auto", "cuda"):
        import torch

        if torch.cuda.is_available():
            return load_config(source or "gpu", overrides, "gpu")
    return config


def _folder(config: Config, out: PathLike | None) -> Path:
    name = Path(os.path.abspath(config.data.sources[0])).name if config.data.sources else "demo"
    return Path(out) if out else Path("runs", name.removesuffix(".csv"))


def _job(config: Config, out: PathLike | None, stop_after_search: bool = False) -> Result:
    from reid_nas.pipeline.job import run_job

    folder = _folder(config, out)
    return run_job(config, folder, stop_after_search=stop_after_search) | {"folder": str(folder)}


@contextmanager
def model_settings(overrides: Overrides | None) -> Iterator[Config]:
    """The config of a job that trains nothing, with its thread count in force."""
    settings = load_config("cpu", overrides)
    if idle := [key for key in overrides or {} if key not in _MODEL_KEYS]:
        raise InputError(f"{idle[0]} has no effect here. The keys that do: {', '.join(_MODEL_KEYS)}.")
    from reid_nas.system.hardware import using_threads

    with using_threads(settings.threads):
        yield settings


def open_embedder(
    model: PathLike, torchreid: str | None, settings: Config, overrides: Overrides
) -> "Embedder":
    from reid_nas.retrieval.embedder import TORCHREID_SIZE, Embedder

    keys = ("data.height", "data.width")
    height, width = (
        side if key in overrides else usual
        for key, side, usual in zip(keys, settings.data.size, TORCHREID_SIZE, strict=True)
    )
    size = (height, width) if overrides.keys() & keys else None
    return Embedder.load(model, device=settings.device, torchreid=torchreid, size=size)
