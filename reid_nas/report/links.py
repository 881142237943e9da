"""The page on which a person can check the links between tracks."""

from collections.abc import Iterable
from typing import NamedTuple

from reid_nas.data.dataset import Crop
from reid_nas.data.tracks import track_of
from reid_nas.report import template
from reid_nas.report.pictures import Pictures

_MOST_PEOPLE = 5000


class Linked(NamedTuple):
    person: int
    crop: Crop
    cosine: float
    """The track's mean cosine to its person's other tracks."""


def links_page(tracks: Iterable[Linked], name: str, pictures: Pictures) -> bytes:
    """Render the page. The people with the weakest links come first, since those are the ones to check."""
    by_person: dict[int, list[Linked]] = {}
    for track in sorted(tracks, key=lambda track: track.cosine):
        by_person.setdefault(track.person, []).append(track)
    people = [own for own in by_person.values() if len(own) > 1]
    page = template("links.html").render(
        name=name, total=len(people), people=people[:_MOST_PEOPLE], pictures=pictures, track_of=track_of
    )
    return page.encode(errors="backslashreplace")
