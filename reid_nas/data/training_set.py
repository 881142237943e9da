"""Join decoded training images with their labels, and hold out people from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reid_nas.data.dataset import (
    MIN_GAP,
    Crop,
    Dataset,
    Labels,
    dominant_person,
    encode,
    identities,
    image_key,
    labels_of,
    matchable_people,
)
from reid_nas.data.store import Images, decoded
from reid_nas.data.tracks import track_spans
from reid_nas.preprocessing import Size
from reid_nas.results import Identities
from reid_nas.system.progress import log

FEWEST_COMPARED = 30
"""Agreement with a teacher needs this many unlabelled crops. On fewer, all models rank much alike."""


def is_bare(source: Dataset) -> bool:
    """Return whether a source is crops with no labels, each of which is then a track of its own."""
    return source.tracks and len(identities(source.train)) == len(source.train)


def person_name(source_index: int, pid: str) -> str:
    """Return a person's name among those of all the sources. It stays the same when the data is moved."""
    return f"{source_index + 1}/{pid}"


def _person_names(sources: Sequence[Dataset]) -> list[str]:
    """Return the name of the person in each training image."""
    return [person_name(index, crop.pid) for index, source in enumerate(sources) for crop in source.train]


def draw_identities(
    sources: Sequence[Dataset], validation: float, logits: float, seed: int, has_teacher: bool = False
) -> Identities:
    """Hold out shares of the people for validation and for the architecture's logits.

    A share stays empty if fewer than two people would be left on either side. Unlabelled crops have no
    matches, so they are held out only for validation against a teacher.
    """
    everyone = list(dict.fromkeys(_person_names(sources)))
    matchable = {person_name(n, pid) for n, one in enumerate(sources) for pid in matchable_people(one.train)}
    # A person with most of the images stays in training, since their queries would decide every score.
    dominant = {
        person_name(n, found[0]) for n, one in enumerate(sources) if (found := dominant_person(one.train))
    }
    by_teacher = has_teacher and all(map(is_bare, sources))
    fewest = FEWEST_COMPARED if by_teacher else 2

    def drawn(share: float, among: Sequence[str]) -> tuple[str, ...]:
        eligible = [
            number
            for number, name in enumerate(among)
            if (name in matchable or by_teacher) and name not in dominant
        ]
        count = min(max(fewest, round(share * len(everyone))), len(eligible), len(among) - 2)
        if share == 0 or count < fewest:
            return ()
        chosen = np.random.default_rng(seed).permutation(eligible)[:count]
        return tuple(among[number] for number in sorted(chosen))

    given = {person_name(index, pid) for index, source in enumerate(sources) for pid in source.validation}
    if validation and len(given & matchable) >= 2:
        validated = tuple(name for name in everyone if name in given)
    else:
        if validation and given:
            log.warning("The validation split lacks two people with two images each, so others are drawn.")
        validated = drawn(validation, everyone)
    taken = set(validated)
    return Identities(
        logits=drawn(0 if by_teacher else logits, [name for name in everyone if name not in taken]),
        validation=validated,
    )


def _spans_of(source: Dataset) -> np.ndarray:
    return track_spans(source.train) if source.tracks else np.full((len(source.train), 2), np.nan)


