"""Time ONNX graphs on noise, on whichever machine runs this file.

A `Timer` imports this file, or sends its text to another device's Python. So it must run on Python 3.8,
and may import only the standard library, NumPy and the runtime.
"""

from __future__ import annotations

import base64
import json
import math
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

_LEAST_TURNS = 7
_CALLS_IN_A_TURN = 4  # the first ones refill the processor's cache
_LONGEST_TICK = 1e-4  # seconds
_NVIDIA_PROVIDERS = ("CUDAExecutionProvider", "TensorrtExecutionProvider")


class SetupError(Exception):
    """Reports that the device lacks something that the setting asks for, and gives the remedy."""


def _require(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise SetupError(
            f"{sys.executable} cannot import {package} ({error}). Install it there: pip install {package}"
        ) from None


def _processor_name() -> str:
    with suppress(OSError):  # boards such as the Raspberry Pi and the Jetson
        return Path("/proc/device-tree/model").read_text().strip("\0\n")
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _noise(shape: Sequence[int], dtype: Any) -> Any:
    numpy = _require("numpy")
    random = numpy.random.default_rng(0)
    values = random.integers(0, 256, shape) if dtype == "uint8" else random.standard_normal(shape)
    return values.astype(dtype)


class _OnnxRuntime:
    def __init__(self, provider: str, threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._library, self._threads = _require("onnxruntime"), threads
        self._library.disable_telemetry_events()
        installed = {
            name.replace("ExecutionProvider", "").lower(): name
            for name in self._library.get_available_providers()
        }
        provider = provider.lower().replace("executionprovider", "") or "cpu"
        if provider not in installed:
            raise SetupError(
                f"ONNX Runtime has no provider '{provider}', only {', '.join(sorted(installed))}. "
                "Install a build that has it, or change latency.runtime."
            )
        self._provider = installed[provider]
        self._on_cpu = provider == "cpu"
        self.cpu_clock = "thread_time" if self._on_cpu and threads == 1 else None
        self.name = f"ONNX Runtime {self._library.__version__}" + ("" if self._on_cpu else f" ({provider})")
        self.device = _processor_name()
        if self._provider in _NVIDIA_PROVIDERS and shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
            gpus = set(subprocess.check_output(query, text=True).splitlines())
            self.device += " with " + " or ".join(sorted(gpus))

    def _session(self, graph: bytes, allow_cpu_fallback: bool) -> Any:
        options = self._library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        # Otherwise the threads of one graph would spin while the next graph is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry(
            "session.disable_cpu_ep_fallback", "0" if allow_cpu_fallback else "1"
        )
        # What TensorRT cannot run goes to CUDA, as ONNX Runtime's manual advises.
        providers = _NVIDIA_PROVIDERS[::-1] if self._provider == _NVIDIA_PROVIDERS[1] else [self._provider]
        session = self._library.InferenceSession(graph, options, providers=list(providers))
        session.disable_fallback()
        if session.get_providers()[0] != self._provider:
            raise RuntimeError(f"it fell back to {session.get_providers()[0]}")
        return session

    def check(self, reference: bytes) -> None:
        """Refuse a provider that is listed, but leaves even plain convolutions to the CPU."""
        try:
            self._session(reference, allow_cpu_fallback=self._on_cpu)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise SetupError(
                f"{self._provider} is installed, but cannot run a network ({error}). "
                "Check its drivers and libraries, or change latency.runtime."
            ) from None

    def load(self, graph: bytes, batch: int) -> tuple[Callable[[], object], int]:
        """Return a function that runs the graph once, and the number of images that it takes."""
        session = self._session(graph, allow_cpu_fallback=True)
        images = session.get_inputs()[0]
        batch = images.shape[0] if isinstance(images.shape[0], int) and images.shape[0] > 0 else batch
        dtype = {"tensor(float16)": "float16", "tensor(uint8)": "uint8"}.get(images.type, "float32")
        return partial(session.run, None, {images.name: _noise([batch, *images.shape[1:]], dtype)}), batch


class _OpenVino:
    def __init__(self, device: str, threads: int) -> None:
        # Importing OpenVINO starts its converter's telemetry, unless this package cannot be imported.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        library = _require("openvino")
        self._core, self._target = library.Core(), device.upper() or "CPU"
        # OpenVINO may hand the work to a thread of its own.
        self.cpu_clock = "process_time" if self._target == "CPU" and threads == 1 else None
        installed = self._core.available_devices
        if self._target not in installed:
            raise SetupError(
                f"OpenVINO has no device '{self._target}', only {', '.join(installed)}. "
                "Install its driver, or change latency.runtime."
            )
        # Left alone, OpenVINO computes in 16 bits wherever the hardware can.
        self._options: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        self.name, self.device = f"OpenVINO {library.__version__.partition('-')[0]}", _processor_name()
        if self._target == "CPU":
            self._options["INFERENCE_NUM_THREADS"] = threads
        else:
            self.name += f" ({self._target.lower()})"
            self.device += " with " + self._core.get_property(self._target, "FULL_DEVICE_NAME")

    def check(self, reference: bytes) -> None:
        """Refuse a device that cannot compute in 32 bits."""
        try:
            compiled = self._core.compile_model(self._core.read_model(reference), self._target, self._options)
            if (found := compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != "f32":
                raise RuntimeError(f"it uses {found}")
        except RuntimeError as error:
            raise SetupError(
                f"OpenVINO cannot compute in 32 bits on its {self._target} ({error}). Change latency.runtime."
            ) from None

    def load(self, graph: bytes, batch: int) -> tuple[Callable[[], object], int]:
        """Return a function that runs the graph once, and the number of images that it takes."""
        model = self._core.read_model(graph)
        first, *others = model.input(0).get_partial_shape()
        shape = [first.get_length() if first.is_static else batch, *(side.get_length() for side in others)]
        model.reshape(shape)
        request = self._core.compile_model(model, self._target, self._options).create_infer_request()
        images = request.get_input_tensor().data
        images[:] = _noise(shape, images.dtype)
        return request.infer, shape[0]


def choose_clock(cpu_clock: str | None) -> Callable[[], float]:
    """Return the named CPU clock of the `time` module if it is fine enough, or else the wall clock.

    A CPU clock stops while other programs run. But on Windows and under gVisor it ticks only every 10 ms.
    """
    clock = getattr(time, cpu_clock or "", None)
    if clock is None:
        return time.perf_counter
    ticks = []
    for _ in range(3):
        start = now = clock()
        while now == start:
            now = clock()
        ticks.append(now - start)
    return clock if min(ticks) < _LONGEST_TICK else time.perf_counter


def time_in_turns(
    calls: Sequence[Callable[[], object]],
    clock: Callable[[], float],
    seconds: float,
    on_progress: Callable[[], object] = lambda: None,
) -> list[list[float]]:
    """Run the calls in turns for at least `seconds`, and return all the times of each, in milliseconds."""
    times: list[list[float]] = [[] for _ in calls]
    turns, end = 0, time.monotonic() + seconds
    while turns < _LEAST_TURNS or time.monotonic() < end:
        turns += 1
        for place, call in enumerate(calls):
            for _ in range(_CALLS_IN_A_TURN):
                start = clock()
                call()
                times[place].append(1000 * (clock() - start))
            on_progress()
    return times


def _repeat(call: Callable[[], object], count: int) -> None:
    for _ in range(count):
        call()


def measure(
    reference: bytes,
    graphs: Sequence[bytes],
    request: dict[str, Any],
    on_progress: Callable[[], object] = lambda: None,
) -> dict[str, Any]:
    """Time the reference and the graphs, in that order. A failure is returned too, for the host to raise."""
    try:
        _require("numpy")
        name, _, variant = request["runtime"].partition(":")
        runtime = (_OpenVino if name == "openvino" else _OnnxRuntime)(variant, request["threads"])
        runtime.check(reference)
        calls = []
        for graph in (reference, *graphs):
            call, images = runtime.load(graph, request["batch"])
            call()  # the first call allocates memory, and may compile
            calls.append(partial(_repeat, call, math.ceil(request["batch"] / images)))
            on_progress()
        clock = choose_clock(runtime.cpu_clock)
        times = time_in_turns(calls, clock, request["seconds"], on_progress)
    except SetupError as error:
        return {"setup_error": " ".join(str(error).split())}
    except Exception as error:  # the runtimes' errors share no base class
        return {"run_error": " ".join(str(error).split())[:400] or type(error).__name__}
    return {
        "device": runtime.device,
        "runtime": runtime.name,
        "times_ms": times,
        "by_wall_clock": clock is time.perf_counter,
    }


def main(request: dict[str, Any], encoded_graphs: Sequence[bytes]) -> None:
    """Time the graphs, and print the result as JSON. A space is printed for each step, as a sign of life."""
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the runtime prints stays out of the answer
    reference, *graphs = map(base64.b64decode, encoded_graphs)
    with answer:
        result = measure(reference, graphs, request, partial(print, end=" ", file=answer, flush=True))
        json.dump(result, answer)
