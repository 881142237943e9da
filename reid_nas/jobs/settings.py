"""From the arguments of a public function to its config."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from reid_nas.config import Config
from reid_nas.config_files import Overrides, keys_given, load_config
from reid_nas.preprocessing import Size
from reid_nas.spec.effects import idle_in_command, name_idle_keys
from reid_nas.system.files import PathLike

if TYPE_CHECKING:
    from reid_nas.retrieval.embedder import Embedder


@contextmanager
def model_settings(command: str, overrides: Overrides | None) -> Iterator[Config]:
    """The config of a job that trains nothing, with its thread count in force."""
    settings = load_config("cpu", overrides)
    given = keys_given(None, overrides or {}, "cpu")
    name_idle_keys(given, idle_in_command(command, given))
    from reid_nas.system.hardware import using_threads

    with using_threads(settings.threads):
        yield settings


def torchreid_size(torchreid: str | None, settings: Config, overrides: Overrides) -> Size | None:
    """What the user asked for, if anything, completed by the model's usual size."""
    from reid_nas.models.torchreid_zoo import usual_size

    keys = ("data.height", "data.width")
    height, width = (
        side if key in overrides else usual
        for key, side, usual in zip(keys, settings.data.size, usual_size(torchreid or ""), strict=True)
    )
    return (height, width) if overrides.keys() & keys else None


def open_embedder(
    model: PathLike, torchreid: str | None, settings: Config, overrides: Overrides, camera: str | None = None
) -> "Embedder":
    from reid_nas.retrieval.embedder import Embedder

    size = torchreid_size(torchreid, settings, overrides)
    return Embedder.load(model, device=settings.device, torchreid=torchreid, size=size, camera=camera)


Locations = PathLike | Sequence[PathLike]


def listed(locations: Locations) -> list[str]:
    return [
        os.fspath(one) for one in ([locations] if isinstance(locations, str | os.PathLike) else locations)
    ]
