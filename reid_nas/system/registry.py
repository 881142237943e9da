"""Look up operations, attentions and losses by name. Users can register their own."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import nn

from reid_nas.system.errors import InputError, did_you_mean

T = TypeVar("T")


class Registry(dict[str, T]):
    """Holds the parts of one `kind` by name. The `reserved` names cannot be registered."""

    def __init__(self, kind: str, built_in: Mapping[str, T], reserved: Sequence[str] = ()):
        super().__init__()
        self._kind, self._reserved, self._built_in = kind, reserved, set(built_in)
        for name, part in built_in.items():
            self.register(name, part)

    @property
    def users_own(self) -> list[str]:
        return [name for name in self if name not in self._built_in]

    def register(self, name: str, part: T) -> None:
        # A name becomes a key of a ModuleDict, so it cannot be one of that class's attributes.
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name) or hasattr(nn.ModuleDict(), name):
            raise InputError(
                f"'{name}' cannot name any {self._kind}. Use lower-case letters, digits and underscores."
            )
        if name in self._reserved or self.setdefault(name, part) is not part:
            raise InputError(f"The {self._kind} '{name}' exists already. Choose another name.")

    def find(self, name: str) -> T:
        if name not in self:
            raise InputError(
                f"Unknown {self._kind} '{name}'; {did_you_mean(name, [*self, *self._reserved])} "
                f"One of your own needs reid_nas.register_{self._kind} first, as in a --plugin."
            )
        return self[name]
