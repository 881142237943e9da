"""A trained model as a file for another runtime."""

from pathlib import Path

import numpy as np
from torch import Tensor

from reid_nas.arch import SWITCH
from reid_nas.config import DataConfig
from reid_nas.config_files import Overrides
from reid_nas.data.checks import readable_images
from reid_nas.data.images import normalise, read_image, resize
from reid_nas.data.inputs import open_dataset
from reid_nas.export.writer import export_code, export_onnx, export_pt2
from reid_nas.jobs.settings import model_settings
from reid_nas.preprocessing import InputKind, Size
from reid_nas.report.figure import draw, draw_architecture
from reid_nas.results import Result
from reid_nas.retrieval.loader import Model, open_models, require_input_used
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import PathLike
from reid_nas.system.outputs import require_replaceable, write_output

_SUFFIXES = (".onnx", ".pt2", ".py", ".json", ".svg")
_CALIBRATION_IMAGES = 296


def export_model(
    model: PathLike,
    out: PathLike,
    *,
    input: InputKind | None = None,
    int8: bool = False,
    data: PathLike | None = None,
    torchreid: str | None = None,
    camera: str | None = None,
    overwrite: bool = False,
    overrides: Overrides | None = None,
) -> Result:
    """Write a model for another runtime, after checking the export against it.

    Args:
        model: A run folder, a .safetensors, a torchreid checkpoint or an .onnx.
        out: The file to write: an .onnx, a .pt2 (torch.export), a .json of the architecture alone, an
            .svg that draws it, or a .py of code that needs only torch, with its `weights` in a
            .safetensors of the same name.
        input: What the .onnx takes: `rgb01`, `rgb255` or `bgr255`; or by default `normalised`, which
            also recognises the first two. An .onnx of ours keeps its input unless this is given. For
            another program's, this says what it takes already.
        int8: Quantise the .onnx to 8 bits.
        data: With `int8`, a dataset, tracks or a folder of crops, which calibrate the ranges.
        torchreid: The architecture of a torchreid checkpoint, where its weights fit several.
        camera: For an adapted model, the camera whose statistics go into the file.
        overwrite: Replace a file that is not an untouched export.
        overrides: Config values by dotted key, such as `{"data.height": 384}` for a torchreid checkpoint.

    Returns:
        The file's `path`. For a network, also its `input`, `size` and `latency_ms`, with the check's
        result: `error`, or in 8 bits `cosine`.
    """
    path, suffix = Path(out), Path(out).suffix.lower()
    if int8 != (data is not None):
        raise InputError("--int8 and --data go together: the crops calibrate the 8-bit ranges.")
    is_converted = int8 or input not in (None, "normalised")
    run = RunFolder(Path(model))
    if suffix == ".svg" and run.search.read() and not (is_converted or camera or torchreid or overrides):
        require_replaceable(path, "export", overwrite)  # a search's result is drawn before it is trained, too
        write_output(path, draw_architecture(run.read_arch()), "export")
        return {"path": str(path)}
    with model_settings("export --int8" if int8 else "export", overrides) as settings:
        (source,) = open_models([model], torchreid, (settings.data.height, settings.data.width), input)
        source = source.for_camera(camera)
        if source.is_foreign:
            require_input_used([source], input)
        if is_converted and suffix != ".onnx":
            raise InputError(f"--out {out}: the name must end in .onnx for --int8 or --input.")
        _protect_run(source, path, is_converted or camera is not None)
        require_replaceable(path, "export", overwrite, _SUFFIXES)
        if suffix == ".py":
            _protect_run(source, _weights_beside(path), is_changed=True)
            require_replaceable(_weights_beside(path), "export", overwrite)
        crops = _calibration_crops(data, source.size, settings.data) if data else None
        return {"path": str(path)} | _export(source, path, input or source.input, crops)


def _export(source: Model, out: Path, kind: InputKind, crops: Tensor | None) -> Result:
    suffix, arch = out.suffix.lower(), source.arch
    if arch and arch.choices():
        raise InputError(
            f"{source.path} is a supernet. Train its result with `train --inherit`, and export that."
        )
    result: Result = {"has_switch": bool(arch and any(SWITCH in cell.operation for _, cell in arch.cells()))}
    if suffix == ".json":
        if arch is None:
            raise InputError(f"{source.path} is another program's, and has no arch.json. Export an .onnx.")
        write_output(out, f"{arch.model_dump_json(indent=1)}\n".encode(), "export")
        return result
    if suffix == ".svg":
        write_output(out, _figure(source), "export")
        return result
    result |= {"input": kind, "size": list(source.size), "recognises_input": False}
    if suffix == ".onnx":
        result["recognises_input"] = kind == "normalised" and not source.is_foreign
        return result | export_onnx(source, out, kind, crops)
    if source.module is None:
        raise InputError(
            f"{source.path} cannot become a {suffix}. Give a run folder or a .safetensors model."
        )
    if suffix == ".py":
        return result | export_code(source, out, _weights_beside(out))
    return result | export_pt2(source, out)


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


def _protect_run(source: Model, out: Path, is_changed: bool) -> None:
    """Not even --overwrite replaces the model or a run's files. A run's model may write its own again."""
    if out.exists() and out.samefile(source.path):
        raise InputError(f"{out} is the model itself. Choose another --out.")
    run = RunFolder(out.parent)
    is_the_runs = source.path.resolve() in (run.model_file.resolve(), run.onnx_file.resolve())
    repairs = is_the_runs and not is_changed and out in (run.arch_file, run.onnx_file)
    if out in run.own_files() and run.has_record() and not repairs:
        raise InputError(f"{out} is one of its run's own files. Choose another --out.")


def _calibration_crops(data: PathLike, size: Size, options: DataConfig) -> Tensor:
    dataset = open_dataset(data, options, needs_test=False, needs_labels=False)
    crops = dataset.train or dataset.gallery
    rows = np.random.default_rng(0).permutation(len(crops))[:_CALIBRATION_IMAGES]
    paths = readable_images([Path(crops[row].path) for row in rows], options.skip_unreadable)
    return normalise(np.stack([resize(read_image(path), size) for path in paths]))
