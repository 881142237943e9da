"""Pages on which a person can check each link between tracks."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from reid_nas.data.dataset import Crop
from reid_nas.data.tracks import track_of
from reid_nas.report.page import template
from reid_nas.report.pictures import Pictures
from reid_nas.system.files import write_text

_PEOPLE_PER_PAGE = 1000


class Linked(NamedTuple):
    person: object
    crop: Crop
    cosine: float
    """The track's mean cosine to its person's other tracks."""


def page_of(table: Path, number: int) -> Path:
    return table.with_name(f"{table.stem}{'' if number == 1 else f'-{number}'}.html")


def write_link_pages(linked: Iterable[Linked], table: Path, threshold: float) -> None:
    """The people with the weakest links come first, since those are the ones to check."""
    by_person: dict[object, list[Linked]] = {}
    for track in sorted(linked, key=lambda track: track.cosine):
        by_person.setdefault(track.person, []).append(track)
    people = list(by_person.values())
    starts = range(0, max(1, len(people)), _PEOPLE_PER_PAGE)
    names = [page_of(table, number).name for number in range(1, len(starts) + 1)]
    earlier = page_of(table, 1).read_bytes() if page_of(table, 1).is_file() else b""
    for surplus in (page_of(table, number) for number in count(len(names) + 1)):
        if f'"./{quote(surplus.name)}"'.encode() not in earlier:
            break
        surplus.unlink(missing_ok=True)  # its links are outdated, and it shows people
    with Pictures(page_of(table, 1)) as pictures:
        for name, start in zip(names, starts, strict=True):
            page = template("links.html").render(
                name=table.name,
                threshold=threshold,
                total=len(people),
                people=people[start : start + _PEOPLE_PER_PAGE],
                pages=names,
                thumbnail=pictures.thumbnail,
                track_of=track_of,
            )
            write_text(table.with_name(name), page)
