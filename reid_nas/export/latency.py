"""Latency for one image on one thread, measured on this machine."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from reid_nas.retrieval.onnx_model import OnnxModel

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
