"""Show messages and progress on standard error."""

import logging
import sys
import time
from typing import Self

from rich import progress as bars
from rich.console import Console

log = logging.getLogger("reid_nas")
_SECONDS_BETWEEN_LINES = 15


class Progress:
    """Shows a bar on a terminal, and plain lines elsewhere. It is silent unless INFO messages are logged."""

    def __init__(self, title: str, done: float = 0.0, shown: bool = True):
        self._title, self._done_at_start = title, done
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if shown and log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
            columns = (
                bars.TextColumn(f"{title:<7}"),
                bars.BarColumn(),
                bars.TaskProgressColumn(),
                bars.TextColumn("{task.description}", markup=False),
            )
            self._bar = bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task("", total=1.0)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, done: float, detail: str = "") -> None:
        now = time.monotonic()
        left = (now - self._started) * max(1 - done, 0) / max(done - self._done_at_start, 1e-9)
        text = f"{int(left // 60)}:{int(left % 60):02d} left  {detail}".rstrip()
        if self._bar:
            self._bar.update(self._task, completed=done, description=text)
        elif now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info(f"{self._title} {min(done, 1):4.0%}  {text}")
