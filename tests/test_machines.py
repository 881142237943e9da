"""Machines and libraries that behave otherwise than this one."""

import ctypes
import os
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from support import TINY, arch_of, cli, read_json

from reid_nas import InputError, RunError
from reid_nas.jobs.resolve import precision_for
from reid_nas.system import hardware, process


def pretend_a_failing_gpu(monkeypatch, error):
    def ones(*_, **__):
        raise error

    for name, answer in {"is_available": True, "current_device": 0, "device_count": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(hardware, "_cuda_fault", hardware._cuda_fault.__wrapped__)


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"),
        RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
    ],
)
def test_a_full_or_busy_gpu_is_an_error_and_no_reason_for_the_cpu(monkeypatch, device, error):
    pretend_a_failing_gpu(monkeypatch, error)
    with pytest.raises(RunError, match=r"CUDA.*device=cpu"):
        hardware.choose_device(device)
    assert hardware.choose_device("cpu").type == "cpu"


def test_a_gpu_without_kernels_is_passed_over_or_refused(monkeypatch, caplog):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    pretend_a_failing_gpu(monkeypatch, error)
    assert hardware.choose_device("auto").type == "cpu" and "no kernel image" in caplog.text
    with pytest.raises(InputError, match="no kernel image"):
        hardware.choose_device("cuda")


def test_mps_does_not_train_where_its_gradients_are_wrong(monkeypatch, people, tmp_path):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.1"))
    assert cli("run", "--data", people, "--out", tmp_path / "run", *TINY, "device=mps").refused("2.14")


@pytest.mark.parametrize(("accepts", "wanted"), [(1, [-3, -1]), (0, [-3])])
def test_trimming_is_left_alone_where_the_mmap_threshold_is_refused(monkeypatch, accepts, wanted):
    options = []
    library = SimpleNamespace(mallopt=lambda option, _: options.append(option) or accepts)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(process.platform, "libc_ver", lambda: ("glibc", "2.31"))
    process.keep_freed_memory()
    assert options == wanted


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_memory_limit_is_read(tmp_path, name):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("123456\n")
    assert hardware.memory_bytes(tmp_path) == 123456


@pytest.mark.parametrize(("processes", "asked", "wanted"), [("2", "1", 4), ("2", "3", 3), ("1", "1", 1)])
def test_ranks_share_the_cores_though_torchrun_asks_for_one(monkeypatch, processes, asked, wanted):
    monkeypatch.setattr(hardware, "cpu_count", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: int(asked))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", processes)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert hardware.choose_threads("auto") == wanted


def test_windows_is_not_asked_for_what_it_lacks(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setitem(sys.modules, "resource", None)
    assert process.peak_memory_bytes() is None


def test_onnx_runtime_may_be_installed_under_another_name(people, tmp_path, monkeypatch, untimed):
    wanted = metadata.version("onnxruntime")
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: ())
    assert cli("search", "--data", people, "--out", tmp_path, *TINY, "search.steps=1").status == 0
    assert read_json(tmp_path / "run.json")["versions"]["onnxruntime"] == wanted


def test_a_run_outlives_its_reader_and_leaves_no_telemetry(people, tmp_path):
    home = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home/cache")}
    (tmp_path / "home").mkdir()
    environment = {
        key: value for key, value in os.environ.items() if key not in ("ORT_DISABLE_TELEMETRY", "CI")
    }
    words = ["search", "--data", people, "--out", tmp_path / "run", *TINY, "search.steps=2"]
    with subprocess.Popen(
        [sys.executable, "-m", "reid_nas", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment | home,
    ) as child:
        child.stdout.close()
    assert child.returncode == 0 and (tmp_path / "run/report.html").exists()
    assert not [path for path in (tmp_path / "home").rglob("*") if "onnxruntime" in str(path).lower()]


@pytest.mark.parametrize(("cuda", "remedy"), [(None, "CPU-only build"), ("13.0", "Update the driver")])
def test_a_card_that_torch_does_not_see_is_named_with_the_remedy(monkeypatch, tmp_path, caplog, cuda, remedy):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 3060, 470.82'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(hardware, "_unseen_card", hardware._unseen_card.__wrapped__)
    assert (
        hardware.choose_device("auto").type == "cpu" and "RTX 3060" in caplog.text and remedy in caplog.text
    )
    with pytest.raises(InputError, match=remedy):
        hardware.choose_device("cuda")


@pytest.mark.parametrize(
    ("card", "precision"),
    [("NVIDIA GeForce GTX 1660 Ti", "fp32"), ("NVIDIA T600", "fp32"), ("Tesla T4", "fp16")],
)
def test_cards_whose_fp16_gives_nan_train_in_fp32(monkeypatch, card, precision):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
    assert precision_for(torch.device("cuda"), arch_of({})) == precision
