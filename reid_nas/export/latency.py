"""Latency for one image on one thread, measured on this machine."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from reid_nas.export.graphs import to_onnx
from reid_nas.models.cost import count_macs
from reid_nas.models.shapes import CostTarget
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.runs.claim import versions
from reid_nas.system.files import cache_folder, write_text
from reid_nas.system.hardware import processor_name
from reid_nas.system.progress import log

_LEAST_TURNS, _CALLS_IN_A_TURN = 7, 4
_LEAST_SECONDS = 1.0
# The thread's own clock stops while other programs run. On Windows it ticks too slowly.
_clock = time.perf_counter if os.name == "nt" else time.thread_time


def quickest_ms(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Time the calls in turns. The quickest call counts, because other work only ever adds time."""
    best, turns, end = [float("inf")] * len(calls), 0, time.monotonic() + _LEAST_SECONDS
    while turns < _LEAST_TURNS or time.monotonic() < end:
        turns += 1
        for place, call in enumerate(calls):
            for _ in range(_CALLS_IN_A_TURN):  # the first ones refill the processor's cache
                start = _clock()
                call()
                best[place] = min(best[place], 1000 * (_clock() - start))
    return best


def latencies_ms(models: Sequence[bytes]) -> list[float]:
    """Time ONNX graphs in turns, in ONNX Runtime. One call takes a second or more, for any number of them."""
    calls = []
    for model in map(OnnxModel, models):
        noise = torch.randn(1, 3, *model.size, generator=torch.Generator())
        calls.append(partial(model.session.run, None, model.feed(noise)))
    return quickest_ms(calls)


_TURNS = 21
_AGREEMENT = 1.25
"""Two timings of one network are within this factor, unless one of them was disturbed."""
_REFERENCE_BLOCK = """
<ir_version: 8, opset_import: ["": 18]>
block (float[1, 64, 16, 8] images) => (float[1, 64, 16, 8] features) {
    inner = Conv <pads = [1, 1, 1, 1]> (images, kernel)
    active = Relu (inner)
    features = Conv <pads = [1, 1, 1, 1]> (active, kernel)
}"""


def milliseconds(call: Callable[[], object], seconds: float = 0.25) -> float:
    """The lower quartile of many calls: other work on the machine only ever adds time."""
    times: list[float] = []
    while len(times) < 8 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * sorted(times)[len(times) // 4]


def _call(model: bytes, example: Tensor) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, feed = onnxruntime.InferenceSession(model, options), {"images": example.numpy()}
    return lambda: session.run(None, feed)


@cache
def _reference_block() -> Callable[[], object]:
    model, kernel = onnx.parser.parse_model(_REFERENCE_BLOCK), np.full((64, 64, 3, 3), 0.01, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
    return _call(model.SerializeToString(), torch.ones(1, 64, 16, 8))


def _table() -> Path:
    machine = repr((processor_name(), versions()["onnxruntime"]))
    return cache_folder(f"latency-2/{hashlib.sha256(machine.encode()).hexdigest()[:16]}")


def _stored(entry: Path) -> float | None:
    with suppress(OSError, ValueError):
        return float(entry.read_text())
    return None


@cache
def _unit_ms(table: Path) -> float:
    """Kept, so that a limit means the same in every run, until the machine shows itself to be quicker."""
    entry, now = table / "unit", milliseconds(_reference_block())
    if (stored := _stored(entry)) and stored < _AGREEMENT * now:
        return stored
    write_text(entry, repr(now))
    return now


def _ratio(model: bytes, example: Tensor) -> float:
    call, reference = _call(model, example), _reference_block()
    return median(milliseconds(call, 0) / milliseconds(reference, 0) for _ in range(_TURNS))


def onnx_latency(model: bytes, example: Tensor) -> float:
    return _unit_ms(_table()) * _ratio(model, example)


def _entry(target: CostTarget) -> Path:
    # The multiply-adds tell apart two operations that were registered under one name.
    return _table() / hashlib.sha256(repr((target, count_macs(target))).encode()).hexdigest()[:32]


def fresh_latency_ms(target: CostTarget) -> float:
    example = torch.rand(target.example().shape, generator=torch.Generator())
    return onnx_latency(to_onnx(target.build(), example, {}), example)


def latency_ms(target: CostTarget) -> float:
    """From this machine's table, into which it is measured if it is new."""
    entry, unit = _entry(target), _unit_ms(_table())
    if (ratio := _stored(entry)) is None:
        write_text(entry, repr(ratio := fresh_latency_ms(target) / unit))
    return unit * ratio


def confirmed_latency_ms(target: CostTarget, measured: float) -> float:
    """The table's figure, so that a run gives one latency, unless `measured` contradicts it."""
    entry, unit = _entry(target), _unit_ms(_table())
    ratio = _stored(entry)
    if ratio and not contradicts(unit * ratio, measured):
        return unit * ratio
    if ratio:
        discard_table(unit * ratio, measured)
    write_text(entry, repr(measured / unit))
    return unit * (measured / unit)


def contradicts(expected: float, measured: float) -> bool:
    return not 1 / _AGREEMENT < expected / measured < _AGREEMENT


def discard_table(expected: float, measured: float) -> None:
    log.warning(
        f"The stored timings gave {expected:.3g} ms where {measured:.3g} is measured, and are dropped."
    )
    for entry in _table().iterdir():
        if entry.name != "unit":
            entry.unlink(missing_ok=True)
