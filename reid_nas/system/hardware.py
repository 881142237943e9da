"""What this machine offers: devices, cores, number formats and memory."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from reid_nas.system.errors import InputError, first_line
from reid_nas.system.progress import log

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CGROUP = Path("/sys/fs/cgroup")


_warn_once = cache(log.warning)


@cache
def _cuda_fault() -> str | None:
    """PyTorch lists a GPU even where its build has no kernels for it."""
    index = min(int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count() - 1)
    try:
        torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except RuntimeError as error:
        return f"this PyTorch cannot run on it ({first_line(error)}). Install a build for that GPU."
    return None


def require_trainable(device: torch.device) -> None:
    if device.type == "mps" and torch.__version__ < "2.14":
        raise InputError(
            "Before PyTorch 2.14, MPS gives wrong gradients for BatchNorm in channels-last. "
            "Upgrade PyTorch, or set device=cpu."
        )


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cuda" and (fault := _cuda_fault()):
            _warn_once(f"The GPU is not used: {fault}")
            name = "cpu"
    elif name == "cuda" and torch.cuda.is_available() and (fault := _cuda_fault()):
        raise InputError(f"device=cuda: {fault}")
    present = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if not present.get(name):
        raise InputError(f"device={name}, but PyTorch finds no such device here. Use device=cpu.")
    if name != "cuda":
        return torch.device(name)
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise InputError(f"There are more processes than the {index} GPUs here. Lower --nproc-per-node.")
    return torch.device("cuda", index)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _numbers(*paths: Path) -> list[int]:
    """The whole numbers in these files; none if one is missing or says `max`."""
    with suppress(OSError, ValueError):
        return [int(word) for path in paths for word in path.read_text().split()]
    return []


def usable_cores(cgroup: Path = _CGROUP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    version_1 = cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    quota = _numbers(cgroup / "cpu.max") or _numbers(*version_1)
    return min(cores, math.ceil(quota[0] / quota[1])) if quota and quota[0] > 0 else cores


def choose_threads(setting: int | str) -> int:
    if isinstance(setting, int):
        return setting
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = max(1, usable_cores() // processes)
    if processes > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's doing, not the user's
        return share
    # torch's own count leaves out hyperthreads and follows OMP_NUM_THREADS, but knows no quota.
    return min(torch.get_num_threads(), share)


@contextmanager
def using_threads(setting: int | str) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(choose_threads(setting))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def memory_bytes(cgroup: Path = _CGROUP) -> float:
    limits: list[float] = [
        math.inf,
        *_numbers(cgroup / "memory.max"),
        *_numbers(cgroup / "memory/memory.limit_in_bytes"),
    ]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def processor_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def describe_hardware(device: torch.device) -> str:
    described = f"{processor_name()}, {usable_cores()} cores"
    return f"{torch.cuda.get_device_name(device)}; {described}" if device.type == "cuda" else described
