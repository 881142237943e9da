"""Write a trained model as a file for another runtime."""

from pathlib import Path

import numpy as np
from torch import Tensor

from reid_nas.arch import SWITCH
from reid_nas.config import DataConfig, LatencyConfig
from reid_nas.config_files import Overrides, dotted
from reid_nas.data.checks import readable_images
from reid_nas.data.inputs import open_dataset
from reid_nas.export.int8_embedder import CALIBRATION_IMAGES, calibration_images
from reid_nas.export.latency import Timer
from reid_nas.export.writer import export_code, export_onnx, export_pt2
from reid_nas.jobs.settings import model_settings
from reid_nas.preprocessing import InputKind
from reid_nas.report.figure import draw, draw_architecture
from reid_nas.results import Result
from reid_nas.retrieval.input_kind import MOST_CROPS, with_input_found
from reid_nas.retrieval.loader import Model, model_files, open_models, require_input_used
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import require_replaceable, write_output

_SUFFIXES = (".onnx", ".pt2", ".py", ".json", ".svg")


def export_model(
    model: PathLike,
    out: PathLike,
    *,
    input: InputKind | None = None,
    int8: bool = False,
    data: PathLike | None = None,
    torchreid: str | None = None,
    camera: str | None = None,
    time_on: str | None = None,
    overwrite: bool = False,
    overrides: Overrides | None = None,
) -> Result:
    """Write a model for another runtime, after checking the export against it.

    Args:
        model: A run folder, a .safetensors, a torchreid checkpoint or an .onnx.
        out: The file to write: an .onnx, a .pt2 (torch.export), a .json of the architecture alone, an
            .svg that draws it, or a .py of code that needs only torch, with its `weights` in a
            .safetensors of the same name.
        input: The values that the .onnx takes: `normalised` (the default), `centred`, `rgb01`, `rgb255` or
            `bgr255`. An .onnx of ours keeps its input unless this is given. Another program's graph is never
            converted, so for that this says what it takes already.
        int8: Quantise the .onnx to 8 bits.
        data: A dataset, tracks or a folder of crops. They calibrate `int8`, and show which input another
            program's .onnx takes.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        camera: For an adapted model, the camera whose statistics go into the file.
        time_on: A command that starts Python on the device where the .onnx is to be timed, such as
            `ssh pi python3`. By default it is timed on this machine.
        overwrite: Replace a file that is not an untouched export.
        overrides: Config values by dotted key, such as `{"latency.batch": 16}`.

    Returns:
        The file's `path`. For a network, also its `input` and `size`, with the check's result: `error`, or in
        8 bits `cosine`. An .onnx or a .pt2 has a `latency_ms`, and `timing` says what was timed.
    """
    path, suffix = Path(out), Path(out).suffix.lower()
    if int8 and data is None:
        raise InputError("--int8 needs --data: the crops calibrate the 8-bit ranges.")
    is_converted = int8 or input not in (None, "normalised")
    if is_converted and suffix != ".onnx":
        raise InputError(f"--out {out}: the name must end in .onnx for --int8 or --input.")
    if suffix != ".onnx" and (time_on or any(key.startswith("latency.") for key in dotted(overrides or {}))):
        raise InputError(f"--out {out}: the name must end in .onnx for --time-on or the latency keys.")
    run = RunFolder(Path(model))
    # A search's result can be drawn before it is trained, when the run has no model to open.
    if suffix == ".svg" and run.search.read() and not (data or camera or torchreid or overrides):
        require_replaceable(path, "export", overwrite)
        write_output(path, draw_architecture(run.read_arch()), "export")
        return {"path": str(path)}
    with model_settings("export --int8" if data else "export", overrides) as settings:
        (source,) = open_models([model], torchreid, (settings.data.height, settings.data.width), input)
        source = source.for_camera(camera)
        if source.is_foreign:
            require_input_used([source], input)
        if data and not int8 and source.known_input:
            raise InputError(f"--data has no use without --int8, since the input of {source.path} is known.")
        if source.arch and source.arch.choices():
            raise InputError(
                f"{source.path} is a supernet. Train its result with `train --inherit`, and export that."
            )
        plain_input = None if int8 or camera else (input or source.known_input)
        _protect_run(source, path, plain_input)
        require_replaceable(path, "export", overwrite, _SUFFIXES)
        if suffix == ".py":
            _protect_run(source, _weights_beside(path), None)
            require_replaceable(_weights_beside(path), "export", overwrite)
        cells = source.arch.cells() if source.arch else ()
        result: Result = {"path": str(path), "has_switch": any(SWITCH in cell.operation for _, cell in cells)}
        if suffix != ".onnx":
            return result | _export_other(source, path)
        crops = _sample_of_crops(data, settings.data) if data else []
        if crops:
            source = with_input_found(source, crops)
        elif source.known_input is None:
            raise source.unknown_input("no --data was given to find it from")
        calibration = calibration_images(crops, source) if int8 else None
        return result | _export_timed(
            source, path, input or source.input, calibration, settings.latency, time_on
        )


