"""The files that a run depends on, known by their content, so that they may move but not change."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from reid_nas.config import Config
from reid_nas.retrieval.loader import model_files, parse_model_spec
from reid_nas.run_folder import RunFolder
from reid_nas.system import plugins


def named_models(config: Config) -> dict[str, str]:
    """Return the teacher and the models of `--from`, by the keys under which their checksums are stored."""
    given = {f"starts.models[{number}]": model for number, model in enumerate(config.starts.models)}
    return given | ({"loss.teacher": config.loss.teacher} if config.loss.teacher else {})


def checksums(config: Config) -> dict[str, str]:
    """Return a checksum of each model, by its key, and of each plugin.

    A file that is gone has none. It is missed only by a stage that needs it.
    """
    train, models = (
        config.train,
        {key: parse_model_spec(model)[0] for key, model in named_models(config).items()},
    )
    models |= {"train.start_from": train.start_from} if train.start_from else {}
    files = {key: model_files(model) for key, model in models.items() if os.path.exists(model)}
    if train.inherit:
        source = Path(train.inherit)
        files["train.inherit"] = [RunFolder(source).searched_weights() if source.is_dir() else source]
    if config.model.weights not in ("hub", "none"):
        files["model.weights"] = [Path(config.model.weights)]
    files |= {f"--plugin {Path(source).stem}": [Path(source)] for source in plugins.sources}
    return {key: _checksum(paths) for key, paths in files.items() if all(map(Path.is_file, paths))}


def _checksum(paths: Iterable[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:12])
    return "+".join(digests)
