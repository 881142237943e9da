"""Recognises torchreid's models by their weights, and builds them to run in any layout and on any device."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from reid_nas.models.weights_io import load_exactly, opened_safetensors, read_state_dict
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError, first_line

TORCHREID_SIZE = (256, 128)
_OWN_SIZES = {"hacnn": (160, 64)}
_PCB = {"pcb_p4": 4, "pcb_p6": 6}
# These models flatten a layer's maps with `view`, which fails in channels-last.
_FLATTENED_LAYERS = {"pcb_p4": "parts_avgpool", "pcb_p6": "parts_avgpool", "mudeep": "block5"}


def usual_size(name: str) -> Size:
    return _OWN_SIZES.get(name, TORCHREID_SIZE)


def build_torchreid_model(name: str, classes: int) -> nn.Module:
    from reid_nas.system.torchreid_parts import models

    try:
        model: nn.Module = models.build_model(name, classes, pretrained=False, use_gpu=False)
    except KeyError as error:
        raise InputError(f"--torchreid: {error.args[0]}") from None
    make_portable(model, name)
    return model


def _without_classifier(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    # Checkpoints from before PyTorch 0.4.1 lack the counter.
    return {
        key: value.shape
        for key, value in state.items()
        if not key.startswith("classifier") and not key.endswith("num_batches_tracked")
    }


@cache
def _shapes(name: str) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return _without_classifier(build_torchreid_model(name, 1).state_dict())


def fitting_names(state: Mapping[str, Tensor], hint: str) -> list[str]:
    """Find the architectures that have these weights. Those named in `hint` are tried first, to save time."""
    from reid_nas.system.torchreid_parts import models

    names = sorted(vars(models)["__model_factory"], key=lambda name: (name not in hint, "osnet" not in name))
    shapes = _without_classifier(state)
    name = next((name for name in names if _shapes(name) == shapes), None)
    if name in _PCB:  # the only two with the same weights, but for a classifier on each part
        parts = sum(key.startswith("classifier") and key.endswith("weight") for key in state)
        return [one for one, count in _PCB.items() if parts in (0, count)]
    return [name] if name else []


def make_portable(model: nn.Module, name: str) -> None:
    """Let the model run in channels-last and on any device. Its results stay the same."""
    if name in _FLATTENED_LAYERS:
        layer = model.get_submodule(_FLATTENED_LAYERS[name])
        layer.register_forward_hook(lambda _layer, _inputs, maps: maps.contiguous())
    if name == "hacnn":
        model.transform_theta = _region_transform  # type: ignore[assignment]


def _region_transform(shift: Tensor, _region: int) -> Tensor:
    """Return the [N, 2, 3] transform onto a region of full width and a quarter of the height.

    HACNN's own method does the same, but always builds it on the CPU.
    """
    x, y = shift.unbind(1)
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    return torch.stack([one, zero, x, zero, one / 4, y], dim=1).view(-1, 2, 3)


@torch.no_grad()
def require_size(model: nn.Module, name: str, size: Size) -> None:
    try:
        model(torch.zeros(1, 3, *size))
    except (AssertionError, RuntimeError, ValueError) as error:
        height, width = usual_size(name)
        raise InputError(
            f"{name} cannot take {size[0]}x{size[1]} images ({first_line(error)}). "
            f"Check data.height and data.width; its usual size is {height}x{width}."
        ) from None


def torchreid_name(path: Path, preferred: str | None = None) -> str | None:
    """Recognise a checkpoint's architecture by its weights. A run, our model file and ONNX give None."""
    if path.is_dir() or path.suffix.lower() == ".onnx":
        return None
    if path.suffix.lower() == ".safetensors":
        with opened_safetensors(path) as file:
            if "reid_nas_version" in (file.metadata() or {}):
                return None
    state = read_state_dict(path)
    names = fitting_names(state, f"{preferred} {path.name}")
    if preferred in names:
        return preferred
    if len(names) == 1:
        return names[0]
    if names:
        raise InputError(f"The weights in {path} fit {' and '.join(names)}. Say which with --torchreid NAME.")
    if {"backbone", "heads"} <= {key.partition(".")[0] for key in state}:
        raise InputError(f"{path} is fast-reid's. Give its ONNX export instead, with --input rgb255.")
    raise InputError(
        f"{path} is not a reid-nas model, and its weights do not match any of torchreid's architectures. "
        "Export it to ONNX with the program that trained it, and give that file."
    )


def load_torchreid_model(name: str, path: Path) -> nn.Module:
    """Load a torchreid checkpoint. It may lack its classifier, which embedding does not use."""
    state = read_state_dict(path)
    classes = [len(v) for k, v in state.items() if k.startswith("classifier") and k.endswith("weight")]
    with torch.random.fork_rng(devices=[]):
        model = build_torchreid_model(name, max(classes, default=1))
    fresh = {key: value for key, value in model.state_dict().items() if key.startswith("classifier")}
    load_exactly(model, fresh | state, path)
    return model.eval()
