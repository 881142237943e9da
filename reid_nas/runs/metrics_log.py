"""A stage's curves, as one TensorBoard event file. The report reads them back from there.

Written directly rather than by SummaryWriter's thread, so that a full disk is an ordinary error and
a resumed run can drop what was written after its checkpoint.
"""

import io
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from reid_nas.system.files import write_bytes

Curves = dict[str, dict[int, float]]
"""Values by tag and step."""


def _encoded(events: Iterable[Any]) -> bytes:
    buffer = io.BytesIO()
    for event in events:
        RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


class MetricsLog:
    def __init__(self, run: Path, stage: str):
        self._path = run / "tensorboard" / f"events.out.tfevents.{stage}"

    def _events(self) -> list[Any]:
        if not self._path.exists():
            return []
        return [event for event in LegacyEventFileLoader(str(self._path)).Load() if event.summary.value]

    def continue_from(self, step: int) -> None:
        header = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
        self._path.parent.mkdir(exist_ok=True)
        write_bytes(
            self._path, _encoded([header, *(event for event in self._events() if event.step <= step)])
        )

    def write(self, step: int, values: Mapping[str, float]) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag.encode(errors="replace").decode(), simple_value=value)
        with self._path.open("ab") as file:
            file.write(_encoded([event]))

    def read(self) -> Curves:
        curves: Curves = {}
        for event in self._events():
            for value in event.summary.value:
                curves.setdefault(value.tag, {})[event.step] = value.simple_value
        return curves
