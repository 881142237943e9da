"""SIGINT and SIGTERM end a job at once, or where a stage can save itself, after the current step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from reid_nas.errors import Interrupted


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def raising_on_signals() -> AbstractContextManager[None]:
    def interrupt(number: int) -> None:
        raise Interrupted(number)

    return _handled_by(interrupt)


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals which arrive. One that the block ignores is raised after it."""
    received: list[int] = []
    with _handled_by(received.append):
        yield received
    if received:
        raise Interrupted(received[0])
