"""Find this machine's devices, cores, number formats and memory."""

import math
import os
import platform
import re
import shutil
import subprocess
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
_INSTALL = "Install a build from pytorch.org"
_OUT_OF_MEMORY = ("allocate memory", "could not create a primitive")  # the second is oneDNN's


def _cuda_device() -> torch.device:
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= torch.cuda.device_count():
        raise InputError(f"There are more processes than the {index} GPUs here. Lower --nproc-per-node.")
    return torch.device("cuda", index)


@cache
def _cuda_fault() -> str | None:
    """Return why this PyTorch build cannot run on the GPU that it lists, or None if it can.

    A GPU that fails for another reason, such as being full, raises an error.
    """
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


@cache
def _unseen_card() -> str | None:
    """Return why PyTorch does not see this machine's NVIDIA card, or None if there is no such card."""
    if "CUDA_VISIBLE_DEVICES" in os.environ or not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return "nvidia-smi fails, so NVIDIA's driver is not running. Install it again, or restart."
    card, _, driver = listing.partition("\n")[0].rpartition(", ")
    if torch.version.cuda is None:
        return f"this PyTorch is a CPU-only build, so it cannot use the {card}. {_INSTALL} for CUDA."
    return (
        f"this PyTorch is built for CUDA {torch.version.cuda}, which does not work with the {card}'s driver "
        f"{driver}. Update the driver. Or {_INSTALL.lower()} for an older CUDA."
    )


def choose_device(name: str) -> torch.device:
    """Return the device that the `device` key means here, and warn of a GPU that cannot be used."""
    if name in ("auto", "cuda"):
        is_seen = torch.cuda.is_available()
        fault = _cuda_fault() if is_seen else _unseen_card()
        if is_seen and not fault:
            return _cuda_device()
        if fault and name == "cuda":
            raise InputError(f"device=cuda: {fault}")
        if fault:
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


def has_sound_fp16(device: torch.device) -> bool:
    """Return whether fp16 trains well here. GTX 16xx cards, and Quadros of that chip, give NaN losses."""
    if device.type != "cuda":
        return False
    return not re.search(r"GTX 16\d\d|\bT(400|5[05]0|600|1[02]00|2000)\b", torch.cuda.get_device_name(device))


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the context for mixed precision, which does nothing in `fp32`."""
    is_mixed = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if is_mixed else None, enabled=is_mixed)


def choose_threads(setting: int | str) -> int:
    """Return the number of threads for the `threads` key. With `auto`, the ranks share the cores."""
    if isinstance(setting, int):
        return setting
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = max(1, cpu_count() // processes)
    if processes > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun sets this itself
        return share
    # torch's own count leaves out hyperthreads and follows OMP_NUM_THREADS, but ignores a container's quota.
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
    """Set whether cuDNN times its kernels for each new shape. That pays only if a few shapes recur."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, is_worthwhile
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def on_out_of_memory(advice: str) -> Iterator[None]:
    """Turn an out-of-memory error of any device into a RunError with this advice."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
            raise RunError(f"Out of memory. {advice}") from None
        raise


def memory_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Return the machine's memory, or the container's limit if that is lower."""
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


def describe_device(device: torch.device) -> str:
    """Return words for where a job runs, such as "the CPU with 2 threads"."""
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"the CPU with {threads} thread{'s' * (threads > 1)}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "Apple's GPU (MPS)"


def describe_hardware(device: torch.device) -> str:
    described = f"{processor_name()}, {cpu_count()} cores"
    return f"{torch.cuda.get_device_name(device)}; {described}" if device.type == "cuda" else described
