"""Reads the weights that other programs wrote, without running any code from them."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from reid_nas.system.errors import InputError, first_line

MAX_FILE_BYTES = 8 * 2**30
_LEAST_WEIGHT = torch.finfo(torch.float32).tiny ** 0.5


def _numpy_scalars() -> list[Any]:
    """Return the types that unpickle a NumPy 1 or 2 scalar, which is how torchreid's Engine stores rank-1."""
    scalar = np.float64(0).__reduce__()[0]
    kinds = [type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int64)]
    return [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *kinds]


def read_torch_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
                    raise ValueError(f"it unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes")
                if archive.testzip():  # torch writes checksums, but does not check them
                    raise ValueError("a checksum does not match")
        with torch.serialization.safe_globals(_numpy_scalars()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "pickle_load_args only works")  # `encoding` does work
            # Python 2 pickled bytes as text, and only Latin-1 gives every byte back.
            return torch.load(path, map_location="cpu", weights_only=True, encoding="latin1")
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is not a checkpoint of plain tensors, and opening it could run code. "
            "Save only its state dict, or export it to ONNX, and use that."
        ) from None
    except Exception as error:  # torch raises many kinds of error on damaged files
        raise InputError(
            f"{path} is damaged or not a checkpoint ({first_line(error)}). Copy it again."
        ) from None


@contextmanager
def opened_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is truncated or not a model ({first_line(error)}). Copy it again."
        ) from None


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a checkpoint's weights, without the prefixes that DataParallel and torch.compile add."""
    if path.suffix.lower() == ".safetensors":
        with opened_safetensors(path) as file:
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    else:
        state = read_torch_file(path)
    if isinstance(state, dict):
        state = next(
            (state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state
        )
    if not (isinstance(state, dict) and state and all(isinstance(one, Tensor) for one in state.values())):
        raise InputError(f"{path} holds no state dict. Give a checkpoint of a model's weights.")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value for key, value in state.items()}


def require_same_shapes(wanted: Mapping[str, Any], found: Mapping[str, Any], source: object) -> None:
    faults = [f"{key} is missing" for key in wanted if key not in found]
    faults += [f"{key} is not expected" for key in found if key not in wanted]
    faults += [
        f"{key} has shape {tuple(found[key])} instead of {tuple(shape)}"
        for key, shape in wanted.items()
        if key in found and tuple(found[key]) != tuple(shape)
    ]
    if faults:
        raise InputError(
            f"The weights in {source} do not match the architecture: {'; '.join(faults[:3])} "
            f"({len(faults)} differences). Use the architecture that they were trained with."
        )


def shapes_of(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in state.items()}


def load_exactly(model: nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    """Load the weights, or refuse them all if any is missing, surplus, misshapen or not finite."""
    wanted = model.state_dict()
    # Checkpoints from before PyTorch 0.4.1 lack this counter, which evaluation never reads.
    state = {k: v for k, v in wanted.items() if k.endswith("num_batches_tracked")} | dict(state)
    require_same_shapes(shapes_of(wanted), shapes_of(state), source)
    if not all(value.isfinite().all() for value in state.values()):
        raise InputError(f"The weights in {source} are not all finite. Use another model.")
    model.load_state_dict(state)
    zero_dead_weights(model)


@torch.no_grad()
def zero_dead_weights(model: nn.Module) -> None:
    """Set to zero the weights that decay has left so small that their products are subnormal.

    Such products are slow on Intel's processors.
    A few hundred of them make torchreid's `osnet_x0_25` five times as slow in ONNX Runtime.
    """
    for weight in filter(torch.is_floating_point, model.parameters()):
        weight.masked_fill_(weight.abs() < _LEAST_WEIGHT, 0)
