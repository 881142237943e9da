"""A trained model as a file for another runtime."""

from pathlib import Path

import numpy as np

from reid_nas.data.checks import readable_images
from reid_nas.data.discovery import open_dataset
from reid_nas.data.images import normalise, read_image, resize
from reid_nas.export.writer import verified_onnx, write_int8, write_onnx, write_pt2
from reid_nas.models.file import load_model, locate_model
from reid_nas.models.metadata import parse_metadata
from reid_nas.retrieval.embedder import onnx_session
from reid_nas.runs.folder import RunFolder
from reid_nas.runs.results import Result
from reid_nas.spec.architecture import SWITCH
from reid_nas.spec.config import DataConfig
from reid_nas.system.errors import InputError
from reid_nas.system.files import require_writable_file

_CALIBRATION_IMAGES = 296


def export(model: Path, out: Path, calibration: Path | None, options: DataConfig) -> Result:
    """With a dataset for `calibration`, the export is in 8 bits."""
    kind, source = out.suffix.lower(), locate_model(model)
    if kind not in (".onnx", ".pt2", ".json") or (calibration and kind != ".onnx"):
        raise InputError(
            f"--out {out}: the name must end in .onnx" + ("." if calibration else ", .pt2 or .json.")
        )
    if out.exists() and out.samefile(source):
        raise InputError(f"--out {out} is the model itself. Choose another name.")
    run = RunFolder(out.parent)
    repairs = (
        not calibration
        and out in (run.onnx_file, run.arch_file)
        and out.parent.resolve() == source.parent.resolve()
    )
    if out in run.own_files() and run.has_record() and not repairs:
        raise InputError(f"--out {out} is one of its run's own files. Choose another name.")
    require_writable_file(out)
    if source.suffix.lower() == ".onnx" and (calibration or kind == ".json"):
        network = None
        arch, size = parse_metadata(onnx_session(source).get_modelmeta().custom_metadata_map, source)
    else:
        network, size = load_model(source)
        arch = network.arch
    if arch.choices():
        raise InputError(f"{source} is a supernet. Train its result with `train --inherit`, and export that.")
    result: Result = {
        "path": str(out),
        "has_switch": any(SWITCH in cell.operation for _, cell in arch.cells()),
    }
    if kind == ".json":
        arch.save(out)
        return result
    if calibration is None:
        assert network is not None
        return result | (write_onnx if kind == ".onnx" else write_pt2)(network, size, out)

    crops = open_dataset(calibration, options).train
    if not crops:
        raise InputError(f"{calibration} has no training images to calibrate on. Give a dataset that has.")
    chosen = [
        Path(crops[row].path)
        for row in np.random.default_rng(0).permutation(len(crops))[:_CALIBRATION_IMAGES]
    ]
    images = np.stack(
        [resize(read_image(path), size) for path in readable_images(chosen, options.skip_unreadable)]
    )
    content = source.read_bytes() if network is None else verified_onnx(network, size)[0]
    return result | write_int8(content, normalise(images), out)
