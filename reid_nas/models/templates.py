"""Fits a template to a pretrained model. A template says what to search on any such model."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any

import torch

from reid_nas.arch import KEEP, SKIP, Architecture, CellSpec, StemSpec
from reid_nas.models.backbone import TimmBackbone
from reid_nas.models.blocks import NARROW_FORMS, block_layout, can_be_split
from reid_nas.models.pretrained import Backbone
from reid_nas.preprocessing import Size
from reid_nas.system.errors import InputError
from reid_nas.system.parsing import validate

_FIRST_STRIDE = 4
"""A template's first stage stands for the blocks down to this stride, and each later one for twice that."""
_SHARES_CUT = (0.2, 0, 0.4)
"""The shares of a whole model's stages that the cuts leave out. The first is the hand-cut network's."""


def fitted_to_backbone(arch: Architecture, name: str | None) -> Architecture:
    """Fit a template or a whole timm model to the backbone `name`, or by default to its own."""
    if name:
        name = validate(StemSpec, {"backbone": name}, "model.backbone").backbone
    if not (arch.stem.is_template or arch.stem.has_own_stages):
        if name and name != arch.stem.backbone:
            raise InputError(
                f"model.backbone={name} needs a space or an architecture with stem.kind: template; "
                f"this one starts from {arch.stem.backbone or 'scratch'}."
            )
        return arch
    stem = arch.stem.model_copy(update={"backbone": name or arch.stem.backbone})
    if stem.is_template:
        with torch.device("meta"):
            model = Backbone(str(stem.backbone)).model
        changes = _in_blocks(arch, stem) if can_be_split(model) else _whole(arch, stem)
    else:
        changes = _whole(arch, stem) if name or not arch.stages else {}
    return validate(Architecture, arch.model_dump() | changes, f"The backbone '{stem.backbone}'")


def _in_blocks(template: Architecture, stem: StemSpec) -> dict[str, Any]:
    """Make a stage of each run of blocks with one shape.

    The template's operations and attention follow a stage's last block. Its norms follow every block, but
    not those inside the stem that is frozen, where a gradient would cost much time.
    """
    first, *blocks = block_layout(str(stem.backbone))
    stages, levels = [], []
    last_early = next((block for block in reversed(blocks) if block.stride <= _FIRST_STRIDE), None)
    for (channels, stride), group in groupby(blocks, key=lambda block: (block.channels, block.stride)):
        members = list(group)
        level = max(0, (stride // _FIRST_STRIDE).bit_length() - 1)  # the doublings beyond the first stride
        if level >= len(template.stages):
            break
        wanted, cells = template.stages[level].cells[0], []
        for number, block in enumerate(members, 1):
            forms = tuple(form for form in wanted.block if form in block.forms) or (KEEP,)
            cell = wanted if number == len(members) else CellSpec(operation=(SKIP,))
            norm = ("none",) if block.stride <= _FIRST_STRIDE and block is not last_early else wanted.norm
            cells.append(cell.model_copy(update={"block": forms, "norm": norm}))
        stages.append({"channels": channels, "cells": cells})
        levels.append(level)
    return _ending(template, stages, levels) | {
        "stem": stem.model_copy(update={"kind": "blocks", "channels": first.channels})
    }


def _ending(template: Architecture, stages: list[dict[str, Any]], levels: list[int]) -> dict[str, Any]:
    """Return the stages to keep and the cuts to search.

    The first cut is the hand-cut one. It follows the first stage of several blocks at the last stride.
    """
    ends = [s for s, stage in enumerate(stages) if len(stage["cells"]) > 1] or list(range(len(stages)))
    by_hand = next((s for s in ends if levels[s] == levels[-1]), ends[-1])
    if not template.cuts:
        return {"stages": stages[: by_hand + 1]}
    others = [s for s in ends if s != by_hand and levels[-1] - levels[s] <= max(template.cuts)]
    last = max([by_hand, *others])
    return {"stages": stages[: last + 1], "cuts": [last - s for s in (by_hand, *others)] if others else []}


def _whole(arch: Architecture, stem: StemSpec) -> dict[str, Any]:
    """Hold the model whole, with only the input sizes and the last stride that it can take."""
    name = str(stem.backbone)
    sizes = _possible_sizes(name, arch.inputs) or [arch.size]
    uncut = _backbone_on_meta(name, sizes[0], 2)
    try:
        _backbone_on_meta(name, sizes[0], stem.last_stride)
        last_stride = stem.last_stride
    except InputError:  # its stride is fixed
        last_stride = 2
    changes: dict[str, Any] = {"stem": stem.model_copy(update={"kind": "timm", "last_stride": last_stride})}
    if stem.is_template:
        cuts = dict.fromkeys(round(share * uncut.levels) for share in _SHARES_CUT)
        changes |= {"stages": [], "cuts": list(cuts) if arch.cuts else []}
    if arch.inputs:
        changes |= {"input": sizes[0], "inputs": []} if uncut.fixed_size else {"inputs": sizes}
    return changes


def _possible_sizes(name: str, sizes: tuple[Size, ...]) -> list[Size]:
    """Return the sizes that the model can take. One that is built for a single size gets the first."""
    possible: list[Size] = []
    model: TimmBackbone | None = None
    for size in sizes:
        with suppress(InputError, RuntimeError, AssertionError, ValueError):  # the size does not suit it
            model = model or _backbone_on_meta(name, size, 2).eval()
            if model.fixed_size:
                return [size]
            if model(torch.zeros(1, 3, *size, device="meta"))[-1][0, 0].numel() > 1:
                possible.append(size)
    return possible


@cache
def _backbone_on_meta(name: str, size: Size, last_stride: int) -> TimmBackbone:
    with torch.device("meta"):
        stem = StemSpec.model_construct(backbone=name, last_stride=last_stride)
        return TimmBackbone(stem, size, "none", earlier=False, cuts=[0])


def use_layer_decay(arch: Architecture) -> bool:
    """Return whether the backbone should by default learn more slowly in its earlier layers."""
    if not arch.stem.has_own_stages:
        return False
    return _backbone_on_meta(str(arch.stem.backbone), arch.size, 2).use_layer_decay


def uniformly_pruned(arch: Architecture) -> Iterator[Architecture]:
    """Yield copies of a network of pretrained blocks with every block narrowed alike, the widest first."""
    blocks = block_layout(str(arch.stem.backbone))[1:]
    for form in NARROW_FORMS:
        named = zip(arch.cells(), blocks, strict=False)
        yield arch.derive({f"{name}.block": form for (name, _), block in named if form in block.forms})