@dataclass(frozen=True)
class TrainingSet:
    """Selects rows of a store of images, with identities numbered from 0."""

    images: Images
    rows: np.ndarray
    pids: np.ndarray
    camids: np.ndarray
    camera_names: tuple[str, ...]
    people: tuple[str, ...] = ()
    """The name of each identity."""
    spans: np.ndarray | None = None
    """[images, 2]: the first and last frame of each image's track, or NaN for a labelled person."""
    crops: Sequence[Crop] = ()
    """The crop of each row of the store."""
    same_camera: bool = False
    min_gap: float = MIN_GAP
    """These two say which matches count, as they do in a `Dataset`."""

    @classmethod
    def join(cls, sources: Sequence[Dataset], size: Size) -> "TrainingSet":
        """Decode the training splits of the sources into one set."""
        crops = [(source.name, crop) for source in sources for crop in source.train]
        cameras = [
            (f"{name} " if len(sources) > 1 else "") + (crop.camid or "unknown") for name, crop in crops
        ]
        people = _person_names(sources)
        has_tracks = any(source.tracks for source in sources)
        return cls(
            decoded([crop.path for _, crop in crops], size),
            np.arange(len(crops)),
            encode(people),
            encode(cameras),
            tuple(dict.fromkeys(cameras)),
            tuple(dict.fromkeys(people)),
            np.concatenate([_spans_of(source) for source in sources]) if has_tracks else None,
            [crop for _, crop in crops],
            same_camera=all(source.same_camera for source in sources),
            min_gap=sources[0].min_gap,
        )

    def images_at(self, size: Size) -> Images:
        """Return the same store at another image size."""
        return self.images if size == self.size else decoded([crop.path for crop in self.crops], size)

    @property
    def num_identities(self) -> int:
        return int(self.pids.max()) + 1

    @property
    def has_no_labels(self) -> bool:
        """Return whether each crop is a track of its own."""
        return self.spans is not None and self.num_identities == len(self.pids)

    @property
    def size(self) -> Size:
        return self.images.shape[1], self.images.shape[2]

    def set_aside(self, people: Iterable[str]) -> "tuple[TrainingSet, TrainingSet | None]":
        """Split the set into everyone else, and these people."""
        names = set(people)
        if not names:
            return self, None
        aside = np.array([name in names for name in self.people])[self.pids]
        return self.subset(~aside), self.subset(aside)

    def first_people(self, images: int) -> "TrainingSet":
        """Return the first identities, at least two, that together have about this many images."""
        return self.subset(self.pids < max(2, np.searchsorted(np.cumsum(np.bincount(self.pids)), images)))

    def with_site_repeated(self) -> "TrainingSet":
        """Repeat the first source's images until they are about as many as those of all the others."""
        of_site = np.array([name.startswith(person_name(0, "")) for name in self.people])[self.pids]
        repeats = round(int((~of_site).sum()) / max(1, int(of_site.sum())))
        if repeats < 2 or self.has_no_labels:  # a repeated unlabelled crop would look like a track
            return self
        return self.subset(np.repeat(np.arange(len(self.rows)), np.where(of_site, repeats, 1)))

    def subset(self, keep: np.ndarray) -> "TrainingSet":
        """Return the images that a mask or an array of positions selects."""
        pids, spans = self.pids[keep].tolist(), None if self.spans is None else self.spans[keep]
        people = tuple(self.people[pid] for pid in dict.fromkeys(pids))
        return replace(
            self,
            rows=self.rows[keep],
            pids=encode(pids),
            camids=self.camids[keep],
            people=people,
            spans=spans,
        )

    def labels_against_itself(self) -> Labels:
        """Return labels for scoring the set with every image as both a query and a gallery item.

        The matches are those that the test would count. If only one camera saw a person, its images count.
        """
        # The sources may use the same names, so people and cameras go by their numbers.
        crops = [
            self.crops[row]._replace(pid=str(pid), camid=self.crops[row].camid and str(camera))
            for row, pid, camera in zip(self.rows, self.pids, self.camids, strict=True)
        ]
        of_tracks = self.spans is not None and not np.isnan(self.spans).any()
        labels = labels_of(crops, crops, self.same_camera, self.min_gap, of_tracks)
        alone = ~labels._replace(footage=None).matched()
        cameras = np.where(alone, -1 - encode(map(image_key, crops)), labels.query_camids)
        labels = labels._replace(query_camids=cameras, gallery_camids=cameras)
        if labels.footage and not labels.matched().any():  # every track is too short for the gap
            return labels._replace(footage=labels.footage._replace(min_gap=0.0))
        return labels
