"""Time graphs on the device where they will run, and profile the parts of a network."""

import hashlib
import json
import math
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

import onnxruntime
import torch
from torch import Tensor, nn

from reid_nas.config import LatencyConfig
from reid_nas.export import timing_script
from reid_nas.export.int8 import is_quantised, quantised
from reid_nas.export.timing_command import measure_through
from reid_nas.export.timing_graph import reference_graph, timing_graph
from reid_nas.preprocessing import Size
from reid_nas.retrieval.onnx_model import OnnxModel
from reid_nas.system.errors import InputError, RunError, first_line
from reid_nas.system.files import cache_folder, warn_once, write_text
from reid_nas.system.hardware import processor_name

_LEAST_SECONDS = 1.0
# How long a device may be silent. TensorRT can take minutes to compile a network.
_CHECK_PATIENCE_SECONDS, _PATIENCE_SECONDS = 120.0, 900.0
_BUSY_SLOWDOWN = 1.5
_PROFILED_CALLS = 25
Parts = Sequence[Sequence[nn.Module]]
"""A part is one or more of a model's modules."""


class Timer:
    """Times ONNX graphs as `setting` says, here or on the device where `command` starts Python.

    It holds no connection between timings.
    """

    description: dict[str, Any]
    """What is timed: `device`, `runtime`, `precision`, `batch` and `threads`. Known after any timing."""

    def __init__(self, setting: LatencyConfig = LatencyConfig(), command: str | None = None):  # noqa: B008
        self.setting, self._command = setting, command
        self._fastest_reference_ms = math.inf

    def checked(self) -> Self:
        """Try the device and the runtime, and return this timer."""
        self._measure([], _CHECK_PATIENCE_SECONDS)
        return self

    def latencies_ms(self, graphs: Sequence[bytes]) -> list[float]:
        """Return each graph's time for one call on the setting's batch. This takes a second or more.

        The graphs take turns, and each one's fastest call counts, because other work only ever adds time. A
        fixed reference network is timed with them. If it has been faster before, the times are scaled down by
        the same factor, so that all of a Timer's results are comparable. Wall-clock times are not scaled,
        because waiting for a core lengthens only some calls.
        """
        if not graphs:
            return []
        answer = self._measure([*map(self._as_timed, graphs)], _PATIENCE_SECONDS)
        reference, *others = answer["times_ms"]
        # The mean, unlike the minimum, also shows a device that has been busy from the start.
        if fmean(reference) > _BUSY_SLOWDOWN * self._fastest_reference_ms:
            warn_once(
                f"{self.description['device']} is busy with other work, so latencies may be too high, and a "
                "latency limit may give too small a network. Time on an idle device."
            )
        scale = 1 if answer["by_wall_clock"] else self._fastest_reference_ms / min(reference)
        return [scale * min(times) for times in others]

    def _as_timed(self, graph: bytes) -> bytes:
        """Quantise the graph if the setting asks for 8 bits. It is calibrated on noise."""
        if not self.setting.int8 or is_quantised(graph):
            return graph
        noise = torch.randn(1, 3, *OnnxModel(graph).size, generator=torch.Generator())
        try:
            return quantised(graph, "normalised", noise)
        except Exception as error:  # the quantiser raises errors of any kind
            raise RunError(
                f"A network cannot be quantised for timing ({first_line(error)}). Set latency.int8=false."
            ) from None

    def _measure(self, graphs: Sequence[bytes], patience: float) -> dict[str, Any]:
        """Return the timing script's answer, and update the description and the reference's best time."""
        setting = self.setting
        request = setting.model_dump(include={"runtime", "batch", "threads"}) | {"seconds": _LEAST_SECONDS}
        if self._command is None:
            where, answer = "this machine", timing_script.measure(reference_graph(), graphs, request)
        else:
            where = f"the device of --time-on '{self._command}'"
            answer = measure_through(self._command, reference_graph(), graphs, request, patience)
        if "setup_error" in answer:
            raise InputError(f"On {where}, {answer['setup_error']}")
        if "run_error" in answer:
            raise RunError(
                f"On {where}, {setting.runtime} cannot run a network ({answer['run_error']}). "
                "Upgrade the runtime, lower latency.batch, or change latency.runtime."
            )
        self.description = {
            "device": answer["device"],
            "runtime": answer["runtime"],
            "precision": "int8" if setting.int8 else "fp32",
            "batch": setting.batch,
            "threads": setting.threads,
        }
        self._fastest_reference_ms = min(self._fastest_reference_ms, *answer["times_ms"][0])
        return answer


def fastest_call_ms(call: Callable[[], object]) -> float:
    """Time a function that works on the calling thread, and return its fastest call."""
    clock = timing_script.choose_clock("thread_time")
    (times,) = timing_script.time_in_turns([call], clock, _LEAST_SECONDS)
    return min(times)


class _Labelled(nn.Module):
    """Wraps a model so that each exported node's name holds the number of its part.

    The exporter names a node after the first name under which its module was registered.
    """

    def __init__(self, model: nn.Module, parts: Parts):
        super().__init__()
        for number, part in enumerate(parts):
            for copy, module in enumerate(part):
                self.add_module(f"figure_part_{number}_{copy}", module)
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images)


def latency_shares(model: nn.Module, size: Size, parts: Parts) -> list[float]:
    """Return each part's share of the latency, or nothing if the graph's nodes have no names.

    The whole graph is profiled at once, so that the runtime fuses layers as usual. The result is cached, so
    that the report and an export show the same figure.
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
