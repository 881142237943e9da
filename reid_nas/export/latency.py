"""Latency in ONNX Runtime, for one image on one thread, measured on this machine."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

import torch
from torch import Tensor

from reid_nas.export.graphs import to_onnx
from reid_nas.files import cache_folder, write_text
from reid_nas.model.cost import count_macs
from reid_nas.model.outline import Piece
from reid_nas.retrieval.embedder import onnx_session
from reid_nas.system.hardware import processor_name

_SECONDS = 0.25


def milliseconds(call: Callable[[], object]) -> float:
    """The lower quartile of many calls: other work on the machine only ever adds time."""
    times: list[float] = []
    while len(times) < 12 or sum(times) < _SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * sorted(times)[len(times) // 4]


def onnx_latency(model: bytes, example: Tensor) -> float:
    session, feed = onnx_session(model), {"images": example.numpy()}
    return milliseconds(lambda: session.run(None, feed))


def latency_ms(piece: Piece) -> float:
    """Cached by processor and runtime, so that a limit means the same in every run."""
    # The multiply-adds tell apart two operations that were registered under one name.
    key = repr((piece, count_macs(piece), processor_name(), version("onnxruntime")))
    entry = cache_folder("latency-1") / hashlib.sha256(key.encode()).hexdigest()[:32]
    with suppress(OSError, ValueError):
        return float(entry.read_text())
    example = torch.rand(piece.example().shape, generator=torch.Generator())
    measured = onnx_latency(to_onnx(piece.build(), example, {}), example)
    write_text(entry, repr(measured))
    return measured
