"""A run's folder: the names of its files, and reading them."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from reid_nas import migrate, results
from reid_nas.arch import ARCH_FILE, Architecture, load_architecture
from reid_nas.config import Config
from reid_nas.config_files import read_stored_config
from reid_nas.results import Plan, ResultFile, ScoredPath, read_json
from reid_nas.system.errors import InputError
from reid_nas.system.files import remove_partial_files, require_writable, write_text
from reid_nas.system.parsing import validate

ULTRALYTICS_FILE = "ultralytics.onnx"
"""A run's second ONNX file. It takes RGB in [0, 1], which no graph can tell from a hazy normalised crop."""
Curves = dict[str, dict[int, float]]
"""Values by tag and step."""


class MetricsLog:
    """Writes and reads a stage's curves: a line of JSON for each record, mirrored to TensorBoard."""

    def __init__(self, path: Path, events: Path):
        self._path, self._first_events = path, events

    def continue_from(self, step: int) -> None:
        """Drop what came after the checkpoint, and get ready to write."""
        write_text(self._path, "".join(_line(at, values) for at, values in self._records() if at <= step))
        # TensorBoard drops the later steps of every curve in a folder, so each stage has its own.
        folder = self._first_events.with_name(self._path.stem)
        folder.mkdir(parents=True, exist_ok=True)
        self._events = folder / f"events.out.tfevents.{time.time_ns()}"
        self._append_event(step=step + 1, file_version="brain.Event:2")
        self._append_event(step=step + 1, session_log={"status": "START"})

    def write(self, step: int, values: Mapping[str, float]) -> None:
        with self._path.open("a") as lines:
            lines.write(_line(step, values))
        scalars = [{"tag": tag.encode(errors="replace"), "simple_value": one} for tag, one in values.items()]
        self._append_event(step=step, summary={"value": scalars})

    def _append_event(self, **fields: Any) -> None:
        """Write one TensorBoard event. Its own writer has a thread, whose errors we could not report."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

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
        elif self._first_events.exists():
            yield from migrate.curves(self._first_events)


def _line(step: int, values: Mapping[str, float]) -> str:
    return json.dumps({"step": step, **values}) + "\n"


class RunFolder:
    """Names and reads the files of one run."""

    def __init__(self, path: Path):
        self.path = path
        self.config_file = path / "config.yaml"
        self.plan_file = path / "plan.json"
        self.arch_file = path / ARCH_FILE
        self.supernet_file = path / "supernet.safetensors"
        self.model_file = path / "model.safetensors"
        self.onnx_file = path / "model.onnx"
        self.ultralytics_file = path / ULTRALYTICS_FILE
        self.int8_file = path / "int8.onnx"
        self.trained_on_file = path / "trained_on.txt"
        self.report_file = path / "report.html"
        self.checkpoints = path / "checkpoints"
        self.finalists = path / "finalists"
        self.short_fits = path / "short_fits"
        self.statistics_file = self.finalists / "statistics.safetensors"
        self.record = ResultFile(path / "run.json", results.Record)
        self.search = ResultFile(path / "search.json", results.SearchResult)
        self.metrics = ResultFile(path / "metrics.json", results.Metrics)
        self.queries = ResultFile(path / "queries.json", results.Queries)
        self.comparison = ResultFile(path / "compare.json", results.Comparison)

    def __str__(self) -> str:
        return str(self.path)

    def own_files(self) -> list[Path]:
        """Return every file and folder that the constructor names."""
        named = (getattr(value, "path", value) for value in vars(self).values())
        return [path for path in named if path != self.path]

    def checkpoint_files(self, stage: str) -> tuple[Path, Path]:
        """Return a stage's newest checkpoint, and the one before it."""
        return self.checkpoints / f"{stage}.pt", self.checkpoints / f"{stage}.previous.pt"

    def curves(self, stage: str) -> MetricsLog:
        events = self.path / "tensorboard" / f"events.out.tfevents.{stage}"
        return MetricsLog(self.path / "curves" / f"{stage}.jsonl", events)

    def split_file(self, number: int) -> Path:
        return self.path / ("split.csv" if number == 1 else f"split-{number}.csv")

    def split_files(self) -> list[Path]:
        found = self.path.glob("split*.csv")
        return sorted(path for path in found if re.fullmatch(r"split(-\d+)?", path.stem))

    def trial_folders(self) -> list["RunFolder"]:
        return [RunFolder(path) for path in sorted(self.path.glob("trials/*/"))]

    def winner(self, search: results.SearchResult | None = None) -> ScoredPath | None:
        """Return the candidate that won this folder's search."""
        search = search or self.search.read()
        return search and next((one for one in search["paths"] if one["name"] == search.get("winner")), None)

    def searched_weights(self, search: results.SearchResult | None = None) -> Path:
        return self.path / winner["weights"] if (winner := self.winner(search)) else self.supernet_file

    def read_trained_on(self) -> str:
        """Return the record of the images that the run's model has learnt from. Earlier runs have none."""
        return self.trained_on_file.read_text() if self.trained_on_file.exists() else ""

    def has_record(self) -> bool:
        """Return whether the folder has our `run.json`. Other tools write a file of that name too."""
        try:
            return "fingerprints" in read_json(self.record.path)
        except InputError:
            return False

    def has_begun_training(self) -> bool:
        return any(map(Path.exists, (*self.checkpoint_files("train"), self.model_file, self.metrics.path)))

    def read_record(self) -> results.Record:
        if not (self.record.path.is_file() and (record := self.record.read())):
            name = self.record.path.name
            raise InputError(f"{self} is not a run folder: it has no {name}. Give the --out of a run.")
        return record

    def read_config(self, warns: bool = False) -> Config | None:
        # The record is written first, so a run that was killed between the two has no config yet.
        return (
            read_stored_config(self.config_file, warns)
            if self.has_record() and self.config_file.exists()
            else None
        )

    def read_plan(self) -> Plan | None:
        if not (self.has_record() and self.plan_file.exists()):
            return None
        return validate(Plan, migrate.plan(read_json(self.plan_file), self.plan_file), str(self.plan_file))

    def read_arch(self) -> Architecture:
        """Return the network that was found or trained, with its input size."""
        winner = None if self.arch_file.exists() else self.winner()
        arch = load_architecture(str(self.path / winner["arch"] if winner else self.arch_file))
        return arch if arch.input else arch.at_size(read_stored_config(self.config_file).data.size_or((0, 0)))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other processes, and remove it again if no run begins in it.

        The operating system frees the lock however the process ends.
        """
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        require_writable(self.path)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{self} is in use by another process. Wait, or choose another --out.") from None
        try:
            if self.has_record():
                remove_partial_files(self.path)
            yield
        finally:
            if not self.has_record():
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    for path in made:
                        path.rmdir()
            lock.release()
