"""Training one network: from labels or tracks, or at a site that has no labels."""

from pathlib import Path
from typing import NamedTuple

import torch

from reid_nas.config import Config
from reid_nas.data.training_set import TrainingSet
from reid_nas.footage.adaptation import fit_to_site, sample_site, train_on_site, without_held_out
from reid_nas.footage.labelling import TrackLabeller
from reid_nas.jobs.context import FROM_MODELS, Run
from reid_nas.jobs.resolve import network_of
from reid_nas.models.initialise import new_network
from reid_nas.models.network import Network, Site, inherit
from reid_nas.results import Length, Validation
from reid_nas.retrieval.loader import open_model
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.progress import log
from reid_nas.training.projection import refitted_projections
from reid_nas.training.trainer import Runtime, Trainer
from reid_nas.training.validation import imprint_classifier, validation_scores


class Fitted(NamedTuple):
    """A trained network, in evaluation mode."""

    network: Network
    length: Length
    validation: Validation | None = None


def initial_weights_path(config: Config) -> Path | None:
    """Return the model or the supernet that the user named for the first weights."""
    if config.train.start_from:
        return Path(config.train.start_from)
    if config.train.inherit is None:
        return None
    path = Path(config.train.inherit)
    path = RunFolder(path).searched_weights() if path.is_dir() else path
    if not path.is_file():
        raise InputError(
            f"There are no weights at {path}. Give a run whose search is done. A derived architecture needs "
            "its weights beside it, unless you remove its `weights` entry."
        )
    return path


def weights_to_begin_with(run: Run) -> Path | None:
    """Return the user's initial weights. A training that has a checkpoint no longer needs that file."""
    return None if run.has_train_checkpoint else initial_weights_path(run.config)


def starting_network(config: Config, identities: int, initial_weights: Path | None) -> Network:
    """Build the network to train, with any initial weights and a new classifier."""
    arch, weights = network_of(config), "none" if initial_weights else config.model.weights
    network = new_network(arch, identities, config.init, config.seed, weights=weights)
    if initial_weights:
        source = open_model(initial_weights, config.train.from_torchreid).module
        assert source is not None
        inherit(network, source, initial_weights)
    return network


def fit(run: Run, runtime: Runtime, initial_weights: Path | None, validates: bool) -> Fitted:
    """Train the run's architecture on its labels or tracks, going on from any checkpoint.

    Args:
        initial_weights: The model that gives the first weights, in place of the backbone's. Pass None
            if the run has a checkpoint.
        validates: Whether the plan's validation identities are left out of the training, and scored.
    """
    config = run.config
    everyone = TrainingSet.join(run.inputs.sources, network_of(config).size)
    data, validation = everyone.set_aside(run.plan.identities.validation if validates else ())
    network = _first_network(run, runtime, data, initial_weights)
    if initial_weights and not data.has_no_labels:
        imprint_classifier(network, data)
    if run.job == FROM_MODELS:  # or a large public dataset would drown the site
        data = data.with_site_repeated()
    trainer = Trainer(network, data, config, runtime, labeller=TrackLabeller())
    validate = (
        (lambda: validation_scores(network, validation, teacher=trainer.teacher)) if validation else None
    )
    length = trainer.fit(run.folder, validate)
    _average_with_initial_weights(network, config)
    if config.train.refit_projection:
        labelled = trainer.data.train_loader.data  # for tracks, by the last guess of the people
        refitted = runtime.dist_env.on_rank0(lambda: refitted_projections(network, labelled, config.seed))
        network.load_state_dict(refitted, strict=False)
    return Fitted(network.eval(), length, runtime.dist_env.on_rank0(validate) if validate else None)


def fit_without_labels(run: Run, runtime: Runtime, initial_weights: Path | None) -> Fitted:
    """Train a model on a site's pseudo-labels, and give it that site's statistics and thresholds."""
    config = run.config
    site = sample_site(TrainingSet.join(run.inputs.sources, network_of(config).size))
    network = _first_network(run, runtime, data := without_held_out(site), initial_weights)
    # With tracks, the labeller imprints the classifier.
    if initial_weights and data.spans is None:
        imprint_classifier(network, data)
    length = train_on_site(network, data, config, runtime, run.folder)
    _average_with_initial_weights(network, config)

    def fitted_state() -> tuple[Site, dict[str, torch.Tensor]]:
        before, path = None, initial_weights_path(config)
        if path and path.exists():
            before = starting_network(config, 0, path).to(runtime.device).eval()
        chosen = fit_to_site(network, before, site, trained=length["steps"] > 0)
        return chosen.site, {key: value.cpu() for key, value in chosen.state_dict().items()}

    network.site, state = runtime.dist_env.on_rank0(fitted_state)
    network.load_state_dict(state, strict=False)  # the model that it began with has no classifier
    return Fitted(network.eval(), length)


def require_loadable_weights(config: Config, initial_weights: Path | None) -> None:
    """Build the network once, so that missing or unsuitable weights are refused before any work."""
    starting_network(config, 2, initial_weights)


def _first_network(run: Run, runtime: Runtime, data: TrainingSet, initial_weights: Path | None) -> Network:
    """Say what is trained on, and build the network. With a checkpoint, it needs no first weights."""
    kind = "people" if data.spans is None else "tracks"
    of_whom = "with no labels" if data.has_no_labels else f"of {data.num_identities:,} {kind}"
    log.info(f"Training on {len(data.pids):,} images {of_whom}.")
    runtime.dist_env.wait_for_all()  # each machine has decoded the images for itself
    config = run.config.changed(model={"weights": "none"}) if run.has_train_checkpoint else run.config
    return starting_network(config, data.num_identities, initial_weights).to(runtime.device)


@torch.no_grad()
def _average_with_initial_weights(network: Network, config: Config) -> None:
    """Average the network with its initial weights, so that it forgets less (Wortsman et al., 2022)."""
    if config.train.keep_start and config.train.start_from:
        own = network.state_dict()
        for key, value in starting_network(config, 0, initial_weights_path(config)).state_dict().items():
            if value.is_floating_point():
                own[key].lerp_(value.to(own[key]), config.train.keep_start)
