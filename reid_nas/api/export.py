"""Files for other runtimes."""

from pathlib import Path

from reid_nas.api.settings import model_settings
from reid_nas.runs.results import Result
from reid_nas.spec.loading import Overrides
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def export_model(
    model: PathLike,
    out: PathLike,
    *,
    int8: bool = False,
    data: PathLike | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Write .onnx, .pt2 or .json, by the suffix of `out`. `int8` calibrates on `data`'s training crops."""
    if int8 != (data is not None):
        raise InputError("--int8 and --data go together: the training crops calibrate the 8-bit ranges.")
    with model_settings("export", overrides) as settings:
        from reid_nas.jobs.export import export

        return export(Path(model), Path(out), Path(data) if data else None, settings.data)