def _export_timed(
    source: Model,
    out: Path,
    kind: InputKind,
    crops: Tensor | None,
    setting: LatencyConfig,
    time_on: str | None,
) -> Result:
    """Write an ONNX file, in 8 bits if there are `crops`, and time it."""
    if crops is not None:  # the timer must leave the source in full precision, for the comparison
        setting = setting.model_copy(update={"int8": False})
    timer = Timer(setting, time_on).checked()
    checked = export_onnx(source, out, kind, crops, timer)
    timing = timer.description | ({} if crops is None else {"precision": "int8"})
    about = {"input": kind, "input_was_found": source.input_was_found, "size": list(source.size)}
    return {**about, **checked, "timing": timing}


def _export_other(source: Model, out: Path) -> Result:
    """Write an architecture, a figure, code or a `torch.export` program."""
    suffix = out.suffix.lower()
    if suffix == ".json":
        if source.arch is None:
            raise InputError(
                f"{source.path} comes from another program, so it has no arch.json. Export an .onnx."
            )
        write_output(out, f"{source.arch.model_dump_json(indent=1)}\n".encode(), "export")
        return {}
    if suffix == ".svg":
        write_output(out, _figure(source), "export")
        return {}
    if source.module is None:
        raise InputError(
            f"{source.path} cannot become a {suffix}. Give a run folder or a .safetensors model."
        )
    checked = export_code(source, out, _weights_beside(out)) if suffix == ".py" else export_pt2(source, out)
    return {"input": source.input, "size": list(source.size)} | checked


def _figure(source: Model) -> bytes:
    if source.arch:
        return draw_architecture(source.arch.at_size(source.size))
    if source.module is None:
        raise InputError(
            f"{source.path} has no blocks to draw. Give the run or checkpoint that it came from."
        )
    return draw(source.module, source.size, source.torchreid or "")


def _weights_beside(code: Path) -> Path:
    return code.with_suffix(".safetensors")


def _protect_run(source: Model, out: Path, kind: InputKind | None) -> None:
    """Refuse to replace the model, or to put something else in the place of a run's own export.

    Only a run's own model may write the run's exports again, and each must keep its usual input. `kind` is
    the input of the new file, or None if that is quantised or for one camera. `require_replaceable` protects
    the run's other files.
    """
    if out.exists() and any(map(out.samefile, model_files(source.path))):
        raise InputError(f"{out} is the model itself. Choose another --out.")
    run = RunFolder(out.parent)
    usual_inputs = {run.arch_file: "normalised", run.onnx_file: "normalised", run.ultralytics_file: "rgb01"}
    usual_input = usual_inputs.get(out.parent / out.name.lower())  # some file systems ignore case
    is_runs_model = source.path.resolve() in map(Path.resolve, (run.model_file, *usual_inputs))
    if usual_input and run.has_record() and not (is_runs_model and kind == usual_input):
        raise InputError(f"{out} is one of its run's own files. Choose another --out.")


def _sample_of_crops(data: PathLike, options: DataConfig) -> list[str]:
    """Return the paths of some readable crops, in a random order."""
    dataset = open_dataset(data, options, needs_test=False, needs_labels=False)
    crops = dataset.train or dataset.gallery
    rows = np.random.default_rng(0).permutation(len(crops))[: max(MOST_CROPS, CALIBRATION_IMAGES)]
    return readable_images([Path(crops[row].path) for row in rows], options.skip_unreadable)
