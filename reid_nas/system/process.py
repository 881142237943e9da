"""Manage the process's memory and signals."""

import ctypes
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from reid_nas.system.errors import Interrupted


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, which then zeroes it for the next.

    This affects the whole process, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        # Before 2.35, glibc refuses this mmap threshold. Setting only the trim threshold would then fix
        # the mmap threshold at its small default.
        if mallopt(mmap_threshold, 2**30):
            mallopt(trim_threshold, 2**30)


def peak_memory_bytes() -> int | None:
    """Return the process's peak resident memory, or None on Windows, which has no getrusage."""
    if sys.platform == "win32":
        return None
    # Linux's getrusage would count the parent's peak as well.
    with suppress(OSError, StopIteration), open("/proc/self/status") as lines:
        return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts it in bytes


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def raising_on_signals() -> Iterator[list[int]]:
    """Raise Interrupted on SIGINT or SIGTERM. Yield the list of the signals that have arrived."""
    received: list[int] = []

    def interrupt(number: int) -> None:
        received.append(number)
        raise Interrupted(number)

    with _handled_by(interrupt):
        yield received


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Delay SIGINT and SIGTERM until the block ends. Yield the list of the signals that have arrived."""
    received: list[int] = []
    with _handled_by(received.append):
        yield received
    if received:
        handler = signal.getsignal(received[0])
        if callable(handler) and handler is not signal.default_int_handler:
            handler(received[0], None)
        raise Interrupted(received[0])
