"""A stage's curves: a line of JSON for each record, mirrored to TensorBoard.

Events are written directly rather than by SummaryWriter's thread, so that a full disk is an ordinary error.
"""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from reid_nas.system.files import write_text

Curves = dict[str, dict[int, float]]
"""Values by tag and step."""


class MetricsLog:
    def __init__(self, path: Path, events: Path):
        self._path, self._first_events = path, events
        self._events = events

    def continue_from(self, step: int) -> None:
        """Drop what came after the checkpoint.

        A running TensorBoard never reads a file again, so each start gets a new one. They have no version
        header: TensorBoard then takes a step that goes back for a restart, and drops the same records.
        """
        kept = [_line(at, values) for at, values in self._records() if at <= step]
        for folder in (self._path.parent, self._events.parent):
            folder.mkdir(parents=True, exist_ok=True)
        write_text(self._path, "".join(kept))
        starts = len(list(self._events.parent.glob(f"{self._first_events.name}*")))
        self._events = Path(f"{self._first_events}.{starts:05}")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = event_pb2.Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag.encode(errors="replace").decode(), simple_value=value)
        with self._path.open("a") as lines, self._events.open("ab") as events:
            lines.write(_line(step, values))
            RecordWriter(events).write(event.SerializeToString())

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
