"""The names and the order of a network's weights, which stored models and checkpoints rely on."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")
_ORDER = ("trunk.stem", "trunk.stages", "head.branches.0", "trunk", "head")


def current_key(key: str) -> str:
    """Version 1 had no trunk, and kept the further towers' heads apart from the first."""
    if key.startswith(("stem.", "stages.", "side_stages.")):
        return f"trunk.{key}"
    if side := re.match(r"side_heads\.(\d{1,2})\.", key):
        return f"head.branches.{int(side[1]) + 1}.{key[side.end() :]}"
    return re.sub(r"^head\.(?=mix|project|neck)", "head.branches.0.", key)


def rename_version_1_keys(_: object, state: dict[str, Any], prefix: str, *__: object) -> None:
    """A hook for `load_state_dict`."""
    for key in [key for key in state if key.startswith(prefix)]:
        state[prefix + current_key(key.removeprefix(prefix))] = state.pop(key)


def in_stored_order(named: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """The first tower whole, then the others. An optimiser's state and a seed's weights go by position."""

    def place(item: tuple[str, T]) -> int:
        return next((n for n, prefix in enumerate(_ORDER) if item[0].startswith(prefix)), len(_ORDER))

    return sorted(named, key=place)
