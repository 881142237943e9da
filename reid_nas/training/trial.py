"""The training stage of a single architecture."""

from pathlib import Path

import torch

from reid_nas.data.training_set import TrainingSet
from reid_nas.jobs.planning import is_scaled_up
from reid_nas.models.derive import inherit
from reid_nas.models.file import load_model
from reid_nas.models.initialise import new_network
from reid_nas.models.network import Network
from reid_nas.nas.supernet import refresh_statistics
from reid_nas.retrieval.embedder import Embedder
from reid_nas.runs.folder import SUPERNET_FILE, stored_config
from reid_nas.runs.results import Result
from reid_nas.spec.architecture import Architecture
from reid_nas.spec.config import Config
from reid_nas.spec.preprocessing import Size
from reid_nas.system.errors import InputError
from reid_nas.training.checkpoints import Checkpoints
from reid_nas.training.runtime import Runtime
from reid_nas.training.stage_engine import StageEngine
from reid_nas.training.trainer import Trainer


def size_of_start(model: Path, folder: Path) -> Size:
    """The input size of the model to fine-tune. A run that has begun does without that file."""
    stored = None if model.exists() else stored_config(folder)
    return stored.data.size if stored else load_model(model)[1]


def weights_source(config: Config, folder: Path) -> Path | None:
    """The model that training starts from, if any."""
    train = config.train
    if (
        (given := train.start_from or train.inherit)
        and not Path(given).exists()
        and Checkpoints(folder, "train").exist()
    ):
        return None  # the checkpoint holds all that came of it
    if train.start_from:
        return Path(train.start_from)
    if train.inherit:
        if not Path(train.inherit, SUPERNET_FILE).is_file():
            raise InputError(
                f"--inherit: {train.inherit} has no {SUPERNET_FILE}. Give a run whose search is done."
            )
        return Path(train.inherit, SUPERNET_FILE)
    keeps = train.arch is None and train.keep_weights and not is_scaled_up(train)
    return folder / SUPERNET_FILE if keeps else None


def first_network(arch: Architecture, identities: int, config: Config, source: Path | None) -> Network:
    """The classifier is always new, so the source may have been trained on other people."""
    weights = "none" if source else config.model.weights
    network = new_network(arch, identities, config.init, config.seed, weights=weights)
    if source:
        inherit(network, load_model(source)[0].state_dict(), source)
    return network


def load_teacher(config: Config, device: torch.device) -> Embedder | None:
    if config.loss.teacher is None:
        return None
    return Embedder.load(config.loss.teacher, device=device.type, torchreid=config.loss.teacher_torchreid)


def fit(
    arch: Architecture,
    config: Config,
    data: TrainingSet,
    runtime: Runtime,
    folder: Path,
    source: Path | None = None,
) -> tuple[Network, Result]:
    """The trained network, on the CPU, and how long it trained."""
    network = first_network(arch, data.num_identities, config, source).to(runtime.device)
    if source and source.name == SUPERNET_FILE:
        refresh_statistics(network, data, config.seed)
    engine = StageEngine(
        network, data, config, config.train, runtime, teacher=load_teacher(config, runtime.device)
    )
    length = Trainer(engine, folder, config.checkpoint.seconds).run()
    return network.cpu().eval(), dict(length)
