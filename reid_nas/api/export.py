"""Files for other runtimes."""

from pathlib import Path

from reid_nas.config_files import Overrides
from reid_nas.jobs.settings import model_settings, torchreid_size
from reid_nas.preprocessing import INPUTS, InputKind
from reid_nas.results import Result
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike


def export_model(
    model: PathLike,
    out: PathLike,
    *,
    input: InputKind | None = None,
    int8: bool = False,
    data: PathLike | None = None,
    torchreid: str | None = None,
    camera: str | None = None,
    overrides: Overrides | None = None,
) -> Result:
    """Write a model for another runtime, after checking the export against it.

    Args:
        model: A run folder, a .safetensors or an .onnx.
        out: The file to write: an .onnx, a .pt2 (torch.export), or a .json of the architecture alone.
        input: What the .onnx takes: `normalised` (boxmot), `rgb01` (Ultralytics) or `bgr255` (OpenCV,
            OpenVINO). By default `normalised`, or what `model` takes if that is an .onnx.
        int8: Quantise the .onnx to 8 bits.
        data: With `int8`, the dataset whose training crops calibrate the ranges.
        torchreid: The architecture's name, if `model` is a torchreid checkpoint.
        camera: For an adapted model, the camera whose statistics go into the file.
        overrides: Config values by dotted key, such as `{"data.height": 384}` for a torchreid checkpoint.

    Returns:
        The file's `path`. For a network, also its `input`, `size` and `latency_ms`, with the check's
        result: `error`, or in 8 bits `cosine`.
    """
    if int8 != (data is not None):
        raise InputError("--int8 and --data go together: the training crops calibrate the 8-bit ranges.")
    if input is not None and input not in INPUTS:
        raise InputError(f"--input {input} is not known. Choose one of {', '.join(INPUTS)}.")
    command = "export --int8" if int8 else "export"
    with model_settings(command, overrides) as settings:
        from reid_nas.export.source import open_source
        from reid_nas.jobs.export import export

        source = open_source(
            Path(model), torchreid, torchreid_size(torchreid, settings, overrides or {}), camera
        )
        return export(source, Path(out), Path(data) if data else None, settings.data, input)
