"""From the arguments of a public function to its config."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from reid_nas.config import Config
from reid_nas.config_files import Overrides, keys_given, load_config
from reid_nas.spec.effects import idle_in_command, name_idle_keys
from reid_nas.system.files import PathLike


@contextmanager
def model_settings(command: str, overrides: Overrides | None) -> Iterator[Config]:
    """The config of a job that trains nothing, with its thread count in force."""
    settings = load_config("cpu", overrides)
    given = keys_given(None, overrides or {}, "cpu")
    name_idle_keys(given, idle_in_command(command, given))
    from reid_nas.system.hardware import using_threads

    with using_threads(settings.threads):
        yield settings


Locations = PathLike | Sequence[PathLike]


def listed(locations: Locations) -> list[str]:
    return [
        os.fspath(one) for one in ([locations] if isinstance(locations, str | os.PathLike) else locations)
    ]
