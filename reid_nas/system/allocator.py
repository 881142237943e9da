"""The process's memory."""

import ctypes
import platform
import sys
from contextlib import suppress


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, which then zeroes it for the next.

    This affects the whole process, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        # Before glibc 2.35 this is refused, and the other alone would freeze it at its small default.
        if mallopt(mmap_threshold, 2**30):
            mallopt(trim_threshold, 2**30)


def peak_memory_bytes() -> int | None:
    """None on Windows, which has no getrusage."""
    if sys.platform == "win32":
        return None
    # Linux's getrusage would count the parent's peak as well.
    with suppress(OSError, StopIteration), open("/proc/self/status") as lines:
        return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts it in bytes
