"""Timing graphs on this machine, and through a command in a second Python environment."""

import json
import os
import shlex
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

from reid_nas import InputError, RunError
from reid_nas.config import LatencyConfig
from reid_nas.export import latency
from reid_nas.export.latency import Timer
from reid_nas.export.timing_graph import reference_graph, timing_graph
from reid_nas.results import describe_timing
from reid_nas.system.files import warn_once


def graph_taking(shape, dtype=TensorProto.FLOAT):
    nodes = [helper.make_node("Cast", ["pixels"], ["out"], to=TensorProto.FLOAT)]
    ends = [("pixels", dtype), ("out", TensorProto.FLOAT)]
    graph = helper.make_graph(nodes, "g", *([helper.make_tensor_value_info(*end, shape)] for end in ends))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    return model.SerializeToString()


PLAIN = graph_taking(["batch", 3, 8, 4])


class FakeDevice:
    """Makes the clocks advance only in the runtime's calls: 1 ms an image, times `slowdown()`."""

    def __init__(self, monkeypatch):
        self.now, self.slowdown, self.calls = 0.0, lambda: 1, []
        run = onnxruntime.InferenceSession.run

        def counted(session, outputs, feed):
            (images,) = feed.values()
            self.calls.append((session, images))
            self.now += len(images) * self.slowdown() / 1000
            return run(session, outputs, feed)

        monkeypatch.setattr(onnxruntime.InferenceSession, "run", counted)
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(time, "thread_time", self.thread_time)

    def thread_time(self):
        self.now += 1e-9
        return self.now


@pytest.fixture
def device(monkeypatch):
    warn_once.cache_clear()
    return FakeDevice(monkeypatch)


def script(folder, text):
    path = folder / "a wrapper"
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return shlex.quote(str(path))


def python_with(folder, *packages):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for package in packages:
        source = Path(package.__file__).parent
        for part in source.parent.glob(f"{source.name}*"):
            (site / part.name).symlink_to(part)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """The Python of a device that has only NumPy and ONNX Runtime."""
    python = python_with(tmp_path_factory.mktemp("board"), np, onnxruntime)
    assert subprocess.run([python, "-I", "-c", "import onnx"], capture_output=True).returncode
    return f"{python} -I"


def test_any_graph_is_timed_for_the_whole_batch(device):
    graphs = [
        PLAIN,
        graph_taking([1, 3, 8, 4], TensorProto.FLOAT16),
        graph_taking([4, 8, 4, 3], TensorProto.UINT8),
        graph_taking([16, 3, 8, 4]),
    ]
    timer = Timer(LatencyConfig(batch=6)).checked()
    assert timer.latencies_ms(graphs) == pytest.approx([6, 6, 8, 16], rel=1e-3)
    assert timer.latencies_ms([]) == []


def test_a_timing_says_what_it_is():
    timer = Timer(LatencyConfig(batch=2, int8=True)).checked()
    description = json.loads(json.dumps(timer.description))
    assert list(description) == ["device", "runtime", "precision", "batch", "threads"]
    assert describe_timing(description | {"device": "Pi"}) == (
        f"2 images in int8 on 1 thread, ONNX Runtime {onnxruntime.__version__}, Pi"
    )


def test_several_threads_are_timed_by_the_wall_clock(device, monkeypatch):
    monkeypatch.setattr(time, "thread_time", lambda: device.thread_time() / 2)
    assert Timer().latencies_ms([PLAIN]) == pytest.approx([0.5], rel=1e-3)
    assert Timer(LatencyConfig(threads=2)).latencies_ms([PLAIN]) == pytest.approx([1], rel=1e-3)
    assert device.calls[-1][0].get_session_options().intra_op_num_threads == 2


def test_a_thread_clock_that_ticks_every_10_ms_is_not_used(device, monkeypatch):
    def coarse():
        device.now += 1e-4
        return device.now // 0.01 * 0.01

    monkeypatch.setattr(time, "thread_time", coarse)
    assert Timer().latencies_ms([PLAIN]) == pytest.approx([1], rel=1e-3)


def test_a_device_that_slows_down_gives_the_same_latencies(device, caplog):
    timer = Timer().checked()
    assert timer.latencies_ms([PLAIN]) == pytest.approx([1], rel=1e-3)
    assert "is busy" not in caplog.text
    device.slowdown = lambda: 3
    assert timer.latencies_ms([PLAIN]) == pytest.approx([1], rel=1e-3)
    assert "is busy" in caplog.text


