"""SIGINT and SIGTERM end a job at once, or where a stage can save itself, after the current step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from reid_nas.system.errors import Interrupted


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
    """Yield a list of the signals that have arrived."""
    received: list[int] = []

    def interrupt(number: int) -> None:
        received.append(number)
        raise Interrupted(number)

    with _handled_by(interrupt):
        yield received


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals which arrive. They take effect after the block."""
    received: list[int] = []
    with _handled_by(received.append):
        yield received
    if received:
        handler = signal.getsignal(received[0])
        if callable(handler) and handler is not signal.default_int_handler:
            handler(received[0], None)
        raise Interrupted(received[0])
