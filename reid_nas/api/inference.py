"""Using a trained model."""

import os
from collections.abc import Sequence
from pathlib import Path

from reid_nas.config_files import Overrides, keys_given, override
from reid_nas.jobs.settings import listed, model_settings, open_embedder
from reid_nas.results import Result
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def evaluate(
    model: PathLike | None = None,
    data: PathLike | None = None,
    *,
    features: PathLike | None = None,
    metric: str | None = None,
    rerank: str | None = None,
    torchreid: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Score a model on a dataset's test split, or score stored features.

    Args:
        model: A run folder, a .safetensors or an .onnx. One in a run folder is scored as that run scored it.
        data: A dataset folder, or a CSV manifest.
        features: An .npz of features and labels, in place of `model` and `data`.
        metric: `cosine` or `euclidean`; by default the run's, or else `cosine`.
        rerank: `graph` or `k-reciprocal`, to add re-ranked scores under `reranked`.
        torchreid: The architecture's name, if `model` is a torchreid checkpoint.
        overrides: Config values by dotted key, such as `{"data.same_camera": True}`.

    Returns:
        The scores as fractions: `mAP`, `rank1` and others. `thresholds` has, for the false-accept rates
        `"0.01"` and `"0.001"`, the `cosine` and the `true_accept` rate; None where strangers are too few.
    """
    if not ((model and data and not features) or (features and not (model or data or torchreid))):
        raise InputError("Give either MODEL and --data DIR, or --features F.npz.")
    flags = {"evaluation.metric": metric, "evaluation.rerank": rerank}
    overrides = {key: value for key, value in flags.items() if value} | dict(overrides or {})
    with model_settings("evaluate --features" if features else "evaluate", overrides) as settings:
        from reid_nas.jobs import inference

        if not (model and data):
            return inference.evaluate_features(Path(features or ""), settings)
        embedder = open_embedder(model, torchreid, settings, overrides)
        run = RunFolder(Path(model) if os.path.isdir(model) else Path(model).parent)
        settings = override(settings, inference.settings_of(run, Path(data)) | overrides)
        return inference.evaluate_model(
            embedder, Path(data), settings, run, keys_given(None, overrides, "cpu")
        )


def embed(
    model: PathLike,
    images: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    batch_size: int | None = None,
    camera: str | None = None,
    torchreid: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Store the features of images as a gallery for `query`. `Embedder` gives them as an array instead.

    Args:
        model: A run folder, a .safetensors or an .onnx.
        images: Image files, and folders that are searched for them.
        out: The .npz to write, with `paths` and `features`.
        batch_size: Images in one pass; by default what suits the device.
        camera: For an adapted model, the camera that the images come from.
        torchreid: The architecture's name, if `model` is a torchreid checkpoint.
        overrides: Config values by dotted key, such as `{"device": "cpu"}`.

    Returns:
        The file's `path`, and the count of `images`.
    """
    with model_settings("embed", overrides) as settings:
        from reid_nas.jobs import inference

        embedder = open_embedder(model, torchreid, settings, overrides or {}, camera)
        places = [Path(place) for place in listed(images)]
        count = inference.embed(embedder, places, Path(out), batch_size, settings.data.skip_unreadable)
    return {"path": os.fspath(out), "images": count}
