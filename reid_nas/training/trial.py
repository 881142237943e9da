"""The unit of all work: train one network, and score it on people that it has not seen.

The final training is one trial and a comparison a list of them. A supernet's training is a trial whose
network has open choices.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from reid_nas.arch import Architecture
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.cost import count_macs, count_params
from reid_nas.models.derive import inherit, inherit_in_towers
from reid_nas.models.file import load_model, locate_model
from reid_nas.models.initialise import new_network
from reid_nas.models.network import Network
from reid_nas.models.shapes import CostTarget
from reid_nas.models.weights_io import load_torchreid_model
from reid_nas.preprocessing import Size
from reid_nas.results import Cost, Length, Validation
from reid_nas.run_folder import RunFolder
from reid_nas.spec.plan import Recipe, SupernetRecipe
from reid_nas.training.checkpoints import Checkpoints
from reid_nas.training.engine import Gates
from reid_nas.training.imprinting import imprint_classifier
from reid_nas.training.loop import TrainingLoop
from reid_nas.training.pseudo_labels import Labeller
from reid_nas.training.runtime import Runtime
from reid_nas.training.trainer import Trainer
from reid_nas.training.validation import path_of, refresh_statistics, validation_scores


@dataclass(frozen=True)
class Trial:
    arch: Architecture
    recipe: Recipe
    seed: int
    start: Path | None = None
    """A model or a supernet that gives the first weights."""
    torchreid: str | None = None
    """The start's architecture, if it is a torchreid checkpoint."""
    imprints: bool = False
    """Whether the new classifier starts at each person's mean features. A random one would undo them."""


@dataclass(frozen=True)
class Outcome:
    network: Network
    length: Length
    validation: Validation | None
    """A supernet is scored by its most likely path."""
    lmda: float
    """The last temperature."""


def cost_of(arch: Architecture, size: Size) -> Cost:
    target = CostTarget(arch, size)
    return {"params": count_params(target), "macs": count_macs(target)}


def first_network(trial: Trial, identities: int) -> tuple[Network, bool]:
    """With a new classifier, so the start may have learnt other people; and whether that was a supernet."""
    recipe, start = trial.recipe, trial.start
    sampled = isinstance(recipe, SupernetRecipe) and recipe.mode == "sampled"
    weights = "none" if start else recipe.weights
    network = new_network(trial.arch, identities, recipe.init, trial.seed, sampled=sampled, weights=weights)
    if start is None:
        return network, False
    if trial.torchreid:
        checkpoint = load_torchreid_model(trial.torchreid, locate_model(start))
        inherit(network.trunk.stem.get_submodule("model"), checkpoint.state_dict(), start)
        return network, False
    source = load_model(start)[0]
    if source.arch.towers < trial.arch.towers:
        inherit_in_towers(network, source, start)
    else:
        inherit(network, source.state_dict(), start)
    return network, source.choices is not None


def run_trial(
    trial: Trial,
    data: TrainingSet,
    validation: TrainingSet | None,
    runtime: Runtime,
    folder: RunFolder,
    gates_for: Callable[[Network], Gates] | None = None,
    labeller: Labeller | None = None,
) -> Outcome:
    """Goes on from the checkpoints in `folder`, if there are any."""
    runtime.dist_env.wait_for_all()  # each machine has decoded the images for itself
    if runtime.dist_env.on_rank0(Checkpoints(folder, trial.recipe.stage).exist) and trial.start:
        trial = Trial(trial.arch, trial.recipe.model_copy(update={"weights": "none"}), trial.seed)
    network, from_supernet = first_network(trial, data.num_identities)
    network.to(runtime.device)
    if from_supernet:
        refresh_statistics(network, data, trial.seed)
    if trial.imprints:
        imprint_classifier(network, data)
    trainer = Trainer(
        network, data, trial.recipe, runtime, trial.seed, gates_for(network) if gates_for else None, labeller
    )

    def validate() -> Validation:
        assert validation is not None
        choices = network.choices
        return validation_scores(
            path_of(network, choices.path(), data, trial.seed) if choices else network, validation
        )

    length = TrainingLoop(trainer, folder, validate if validation else None).run()
    scores = runtime.dist_env.on_rank0(validate) if validation else None
    return Outcome(network.eval(), length, scores, trainer.engine.lmda)
