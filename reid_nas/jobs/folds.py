"""The folds of a site's people on which the routes from a user's models are scored."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reid_nas.config import Config
from reid_nas.data.dataset import Crop, Dataset, Labels, dominant_person, labels_of, matchable_people
from reid_nas.data.training_record import people_trained_on
from reid_nas.data.training_set import FEWEST_COMPARED, TrainingSet, is_bare, person_name
from reid_nas.jobs.context import Run
from reid_nas.retrieval.loader import open_model_spec
from reid_nas.system.errors import InputError
from reid_nas.system.files import write_bytes
from reid_nas.training.teacher import MOST_COMPARED, Teacher
from reid_nas.training.trainer import Runtime

_FOLDS = 3
_CLUSTERING_DIM = 256


class Fold(NamedTuple):
    """A test of people that a short fit has not trained on."""

    crops: Sequence[Crop]
    queries: np.ndarray
    """Positions in `crops`, as `gallery` is."""
    gallery: np.ndarray
    labels: Labels


def draw_folds(site: Dataset, config: Config, training_hashes: str) -> tuple[tuple[str, ...], ...]:
    """Draw the folds of the site's people, until `starts.people` are in them or everyone is.

    A given model would flatter itself on the people that it was trained on, so others are taken if there
    are any. Bare crops have one fold.
    """
    everyone, dominant = list(dict.fromkeys(crop.pid for crop in site.train)), dominant_person(site.train)
    people = [pid for pid in matchable_people(site.train) if not (dominant and pid == dominant[0])]
    most_people = config.starts.people
    fold_size = min(math.ceil(len(everyone) / _FOLDS), most_people)
    if is_bare(site):
        people = everyone
        most_people = fold_size = min(max(FEWEST_COMPARED, len(people) // 10), MOST_COMPARED)
    elif len(people) < 2 or len(everyone) < 4:
        raise InputError(
            f"{site.root}: comparing starts needs four people, two of them with two images each. Add some."
        )
    elif len(unseen := sorted(set(people) - people_trained_on(training_hashes, site.train))) > 1:
        people = unseen
    people = np.random.default_rng(config.data.split_seed).permutation(people)[:most_people].tolist()
    num_folds = min(math.ceil(len(people) / fold_size), len(people) // 2)
    return tuple(tuple(person_name(0, pid) for pid in people[fold::num_folds]) for fold in range(num_folds))


def open_folds(run: Run, runtime: Runtime) -> list[Fold]:
    """Return the plan's folds as tests. In bare crops, the first given model says who is who."""
    site = TrainingSet.join(run.inputs.sources[:1], (8, 8))  # for its labels: models read the files
    held_out = [aside for people in run.plan.folds if (aside := site.set_aside(people)[1])]
    if site.has_no_labels:
        people = _guessed_people(run, runtime, source_index=0, model=0)
        return [_fold_of_bare_crops(site.crops, people, one.rows) for one in held_out]
    return [_fold_of_people(one, run.inputs.sources[0]) for one in held_out]


def _fold_of_people(held_out: TrainingSet, site: Dataset) -> Fold:
    """Return a test of held-out people, with the cameras in the roles that the site's own test gives them.

    A test in which some cameras query the others never has a negative from the query's camera. Those are
    the hardest negatives, so another model can be the best with them. In all other cases, every crop
    queries all the rest.
    """
    crops = [held_out.crops[row] for row in held_out.rows]
    query_cameras, gallery_cameras = ({crop.camid for crop in split} for split in (site.query, site.gallery))
    if query_cameras.isdisjoint(gallery_cameras):
        queries = np.flatnonzero([crop.camid in query_cameras for crop in crops])
        gallery = np.flatnonzero([crop.camid in gallery_cameras for crop in crops])
        labels = labels_of([crops[row] for row in queries], [crops[row] for row in gallery], site.same_camera)
        if labels.matched().any():
            return Fold(crops, queries, gallery, labels)
    everyone = np.arange(len(crops))
    return Fold(crops, everyone, everyone, held_out.labels_against_itself())


def _fold_of_bare_crops(crops: Sequence[Crop], people: np.ndarray, held_out: np.ndarray) -> Fold:
    """Return a test in which each held-out crop must find the other crops of its guessed person.

    This is fairer than agreement with the model's rankings, which rewards a shrunk copy for the same errors.
    """
    rows = np.flatnonzero(np.isin(people, people[held_out]))
    # Scoring ignores matches from the query's camera. With a camera for each crop, it ignores only the query.
    cameras = rows.copy()
    cameras[np.bincount(people)[people[rows]] == 1] = -1  # a crop with no other match may match itself
    labels = Labels(people[held_out], held_out, people[rows], cameras)
    queries, gallery = np.searchsorted(rows, held_out), np.arange(len(rows))
    return Fold([crops[row] for row in rows.tolist()], queries, gallery, labels)


def with_pseudo_labels(run: Run, runtime: Runtime, teacher: int) -> Run:
    """Cluster each bare source into people by the teacher's features, if other sources have labels.

    Otherwise each crop would be a person of its own, and be pushed from that person's other crops. Where all
    the crops are bare, the trainer joins them. `teacher` is the number of a given model.
    """
    sources = list(run.inputs.sources)
    for number, source in enumerate(sources):
        if is_bare(source) and not all(map(is_bare, run.inputs.sources)):
            people = _guessed_people(run, runtime, number, teacher)
            train = [
                crop
                if person_name(number, crop.pid) in run.plan.folds[0]
                else crop._replace(pid=f"person-{person}")
                for crop, person in zip(source.train, people, strict=True)
            ]
            # The site's fold keeps one label for each crop, so the site is marked as having no true labels.
            sources[number] = replace(source, train=train, tracks=number == 0)
    return replace(run, inputs=replace(run.inputs, sources=sources))


def _guessed_people(run: Run, runtime: Runtime, source_index: int, model: int) -> np.ndarray:
    """Return a person for each crop of a bare source, as one of the given models clusters them."""

    def guess() -> np.ndarray:
        teacher = run.config.starts.models[model]
        data = TrainingSet.join([run.inputs.sources[source_index]], open_model_spec(teacher).size)
        return Teacher(teacher, data, _CLUSTERING_DIM, runtime.device).people_in(data)[0]

    file = run.folder.short_fits / f"people-{source_index}-model-{model}.npy"
    return runtime.dist_env.on_rank0(lambda: stored_array(file, guess))


def stored_array(file: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array in a file, which is first computed if it is not there."""
    if not file.exists():
        np.save(content := io.BytesIO(), compute())
        file.parent.mkdir(exist_ok=True)
        write_bytes(file, content.getvalue())
    return np.asarray(np.load(file))
