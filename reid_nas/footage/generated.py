"""Generate videos of drawn pedestrians, with the tracks that a tracker would write."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from filelock import FileLock

from reid_nas.data.generated import HEIGHT, WIDTH, Person, draw_figure
from reid_nas.system.files import cache_folder, write_text

PEOPLE_FILE = "people.csv"
"""Who each track really is, in the columns camid,track,person."""
FPS = 10
_SCENE = (176, 480)
_FRAMES_BETWEEN_ENTRIES, _FRAMES_AWAY = 12, 25


class Recording(NamedTuple):
    video: Path
    tracks: Path
    camera: str


class _Visit(NamedTuple):
    person: int
    start: int
    lefts: np.ndarray
    """The box's left edge in each frame."""
    top: int


def _visits(people: int, rounds: int, rng: np.random.Generator) -> list[_Visit]:
    """Plan the visits. Everyone crosses the scene once in each round, most of them to the right."""
    visits: list[_Visit] = []
    back_at, start = [0] * people, 1
    for person in np.concatenate([rng.permutation(people) for _ in range(rounds)]).tolist():
        start = max(start, back_at[person])
        lefts = np.linspace(-WIDTH // 2, _SCENE[1] - WIDTH // 2, rng.integers(46, 54)).astype(int)
        top = int(rng.integers(_SCENE[0] - HEIGHT))
        visits.append(_Visit(person, start, lefts if rng.random() < 0.8 else lefts[::-1], top))
        back_at[person] = start + len(lefts) + _FRAMES_AWAY
        start += _FRAMES_BETWEEN_ENTRIES
    return visits


def _film(
    recording: Recording, people: Sequence[Person], visits: Sequence[_Visit], rng: np.random.Generator
) -> None:
    # With a margin on both sides, in which people come and go.
    street = np.full((_SCENE[0], _SCENE[1] + 2 * WIDTH, 3), rng.integers(60, 200, 3), np.uint8)
    for x, y, width, height in rng.integers((0, -30, 15, 15), (street.shape[1], _SCENE[0], 70, 70), (40, 4)):
        street[max(y, 0) : max(y + height, 0), x : x + width] = rng.integers(30, 226, 3)
    light, blur = np.diag(rng.uniform(0.8, 1.15, 3) * rng.uniform(0.7, 1.1)), rng.uniform(0.5, 1.5)
    writer = cv2.VideoWriter(str(recording.video), cv2.VideoWriter.fourcc(*"MJPG"), FPS, _SCENE[::-1])
    far_to_near = sorted(enumerate(visits, 1), key=lambda numbered: numbered[1].top)
    rows = []
    for frame in range(1, max(visit.start + len(visit.lefts) for visit in visits)):
        image = street.copy()
        for track, (person, start, lefts, top) in far_to_near:
            if start <= frame < start + len(lefts):
                left = int(lefts[frame - start])
                draw_figure(image[top : top + HEIGHT, left + WIDTH : left + 2 * WIDTH], people[person], rng)
                rows.append(f"{frame},{track},{left},{top},{WIDTH},{HEIGHT},1,-1,-1,-1\n")
        writer.write(cv2.transform(cv2.GaussianBlur(image[:, WIDTH:-WIDTH], (5, 5), blur), light))
    writer.release()
    write_text(recording.tracks, "".join(rows))


def _recordings(root: Path, cameras: int) -> list[Recording]:
    return [Recording(root / f"cam{n}.avi", root / f"cam{n}.txt", f"cam{n}") for n in range(1, cameras + 1)]


def generate_footage(
    root: Path, people: int = 24, visits: int = 2, cameras: int = 2, seed: int = 0
) -> list[Recording]:
    """Write a video and its tracks for each camera. Each visit of a person has a new track number."""
    rng = np.random.default_rng([seed, 1])  # other people than `generate` draws
    root.mkdir(parents=True, exist_ok=True)
    drawn, truth = [Person.draw(rng) for _ in range(people)], ["camid,track,person\n"]
    for recording in _recordings(root, cameras):
        seen = _visits(people, visits, rng)
        _film(recording, drawn, seen, rng)
        truth += [f"{recording.camera},{track},{visit.person + 1}\n" for track, visit in enumerate(seen, 1)]
    write_text(root / PEOPLE_FILE, "".join(truth))
    return _recordings(root, cameras)


def demo_footage() -> list[Recording]:
    root = cache_folder("demo-1") / "footage"
    with FileLock(root.with_name("footage.lock")):
        if not (root / PEOPLE_FILE).exists():
            shutil.rmtree(root, ignore_errors=True)
            generate_footage(root)
    return _recordings(root, 2)
