"""`compress`: another name for `run` from one model, with a limit on latency."""

import os

from reid_nas.config_files import Overrides, read_request
from reid_nas.jobs.run import run
from reid_nas.jobs.settings import Locations
from reid_nas.preprocessing import InputKind
from reid_nas.results import Result
from reid_nas.retrieval.loader import open_model
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def compress(
    model: PathLike,
    data: Locations,
    *,
    speedup: float | None = None,
    torchreid: str | None = None,
    input: InputKind | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    targets: Locations = (),
    time_on: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Make a model faster, as `run(data, start_from=model, speedup=speedup)` does.

    Args:
        model: A run folder, a .safetensors, a torchreid checkpoint, or an .onnx of any origin.
        data: Crops like those that the model will see: labelled, tracks, or a bare folder.
        speedup: How many times as fast the result must be. Or set `search.max_latency_ms`.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        input: What another program's .onnx takes, such as `rgb255`. By default the crops tell.
        out: The run folder; by default `runs/<dataset>`.
        config: A preset's name or a YAML file; by default `compress`.
        targets: Labelled datasets that are only scored, with both models.
        time_on: A command that starts Python on the device to time on, such as `ssh pi python3`.
        overrides: Config values by dotted key, such as `{"train.minutes": 30}`.

    Returns:
        `metrics.json`, with the run's `folder`. It has the `verdict`, the `original`'s scores and latency,
        the `speedup`, and the `agreement` of the two models' rankings of held-out crops.
    """
    open_model(os.path.expanduser(model), torchreid, input=input)  # to refuse an option that does not suit it
    asked = read_request(config, overrides)
    if speedup is None and not (asked.value("search.speedup") or asked.value("search.max_latency_ms")):
        raise InputError("Say how fast the result must be, with --speedup or search.max_latency_ms.")
    option = input or torchreid
    return run(
        data,
        start_from=os.fspath(model) + (f"#{option}" if option else ""),
        speedup=speedup,
        out=out,
        config=config,
        targets=targets,
        time_on=time_on,
        overrides=overrides,
    )
