"""A trained model as a file for another runtime."""

from pathlib import Path

import numpy as np
from torch import Tensor

from reid_nas.arch import SWITCH
from reid_nas.config import DataConfig
from reid_nas.data.checks import readable_images
from reid_nas.data.images import normalise, read_image, resize
from reid_nas.data.inputs import open_dataset
from reid_nas.export.inputs import with_input
from reid_nas.export.int8 import is_quantised
from reid_nas.export.source import Source
from reid_nas.export.writer import onnx_of, write_float, write_int8, write_pt2
from reid_nas.preprocessing import InputKind, Size
from reid_nas.results import Result
from reid_nas.retrieval.embedder import onnx_embedder
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError
from reid_nas.system.files import require_writable_file

_CALIBRATION_IMAGES = 296


def export(
    source: Source, out: Path, calibration: Path | None, options: DataConfig, input: InputKind | None = None
) -> Result:
    """With a dataset for `calibration`, the export is in 8 bits."""
    suffix, arch = out.suffix.lower(), source.arch
    _check_destination(source, out, calibration is not None, input)
    if arch and arch.choices():
        raise InputError(
            f"{source.path} is a supernet. Train its result with `train --inherit`, and export that."
        )
    result: Result = {
        "path": str(out),
        "has_switch": arch is not None and any(SWITCH in cell.operation for _, cell in arch.cells()),
    }
    if suffix == ".json":
        if arch is None:
            raise InputError(f"{source.path} is a torchreid model, which has no arch.json. Export an .onnx.")
        arch.save(out)
        return result

    kind = input or source.input
    result |= {"input": kind, "size": list(source.size)}
    if suffix == ".pt2":
        if isinstance(source.model, bytes):
            raise InputError(
                f"{source.path} cannot become a .pt2. Give a run folder or a .safetensors model."
            )
        return result | write_pt2(source.model, source.size, source.metadata, out)

    crops = _training_crops(calibration, source.size, options) if calibration else None
    if isinstance(source.model, bytes):
        if is_quantised(source.model):
            raise InputError(f"{source.path} is already in 8 bits. Export from the model that it came from.")
        content, reference = source.model, onnx_embedder(source.model).embed_batch
    else:
        content, reference = onnx_of(source.model, source.size, source.metadata), source.model
    content = with_input(content, kind)
    if crops is None:
        return result | write_float(content, reference, out)
    return result | write_int8(content, kind, reference, crops, out)


def _check_destination(source: Source, out: Path, int8: bool, input: InputKind | None) -> None:
    needs_onnx = int8 or input not in (None, "normalised")
    if out.suffix.lower() not in ((".onnx",) if needs_onnx else (".onnx", ".pt2", ".json")):
        ending = " for --int8 or --input." if needs_onnx else ", .pt2 or .json."
        raise InputError(f"--out {out}: the name must end in .onnx{ending}")
    if out.exists() and out.samefile(source.path):
        raise InputError(f"--out {out} is the model itself. Choose another name.")
    run = RunFolder(out.parent)
    repairs = (
        not needs_onnx
        and source.camera is None
        and source.arch is not None
        and (out == run.arch_file or (out == run.onnx_file and not isinstance(source.model, bytes)))
        and out.parent.resolve() == source.path.parent.resolve()
    )
    if out in run.own_files() and run.has_record() and not repairs:
        raise InputError(f"--out {out} is one of its run's own files. Choose another name.")
    require_writable_file(out)


def _training_crops(dataset: Path, size: Size, options: DataConfig) -> Tensor:
    crops = open_dataset(dataset, options).train
    if not crops:
        raise InputError(f"{dataset} has no training images to calibrate on. Give a dataset that has.")
    chosen = [
        Path(crops[row].path)
        for row in np.random.default_rng(0).permutation(len(crops))[:_CALIBRATION_IMAGES]
    ]
    paths = readable_images(chosen, options.skip_unreadable)
    return normalise(np.stack([resize(read_image(path), size) for path in paths]))
