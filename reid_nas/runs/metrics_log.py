"""A stage's curves: a line of JSON for each record, mirrored to TensorBoard."""

import json
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from reid_nas.system.files import write_text

Curves = dict[str, dict[int, float]]
"""Values by tag and step."""


class MetricsLog:
    def __init__(self, path: Path, events: Path):
        self._path, self._first_events = path, events

    def continue_from(self, step: int) -> None:
        """Drop what came after the checkpoint, and get ready to write."""
        from torch.utils.tensorboard import SummaryWriter

        write_text(self._path, "".join(_line(at, values) for at, values in self._records() if at <= step))
        # TensorBoard drops the later steps of every curve in a folder, so each stage has its own.
        self._board = SummaryWriter(self._first_events.with_name(self._path.stem), purge_step=step + 1)
        weakref.finalize(self, self._board.close)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        with self._path.open("a") as lines:
            lines.write(_line(step, values))
        for tag, value in values.items():
            self._board.add_scalar(tag.encode(errors="replace").decode(), value, step)
        self._board.flush()

    def read(self) -> Curves:
        curves: Curves = {}
        for step, values in self._records():
            for tag, value in values.items():
                curves.setdefault(tag, {})[step] = value
        return curves

    def _records(self) -> Iterator[tuple[int, dict[str, float]]]:
        if self._path.exists():
            with self._path.open() as lines, suppress(ValueError):  # a kill may have cut the last line
                for values in map(json.loads, lines):
                    yield values.pop("step"), values
        elif self._first_events.exists():  # version 1 kept the events alone
            from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

            for event in LegacyEventFileLoader(str(self._first_events)).Load():
                if event.summary.value:
                    yield event.step, {value.tag: value.simple_value for value in event.summary.value}


def _line(step: int, values: Mapping[str, float]) -> str:
    return json.dumps({"step": step, **values}) + "\n"
