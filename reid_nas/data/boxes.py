"""A box travels in its image's path, as a W3C media fragment: `frame.jpg#xywh=4,0,24,32`."""

import re
from typing import NamedTuple

_FRAGMENT = re.compile(r"(.*)#xywh=(\d{1,9}),(\d{1,9}),(\d{1,9}),(\d{1,9})", re.ASCII | re.DOTALL)


class Box(NamedTuple):
    """In pixels of the upright image, from its top left corner."""

    x: int
    y: int
    width: int
    height: int


def join_box(file: str, box: Box | None) -> str:
    return f"{file}#xywh={','.join(map(str, box))}" if box else file


def split_box(path: str) -> tuple[str, Box | None]:
    match = "#" in path and _FRAGMENT.fullmatch(path)
    return (match[1], Box(*map(int, match.groups()[1:]))) if match else (path, None)
