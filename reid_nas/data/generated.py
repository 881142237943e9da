"""Draw pedestrians for the demo and the tests, and save them in Market-1501's layout.

People differ in clothing, which has so few colours that many people share each one. Pose, background and
occlusion change with every image. Light and sharpness change with the camera, so an image's average
colour says more about the camera than about the person.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from reid_nas.data.dataset import GENERATED_MARK
from reid_nas.system.files import cache_folder

HEIGHT, WIDTH = 128, 64
_CLOTHES = (
    *((40, 40, 45), (225, 225, 225), (130, 130, 130), (45, 45, 190), (170, 80, 40)),
    *((60, 150, 60), (50, 200, 215), (150, 70, 150), (50, 90, 140), (200, 190, 90)),
)
_SKIN = ((150, 180, 225), (110, 145, 195), (70, 95, 140))
_HAIR = ((25, 25, 30), (40, 70, 110), (110, 180, 205), (180, 180, 180))
_CROWDS_COLOURS = 4
_FOGGY_CAMERA, _GLARING_CAMERA = 3, 4
Colour = tuple[int, ...]


@dataclass(frozen=True)
class Person:
    top: Colour
    trim: Colour
    bottom: Colour
    shoes: Colour
    bag: Colour | None
    skin: Colour
    hair: Colour
    pattern: int
    shorts: bool
    build: int

    @classmethod
    def draw(cls, rng: np.random.Generator, colours: int = len(_CLOTHES)) -> "Person":
        top, trim, bottom, shoes, bag = (_CLOTHES[i] for i in rng.integers(colours, size=5))
        skin, hair = _SKIN[rng.integers(len(_SKIN))], _HAIR[rng.integers(len(_HAIR))]
        pattern, shorts, build = int(rng.integers(4)), rng.random() < 0.35, int(rng.integers(10, 15))
        return cls(
            top, trim, bottom, shoes, bag if rng.random() < 0.4 else None, skin, hair, pattern, shorts, build
        )


def _draw_clutter(image: np.ndarray, rng: np.random.Generator, top: int) -> None:
    x, y = int(rng.integers(-20, WIDTH)), int(rng.integers(top, HEIGHT))
    far = (x + int(rng.integers(15, 45)), y + int(rng.integers(15, 60)))
    cv2.rectangle(image, (x, y), far, rng.integers(30, 226, 3).tolist(), cv2.FILLED)


def draw_figure(image: np.ndarray, person: Person, rng: np.random.Generator) -> None:
    x, y = WIDTH // 2 + int(rng.integers(-7, 8)), int(rng.integers(-5, 6))
    half, stride = round(person.build * rng.uniform(0.8, 1.1)), int(rng.integers(0, 11))
    for side in (-1, 1):
        hip, knee, foot = ((x + side * (5 + stride * part // 2), y + 68 + 24 * part) for part in range(3))
        cv2.line(image, knee, foot, person.skin if person.shorts else person.bottom, 8)
        cv2.line(image, hip, knee, person.bottom, 10)
        cv2.ellipse(image, (foot[0], foot[1] + 3), (7, 4), 0, 0, 360, person.shoes, cv2.FILLED)
        hand = (x + side * (half + int(rng.integers(1, 9))), y + 64)
        cv2.line(image, (x + side * half, y + 30), hand, person.top, 6)
        cv2.circle(image, hand, 3, person.skin, cv2.FILLED)
    cv2.rectangle(image, (x - half, y + 26), (x + half, y + 66), person.top, cv2.FILLED)
    if person.pattern == 1:
        for row in range(y + 32, y + 64, 12):
            cv2.line(image, (x - half + 2, row), (x + half - 2, row), person.trim, 4)
    elif person.pattern == 2:
        cv2.line(image, (x, y + 29), (x, y + 63), person.trim, 7)
    elif person.pattern == 3:
        cv2.circle(image, (x, y + 43), 7, person.trim, cv2.FILLED)
    if person.bag:
        centre = (x + int(rng.choice([-1, 1])) * (half + 3), y + 58)
        cv2.ellipse(image, centre, (6, 10), 0, 0, 360, person.bag, cv2.FILLED)
    cv2.circle(image, (x, y + 16), 8, person.skin, cv2.FILLED)
    cv2.ellipse(image, (x, y + 14), (9, 8), 0, 180, 360, person.hair, cv2.FILLED)


def _draw_in_a_crowd(image: np.ndarray, person: Person, rng: np.random.Generator) -> None:
    """Draw a person in front of a passer-by, and frame them loosely, as a detector would."""
    for figure, shift in (
        (Person.draw(rng, _CROWDS_COLOURS), rng.choice([-1, 1]) * rng.integers(12, 26)),
        (person, 0),
    ):
        image[:] = np.roll(image, -shift, axis=1)
        draw_figure(image, figure, rng)
        image[:] = np.roll(image, shift, axis=1)
    framing = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), rng.uniform(-8, 8), rng.uniform(0.75, 1.3))
    image[:] = cv2.warpAffine(image, framing, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REPLICATE)
    _draw_clutter(image, rng, top=0)


def _in_changing_light(image: np.ndarray, camera: int, rng: np.random.Generator) -> np.ndarray:
    """Add fog or coloured glare to the images of two cameras, with a different strength in each image.

    Instance normalisation can undo either, but would remove real colours from the clear cameras. This gives a
    switch gate a real choice to make.
    """
    if camera == _FOGGY_CAMERA:
        return image + rng.uniform(0.4, 0.8) * (rng.uniform(170, 230) - image)
    if camera == _GLARING_CAMERA:
        return 0.7 * image + rng.uniform(0, 1, 3) * (70, 50, 120)
    return image


def _photograph(person: Person, camera: int, rng: np.random.Generator, hard: bool) -> np.ndarray:
    look = np.random.default_rng(camera)
    image = np.full((HEIGHT, WIDTH, 3), look.integers(60, 200, 3), np.uint8)
    for _ in range(5):
        _draw_clutter(image, rng, top=-30)
    (_draw_in_a_crowd if hard else draw_figure)(image, person, rng)
    if rng.random() < 0.25:
        _draw_clutter(image, rng, top=HEIGHT // 2)
    light = look.uniform(0.8, 1.15, 3) * look.uniform(0.7, 1.1) * rng.uniform(0.85, 1.15)
    blurred = cv2.GaussianBlur(image, (0, 0), look.uniform(0.5, 1.5))
    lit = _in_changing_light(blurred * light, camera, rng) if hard else blurred * light
    return np.clip(lit + rng.normal(0, 5, (HEIGHT, WIDTH, 1)), 0, 255).astype(np.uint8)


def generate(
    root: Path,
    train: int,
    test: int,
    cameras: int = 4,
    shots: int = 3,
    seed: int = 0,
    hard: bool = False,
) -> None:
    """Write `shots` images from each camera of `train` + `test` people.

    With `hard`, the people stand in a crowd and wear fewer colours, and two of the cameras have poor light.
    """
    rng = np.random.default_rng(seed)
    for folder in ("bounding_box_train", "query", "bounding_box_test"):
        (root / folder).mkdir(parents=True)
    for pid in range(1, train + test + 1):
        person = Person.draw(rng, _CROWDS_COLOURS if hard else len(_CLOTHES))
        for camera in range(1, cameras + 1):
            for shot in range(shots):
                folder = "bounding_box_train" if pid <= train else "bounding_box_test" if shot else "query"
                encoded = cv2.imencode(".jpg", _photograph(person, camera, rng, hard))[1]
                (root / folder / f"{pid:04d}_c{camera}s1_{shot:06d}_00.jpg").write_bytes(encoded.tobytes())
    mark_generated(root)


def mark_generated(root: Path) -> None:
    (root / GENERATED_MARK).write_text("These pedestrians were drawn by reid-nas. None is a real person.\n")


def demo_dataset() -> Path:
    """Return the folder of the demo's dataset, which is drawn on the first call."""
    root = cache_folder("demo-3") / "generated"
    with FileLock(root.with_name("lock")):
        if not (root / GENERATED_MARK).exists():
            shutil.rmtree(root, ignore_errors=True)
            generate(root, train=250, test=100, hard=True)
    return root
