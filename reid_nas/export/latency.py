"""Latency for one image on one thread on this machine, and where in a network it goes."""

import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from reid_nas.export.graphs import timing_graph
from reid_nas.preprocessing import Size
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.system.files import cache_folder, write_text
from reid_nas.system.hardware import processor_name

_LEAST_TURNS, _CALLS_IN_A_TURN = 7, 4
_LEAST_SECONDS = 1.0
# The thread's own clock stops while other programs run. On Windows it ticks too slowly.
_clock = time.perf_counter if os.name == "nt" else time.thread_time
Parts = Sequence[Sequence[nn.Module]]
"""A part is one or more of a model's modules."""
_PROFILED_CALLS = 25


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


class _Labelled(nn.Module):
    """The exporter names each node after its module's first name, which here holds the part's number."""

    def __init__(self, model: nn.Module, parts: Parts):
        super().__init__()
        for number, part in enumerate(parts):
            for copy, module in enumerate(part):
                self.add_module(f"figure_part_{number}_{copy}", module)
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images)


def latency_shares(model: nn.Module, size: Size, parts: Parts) -> list[float]:
    """Profile the whole graph, so that the runtime fuses what it would. Empty if its nodes have no names.

    The result is kept, so that the report and an export show the same figure.
    """
    key = repr((model, size, parts, processor_name(), onnxruntime.__version__))
    entry = cache_folder("latency-shares") / hashlib.sha256(key.encode()).hexdigest()
    if not entry.exists():
        times, number = [0.0] * len(parts), None
        for node, microseconds in _profile(timing_graph(_Labelled(model, parts), size), size).items():
            # A node with no label, such as a change of layout, counts for the part before it.
            if label := re.search(r"figure_part_(\d+)_", node):
                number = int(label[1])
            if number is not None:
                times[number] += median(microseconds)
        write_text(entry, json.dumps([time / sum(times) for time in times] if any(times) else []))
    return list(json.loads(entry.read_text()))


def _profile(graph: bytes, size: Size) -> dict[str, list[int]]:
    """Return the times of each node, in the order in which they run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_profiling = 1, 4, True
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = f"{folder}/profile"
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        for _ in range(_PROFILED_CALLS):
            session.run(None, {"images": torch.ones(1, 3, *size).numpy()})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    times: dict[str, list[int]] = {}
    for event in events:
        if event["name"].endswith("_kernel_time"):
            times.setdefault(event["name"], []).append(event["dur"])
    return times