def test_the_wall_clock_of_a_busy_device_is_never_scaled_down(device, caplog):
    timer = Timer(LatencyConfig(threads=2)).checked()
    device.slowdown = lambda: 3
    assert timer.latencies_ms([PLAIN]) == pytest.approx([3], rel=1e-3)
    assert "is busy" in caplog.text


def test_a_device_that_is_busy_from_the_start_is_noticed(device, caplog):
    device.slowdown = lambda: 1 if len(device.calls) % 3 else 5
    timer = Timer().checked()
    timer.latencies_ms([PLAIN])
    assert "is busy" in caplog.text


def test_int8_times_a_quantised_graph(monkeypatch):
    loaded, load = [], onnxruntime.InferenceSession.__init__

    def recorded(session, graph, *others, **options):
        loaded.append(graph)
        load(session, graph, *others, **options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", recorded)
    timer = Timer(LatencyConfig(int8=True))
    timer.latencies_ms([reference_graph()])
    small = loaded[-1]
    assert TensorProto.INT8 in {weight.data_type for weight in onnx.load_from_string(small).graph.initializer}
    timer.latencies_ms([small])
    assert loaded[-1] == small


class RowMaxima(nn.Module):
    def forward(self, maps):
        return nn.functional.max_pool2d(maps, (1, maps.shape[3])).reshape(maps.shape[0], -1)


def test_a_timing_graph_takes_any_batch_without_the_slow_exporter(monkeypatch):
    monkeypatch.delattr(torch.export, "export")
    model, images = nn.Sequential(nn.Conv2d(3, 2, 3), RowMaxima()), torch.randn(5, 3, 8, 4)
    session = onnxruntime.InferenceSession(timing_graph(model, (8, 4)))
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], model(images).data, atol=1e-5
    )


@pytest.mark.parametrize(
    ("runtime", "words"),
    [("onnxruntime:abacus", "no provider 'abacus', only .*cpu"), ("openvino", "pip install openvino")],
)
def test_a_missing_runtime_is_refused_on_entering(runtime, words, monkeypatch):
    for package in ("openvino", "openvino_telemetry"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=words):
        Timer(LatencyConfig(runtime=runtime)).checked()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_falls_back_to_the_cpu_is_refused(monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this provider must be missing")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(InputError, match="cannot run"):
        Timer(LatencyConfig(runtime="onnxruntime:cuda")).checked()


@pytest.mark.parametrize("through_a_shell", [False, True])
def test_another_python_does_the_timing(board, tmp_path, through_a_shell):
    like_ssh = script(tmp_path, 'echo "a notice" >&2; shift; exec sh -c "$*"')
    command = f"{like_ssh} pi {board}" if through_a_shell else board
    timer = Timer(LatencyConfig(batch=2), command).checked()
    here = Timer(LatencyConfig(batch=2)).checked()
    assert timer.description == here.description
    (found,) = timer.latencies_ms([PLAIN])
    assert 0 < found < 1000


def test_a_graph_that_the_device_cannot_run_is_an_error(board):
    with pytest.raises(RunError, match="cannot run a network"):
        Timer(command=board).latencies_ms([b"no graph"])


def test_a_device_without_the_runtime_is_refused(tmp_path):
    command = f"{python_with(tmp_path, np)} -I"
    with pytest.raises(InputError, match="pip install onnxruntime"):
        Timer(command=command).checked()


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("echo 'No route to host' >&2; exit 255", RunError, "255.*No route to host.*device is on"),
        ("exit 0", RunError, "passes standard input on"),
        ("echo Welcome; exec {board} -", InputError, "Welcome.*login banner"),
        ("echo 42", InputError, "other than timings"),
    ],
)
def test_a_command_that_fails_is_explained(board, tmp_path, text, error, words):
    with pytest.raises(error, match=words):
        Timer(command=script(tmp_path, text.format(board=board))).checked()


@pytest.mark.parametrize("command", ["no-such-program python3", "'unclosed", ""])
def test_a_command_that_cannot_start_is_refused(command):
    with pytest.raises(InputError, match="cannot be started"):
        Timer(command=command).checked()


def test_a_command_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(latency, "_CHECK_PATIENCE_SECONDS", 0.5)
    command = script(tmp_path, f"echo $$ > {tmp_path}/pid; exec sleep 60")
    with pytest.raises(RunError, match="was silent"):
        Timer(command=command).checked()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
