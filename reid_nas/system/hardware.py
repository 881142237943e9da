"""What this machine offers: devices, cores, number formats and memory."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
from joblib import cpu_count

from reid_nas.system.errors import InputError, RunError, first_line
from reid_nas.system.files import warn_once

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WRONG_BUILD = ("no kernel image", "invalid device function", "unsupported toolchain")
_OUT_OF_MEMORY = ("allocate memory", "could not create a primitive")  # the second is oneDNN's


def _cuda_device() -> torch.device:
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise InputError(f"There are more processes than the {index} GPUs here. Lower --nproc-per-node.")
    return torch.device("cuda", index)


@cache
def _cuda_fault() -> str | None:
    """PyTorch lists a GPU even where its build has no kernels for it. Any other failure is an error."""
    try:
        torch.ones(1, device=_cuda_device()).add_(1).item()
    except RuntimeError as error:
        if any(words in str(error) for words in _WRONG_BUILD):
            return f"this PyTorch cannot run on it ({first_line(error)}). Install a build for that GPU."
        raise RunError(
            f"The GPU cannot be used now ({first_line(error)}). If it is full or busy, free it or choose "
            "another with CUDA_VISIBLE_DEVICES. To work without it, set device=cpu."
        ) from None
    return None


def require_trainable(device: torch.device) -> None:
    if device.type == "mps" and torch.__version__ < "2.14":
        raise InputError(
            "Before PyTorch 2.14, MPS gives wrong gradients for BatchNorm in channels-last. "
            "Upgrade PyTorch, or set device=cpu."
        )


def choose_device(name: str) -> torch.device:
    if name in ("auto", "cuda") and torch.cuda.is_available():
        if not (fault := _cuda_fault()):
            return _cuda_device()
        if name == "cuda":
            raise InputError(f"device=cuda: {fault}")
        warn_once(f"The GPU is not used: {fault}")
    if name in ("auto", "cpu"):
        return torch.device("cpu")
    if name == "mps" and torch.backends.mps.is_available():
        return torch.device("mps")
    raise InputError(f"device={name}, but PyTorch finds no such device here. Use device=cpu.")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_threads(setting: int | str) -> int:
    if isinstance(setting, int):
        return setting
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = max(1, cpu_count() // processes)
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


@contextmanager
def tuning_cudnn(is_worthwhile: bool) -> Iterator[None]:
    """cuDNN times its kernels for each new shape, which pays only where a few shapes recur."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, is_worthwhile
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def on_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
            raise RunError(f"Out of memory. {advice}") from None
        raise


def memory_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The machine's memory, or the container's limit."""
    limits = [math.inf]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # without a limit, the file is missing or says `max`
            limits.append(int((cgroup / name).read_text()))
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def processor_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def describe_hardware(device: torch.device) -> str:
    described = f"{processor_name()}, {cpu_count()} cores"
    return f"{torch.cuda.get_device_name(device)}; {described}" if device.type == "cuda" else described
