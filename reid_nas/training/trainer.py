"""The loop of a stage: its length, curves, checkpoints and signals."""

import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from reid_nas.runs.metrics_log import MetricsLog
from reid_nas.system.errors import InputError, RunError, first_line
from reid_nas.system.progress import Progress, log
from reid_nas.system.signals import deferring_signals
from reid_nas.training.checkpoints import Checkpoints
from reid_nas.training.stage_engine import StageEngine

_RECORDS = 100


@dataclass
class Position:
    step: int = 0
    seconds: float = 0.0
    finished: bool = False


class Trainer:
    def __init__(self, engine: StageEngine, folder: Path, checkpoint_seconds: float):
        self._engine, self._dist_env, self._interval = engine, engine.runtime.dist_env, checkpoint_seconds
        self._checkpoints, self._log = Checkpoints(folder, engine.name), MetricsLog(folder, engine.name)
        self._steps = engine.stage.steps or (engine.stage.epochs or 0) * len(engine.batches)
        self._budget = 60 * (engine.stage.minutes or 0)
        self._at = Position()
        self._unrecorded: list[Tensor] = []

    def run(self) -> dict[str, float]:
        """Go on from the last checkpoint to the end. Returns how long the stage was."""
        engine, device = self._engine, self._engine.runtime.device
        self._resume()
        if not self._at.finished:
            self._dist_env.on_rank0(lambda: self._log.continue_from(self._at.step))
            engine.set_model_mode("train")
            try:
                with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                    self._loop()
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
                    raise
                raise RunError(
                    f"Out of memory. Raise {engine.name}.accumulate or set {engine.name}.recompute=true, "
                    f"or lower {engine.name}.batch_size with a new --out."
                ) from None
        self._dist_env.broadcast_buffers(engine.network)
        steps = self._at.step
        engine.move_to(steps - 1, annealed=1.0)  # where a finished stage was only loaded
        return {"steps": steps, "epochs": steps / len(engine.batches), "seconds": self._at.seconds}

    def _resume(self) -> None:
        saved = self._dist_env.on_rank0(self._checkpoints.load)
        if saved is None:
            return
        try:
            self._engine.load_state_dict(saved["engine"])
            self._at = Position(int(saved["step"]), float(saved["seconds"]), bool(saved["finished"]))
        except (RuntimeError, KeyError, ValueError, TypeError) as error:
            raise InputError(
                f"{self._checkpoints.newest} is not from this run ({first_line(error)}). "
                "Delete it to redo that stage."
            ) from None
        if not self._at.finished:
            log.info(f"Resuming the {self._engine.name} stage at step {self._at.step}.")

    def _progress(self) -> float:
        return self._at.step / self._steps if self._steps else min(1.0, self._at.seconds / self._budget)

    def _loop(self) -> None:
        engine, at = self._engine, self._at
        origin, saved_at, detail = time.monotonic() - at.seconds, at.seconds, ""
        with deferring_signals() as signals, Progress(engine.name, self._progress()) as bar:
            while not at.finished:
                progress = self._progress()
                # Known beforehand, so that even the shortest search ends at the lowest temperature.
                if self._steps:
                    is_last = at.step + 1 >= self._steps
                else:
                    is_last = at.seconds * (1 + 1 / max(at.step, 1)) >= self._budget
                summary = engine.take_step(at.step, progress, annealed=1.0 if is_last else progress)
                self._unrecorded.append(torch.stack([summary["loss"], summary["acc"]]))
                at.step, at.finished = at.step + 1, is_last
                at.seconds, signal = self._dist_env.maximum(
                    [time.monotonic() - origin, max(signals, default=0)]
                )

                ends_epoch = at.step % len(engine.batches) == 0
                ticked = math.floor(_RECORDS * self._progress()) > math.floor(_RECORDS * progress)
                if ticked or ends_epoch or is_last or at.step == 1:
                    detail = self._record()
                elif engine.runtime.device.type == "cpu":  # where asking costs nothing
                    self._require_healthy()
                if signal or is_last or at.seconds - saved_at >= self._interval:
                    self._save()
                    saved_at = at.seconds
                bar.update(self._progress(), detail)
                if signal:
                    signals.append(int(signal))  # it may have reached only another rank
                    break

    def _record(self) -> str:
        engine, name = self._engine, self._engine.name
        self._require_healthy()
        loss, accuracy = self._dist_env.mean(torch.stack(self._unrecorded).mean(0)).tolist()
        self._unrecorded.clear()
        scalars = {"loss": loss, "acc": accuracy, "lr": engine.lr} | engine.routes.take()
        values = {f"{name}/{tag}": value for tag, value in scalars.items()}
        if (choices := engine.network.choices) is not None:
            values[f"{name}/lmda"] = engine.lmda
            for choice, of in choices.by_name(choices.probabilities(engine.lmda).tolist()).items():
                values |= {f"choice/{choice}/{candidate}": value for candidate, value in of.items()}
        self._dist_env.on_rank0(lambda: self._log.write(self._at.step, values))
        return f"epoch {engine.epoch + 1}  loss {loss:.2f}  acc {accuracy:.0f}%"

    def _save(self) -> None:
        engine = self._engine
        if engine.guard.skipped_in_a_row and not self._at.finished:
            return  # these weights may be the cause; the last checkpoint is the better one to keep
        healthy = all(tensor.isfinite().all() for tensor in engine.network.state_dict().values())
        if self._dist_env.maximum([not healthy or (self._at.finished and not self._gives_finite_features())])[
            0
        ]:
            raise self._divergence()
        self._dist_env.on_rank0(
            lambda: self._checkpoints.save(asdict(self._at) | {"engine": engine.state_dict()})
        )

    @torch.no_grad()
    def _gives_finite_features(self) -> bool:
        features = self._engine.network.eval()(self._engine.batches.at(0)["img"])
        return bool(features.isfinite().all() and self._engine.guard.skipped_in_a_row < 3)

    def _require_healthy(self) -> None:
        if self._engine.guard.has_diverged():
            raise self._divergence()

    def _divergence(self) -> RunError:
        name, path = self._engine.name, self._checkpoints.newest
        precision = ", or set precision=fp32" if self._engine.runtime.precision == "fp16" else ""
        return RunError(
            f"The {name} stage diverged at step {self._at.step}: the loss or gradients stay non-finite. "
            f"Lower {name}.lr (now {self._engine.stage.lr:g}){precision}, with a new --out."
            + (f" The last good checkpoint is {path}." if path.exists() else "")
        )
