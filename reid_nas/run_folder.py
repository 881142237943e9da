"""The one owner of a run folder's names. A trial's folder has the same ones."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from reid_nas import results
from reid_nas.arch import ARCH_FILE, Architecture, load_architecture
from reid_nas.config import Config
from reid_nas.config_files import load_config
from reid_nas.results import ResultFile, read_json
from reid_nas.runs.metrics_log import MetricsLog
from reid_nas.runs.rounds import Rounds
from reid_nas.spec.plan import PLAN_VERSION, Plan
from reid_nas.system.errors import InputError
from reid_nas.system.files import remove_partial_files, require_writable
from reid_nas.system.parsing import require_version, validate


class RunFolder:
    def __init__(self, path: Path):
        self.path = path
        self.config_file = path / "config.yaml"
        self.plan_file = path / "plan.json"
        self.arch_file = path / ARCH_FILE
        self.supernet_file = path / "supernet.safetensors"
        self.model_file = path / "model.safetensors"
        self.onnx_file = path / "model.onnx"
        self.report_file = path / "report.html"
        self.checkpoints = path / "checkpoints"
        self.record = ResultFile(path / "run.json", results.Record)
        self.search = ResultFile(path / "search.json", results.SearchResult)
        self.metrics = ResultFile(path / "metrics.json", results.Metrics)
        self.queries = ResultFile(path / "queries.json", results.Queries)
        self.comparison = ResultFile(path / "compare.json", results.Comparison)
        self.rounds = ResultFile(path / "rounds.json", Rounds)
        self.survey_file = path / "survey.jsonl"
        self.trial = ResultFile(path / "trial.json", results.TrialResult)

    def __str__(self) -> str:
        return str(self.path)

    def own_files(self) -> list[Path]:
        """All that is named above."""
        named = (getattr(value, "path", value) for value in vars(self).values())
        return [path for path in named if path != self.path]

    def checkpoint_files(self, stage: str) -> tuple[Path, Path]:
        """The newest, and the one before it."""
        return self.checkpoints / f"{stage}.pt", self.checkpoints / f"{stage}.previous.pt"

    def curves(self, stage: str) -> MetricsLog:
        events = self.path / "tensorboard" / f"events.out.tfevents.{stage}"
        return MetricsLog(self.path / "curves" / f"{stage}.jsonl", events)

    def split_file(self, number: int) -> Path:
        return self.path / ("split.csv" if number == 1 else f"split-{number}.csv")

    def split_files(self) -> list[Path]:
        found = self.path.glob("split*.csv")
        return sorted(path for path in found if re.fullmatch(r"split(-\d+)?", path.stem))

    def trial_folder(self, key: str) -> "RunFolder":
        return RunFolder(self.path / "trials" / key)

    def trial_folders(self) -> list["RunFolder"]:
        return [RunFolder(path) for path in sorted(self.path.glob("trials/*/"))]

    def searched_weights(self) -> Path:
        """Those of the search's best trial, or of its supernet."""
        search = self.search.read()
        winner = search.get("winner") if search else None
        return self.trial_folder(str(winner)).model_file if winner else self.supernet_file

    def has_record(self) -> bool:
        """Other tools write a run.json too."""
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

    def read_config(self) -> Config | None:
        # The record is written first, so a run that was killed between the two has no config yet.
        return load_config(self.config_file) if self.has_record() and self.config_file.exists() else None

    def read_plan(self) -> Plan | None:
        """A run of version 1 has none."""
        if not (self.has_record() and self.plan_file.exists()):
            return None
        content = read_json(self.plan_file)
        require_version(content.get("version"), PLAN_VERSION, self.plan_file)
        return validate(Plan, content, str(self.plan_file))

    def read_arch(self) -> Architecture:
        return load_architecture(str(self.arch_file), "architectures")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees the lock however the process ends. A refused command leaves nothing."""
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
