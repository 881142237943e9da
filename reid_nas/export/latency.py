"""Latency in ONNX Runtime, for one image on one thread, measured on this machine."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import version
from statistics import median

import torch
from torch import Tensor

from reid_nas.export.graphs import to_onnx
from reid_nas.models.cost import count_macs
from reid_nas.models.shapes import CostTarget
from reid_nas.retrieval.embedder import onnx_session
from reid_nas.spec.architecture import CellSpec
from reid_nas.system.files import cache_folder, write_text
from reid_nas.system.hardware import processor_name

_REFERENCE_BLOCK = CostTarget(CellSpec(), (16, 8), 64, 64)
_TURNS = 21


def milliseconds(call: Callable[[], object], seconds: float = 0.25) -> float:
    """The lower quartile of many calls: other work on the machine only ever adds time."""
    times: list[float] = []
    while len(times) < 8 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * sorted(times)[len(times) // 4]


def _call(model: bytes, example: Tensor) -> Callable[[], object]:
    session, feed = onnx_session(model), {"images": example.numpy()}
    return lambda: session.run(None, feed)


def onnx_latency(model: bytes, example: Tensor) -> float:
    return milliseconds(_call(model, example))


@lru_cache(maxsize=2)
def _call_of(target: CostTarget) -> Callable[[], object]:
    example = torch.rand(target.example().shape, generator=torch.Generator())
    return _call(to_onnx(target.build(), example, {}), example)


def _measure(target: CostTarget) -> float:
    """As a multiple of a reference block that is timed in turn with it.

    A shared or throttled processor changes its speed from one second to the next, and a table of
    plain timings would not add up.
    """
    if target == _REFERENCE_BLOCK:
        return milliseconds(_call_of(target))
    unit, reference_block, call = latency_ms(_REFERENCE_BLOCK), _call_of(_REFERENCE_BLOCK), _call_of(target)
    return unit * median(milliseconds(call, 0) / milliseconds(reference_block, 0) for _ in range(_TURNS))


def latency_ms(target: CostTarget) -> float:
    """Cached by processor and runtime, so that a limit means the same in every run."""
    # The multiply-adds tell apart two operations that were registered under one name.
    key = repr((target, count_macs(target), processor_name(), version("onnxruntime")))
    entry = cache_folder("latency-1") / hashlib.sha256(key.encode()).hexdigest()[:32]
    with suppress(OSError, ValueError):
        return float(entry.read_text())
    measured = _measure(target)
    write_text(entry, repr(measured))
    return measured
