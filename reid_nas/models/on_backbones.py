"""Architectures and spaces on top of another library's model."""

from contextlib import suppress
from functools import cache
from typing import Any

import torch

from reid_nas.arch import SKIP, Architecture, StemSpec
from reid_nas.models.backbone import TimmBackbone, TorchreidBackbone, whole_model
from reid_nas.models.chain import is_plain_chain, with_chain
from reid_nas.preprocessing import Size
from reid_nas.spec.space import ShapeSpace
from reid_nas.system.errors import InputError
from reid_nas.system.parsing import validate

_SHARES_OF_THE_SIZE = (1, 0.75, 0.5)
_PARTS = 4


@cache
def _skeleton(stem: StemSpec, size: Size) -> TimmBackbone | TorchreidBackbone:
    with torch.device("meta"):
        return whole_model(stem, size)


def _stem(kind: str, name: str, **options: Any) -> StemSpec:
    return validate(StemSpec, {"kind": kind, "backbone": name, **options}, f"The backbone '{name}'")


def _last_strides(name: str, size: Size) -> list[int]:
    _skeleton(_stem("timm", name), size)
    with suppress(InputError):
        _skeleton(_stem("timm", name, last_stride=1), size)
        return [1, 2]
    return [2]


def _on_top(stem: StemSpec, size: Size, cells: Any, **heads: Any) -> Architecture:
    width = _skeleton(stem, size).widths[-1]
    stem = stem.model_copy(update={"channels": width})
    content = {"input": size, "stem": stem, "stages": [{"channels": width, "cells": cells}], **heads}
    return validate(Architecture, content, f"The backbone '{stem.backbone}'")


def timm_architecture(name: str, size: Size, plain: bool = False) -> Architecture:
    """A global branch, and unless it is `plain`, a branch of parts on the stage before the last."""
    stem = _stem("timm", name, last_stride=_last_strides(name, size)[0])
    parts = {"channels": 256, "pool": "max", "stripes": _PARTS, "groups": _PARTS, "earlier": True}
    return _on_top(
        stem, size, [{"operation": SKIP}], head={"scale": plain}, extra_heads=[] if plain else [parts]
    )


def torchreid_architecture(name: str, size: Size) -> Architecture:
    return _on_top(_stem("torchreid", name), size, [{"operation": SKIP}])


def with_backbone(arch: Architecture, name: str, size: Size, keep_chain: bool = False) -> Architecture:
    """Cells stand between the stages of a ResNet. Any other model is wrapped whole, under the last cells."""
    if arch.stem.kind == "backbone" and (keep_chain or is_plain_chain(name)):
        return with_chain(arch, name)
    is_whole, last = arch.stem.is_whole_model, arch.stages[-1]
    strides = _last_strides(name, size)
    wanted = arch.stem.last_stride if is_whole else last.stride
    stem = _stem("timm", name, cut=arch.stem.cut, last_stride=wanted if wanted in strides else 2)
    return _on_top(stem, size, last.cells, head=arch.head, extra_heads=arch.extra_heads)


def is_delicate(stem: StemSpec, size: Size) -> bool:
    if stem.kind != "timm":
        return False
    backbone = _skeleton(_stem("timm", str(stem.backbone)), size)
    return isinstance(backbone, TimmBackbone) and backbone.is_delicate


def shapes_of_backbone(arch: Architecture, size: Size) -> ShapeSpace:
    """Where to cut it, its last stride and the input's size, as well as the cells on top."""
    name = str(arch.stem.backbone)
    uncut = _skeleton(_stem("timm", name), size)
    assert isinstance(uncut, TimmBackbone)
    cuts = sorted({round(share * uncut.levels) for share in (0, 0.2, 0.4)})
    sizes = [size]
    for share in _SHARES_OF_THE_SIZE[1:]:
        smaller = (round(share * size[0]), round(share * size[1]))
        with suppress(InputError):  # as when a transformer's windows do not divide it
            _skeleton(_stem("timm", name), smaller)
            sizes.append(smaller)
    stem: dict[str, Any] = {
        "kind": "timm",
        "backbone": name,
        "cut": cuts,
        "last_stride": _last_strides(name, size),
    }
    stem["channels"] = [_skeleton(_stem("timm", name, cut=cut), size).widths[-1] for cut in cuts]
    content = {"input": sizes, "stem": stem, "stages": [{"cells": arch.stages[-1].cells}]}
    heads = {"head": arch.head.model_dump(), "extra_heads": arch.extra_heads}
    return validate(ShapeSpace, content | heads, f"The backbone '{name}'")
