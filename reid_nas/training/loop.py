"""A trainer run to its end: the length, curves, validation, checkpoints and signals."""

import io
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reid_nas import migrate
from reid_nas.models.weights_io import read_torch_file
from reid_nas.results import Length, Validation
from reid_nas.run_folder import RunFolder
from reid_nas.system.errors import InputError, RunError, first_line
from reid_nas.system.files import replacing
from reid_nas.system.hardware import on_out_of_memory
from reid_nas.system.process import deferring_signals
from reid_nas.system.progress import Progress, log
from reid_nas.training.trainer import Trainer

_RECORDS = 100
_KEYS = {"version", "step", "seconds", "finished", "engine"}
_LESS_MEMORY = "Raise {} or set {}=true, or lower {} with a new --out."


class Checkpoints:
    """A stage keeps its newest checkpoint and the one before it."""

    def __init__(self, folder: RunFolder, stage: str):
        self.newest, self._previous = folder.checkpoint_files(stage)

    def exist(self) -> bool:
        return self.newest.exists() or self._previous.exists()

    def save(self, content: dict[str, Any]) -> None:
        buffer = io.BytesIO()  # torch's own file writer would hide a full disk behind an obscure error
        torch.save({"version": migrate.CHECKPOINT_VERSION, **content}, buffer)
        self.newest.parent.mkdir(exist_ok=True)
        with replacing(self.newest, keep_old_as=self._previous) as partial:
            partial.write_bytes(buffer.getbuffer())

    def load(self) -> dict[str, Any] | None:
        """The newest that is whole, or None if the stage has not begun."""
        faults = []
        for path in filter(Path.exists, (self.newest, self._previous)):
            try:
                content = read_torch_file(path)
            except InputError as error:
                faults.append(str(error))
                continue
            if isinstance(content, dict) and "version" in content:
                migrate.version_of(content, migrate.CHECKPOINT_VERSION, path)
            if not isinstance(content, dict) or not content.keys() >= _KEYS:
                faults.append(f"{path} is not a reid-nas checkpoint.")
                continue
            if faults:
                log.warning(
                    f"{self.newest} is damaged. Falling back to the previous checkpoint, {path.name}."
                )
                # Moved aside, or the next save would keep it in place of the good one.
                self.newest.replace(self.newest.with_suffix(".damaged"))
            return content
        if faults:
            raise InputError(
                f"No checkpoint can be read. {' '.join(faults)} Or delete it to redo that stage."
            )
        return None


@dataclass
class Position:
    step: int = 0
    seconds: float = 0.0
    finished: bool = False


class TrainingLoop:
    def __init__(self, trainer: Trainer, folder: RunFolder, validate: Callable[[], Validation] | None = None):
        self._trainer, self._engine, self._validate = trainer, trainer.engine, validate
        self._recipe = trainer.recipe
        self._name = trainer.stage
        self._dist_env = trainer.runtime.dist_env
        self._checkpoints, self._log = Checkpoints(folder, self._name), folder.curves(self._name)
        self._steps = self._recipe.steps or (self._recipe.epochs or 0) * trainer.steps_per_epoch
        self._budget = 60 * (self._recipe.minutes or 0)
        self._at = Position()
        self._unrecorded: list[Tensor] = []

    def run(self) -> Length:
        """Go on from the last checkpoint to the end."""
        trainer, device = self._trainer, self._trainer.runtime.device
        self._resume()
        if not self._at.finished:
            self._dist_env.on_rank0(lambda: self._log.continue_from(self._at.step))
            trainer.relabel(0.0)  # before the clock starts
            trainer.warn_of_thin_batches()
            self._engine.set_model_mode("train")
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                self._loop()
        self._dist_env.broadcast_buffers(trainer.network)
        steps = self._at.step
        trainer.move_to(steps - 1, annealed=1.0)  # where a finished stage was only loaded
        return {"steps": steps, "epochs": steps / trainer.steps_per_epoch, "seconds": self._at.seconds}

    def _key(self, name: str) -> str:
        """Gives the key that sets this part of the recipe, which a search usually takes from the training."""
        is_own = self._name == "search" and name in (self._trainer.config.search.model_extra or ())
        return f"{'search' if is_own else 'train'}.{name}"

    def _resume(self) -> None:
        saved = self._dist_env.on_rank0(self._checkpoints.load)
        if saved is None:
            return
        try:
            self._trainer.load_state_dict(saved["engine"], saved["version"])
            self._at = Position(int(saved["step"]), float(saved["seconds"]), bool(saved["finished"]))
        except (RuntimeError, KeyError, ValueError, TypeError, IndexError) as error:
            raise InputError(
                f"{self._checkpoints.newest} is not from this run ({first_line(error)}). "
                "Delete it to redo that stage."
            ) from None
        if not self._at.finished:
            log.info(f"Resuming the {self._name} stage at step {self._at.step}.")

    def _progress(self) -> float:
        return self._at.step / self._steps if self._steps else min(1.0, self._at.seconds / self._budget)

    def _loop(self) -> None:
        trainer, recipe, at = self._trainer, self._recipe, self._at
        origin, saved_at, detail = time.monotonic() - at.seconds, at.seconds, ""
        compiled: set[float] = set()
        advice = _LESS_MEMORY.format(*map(self._key, ("accumulate", "recompute", "batch_size")))
        with deferring_signals() as signals, Progress(self._name, self._progress()) as bar:
            while not at.finished:
                progress = self._progress()
                # Known beforehand, so that even the shortest search ends at the lowest temperature.
                if self._steps:
                    is_last = at.step + 1 >= self._steps
                else:
                    is_last = at.seconds * (1 + 1 / max(at.step, 1)) >= self._budget
                with on_out_of_memory(advice):
                    summary = trainer.take_step(at.step, progress, annealed=1.0 if is_last else progress)
                if trainer.compiles and (scale := trainer.scale_at(progress)) not in compiled:
                    compiled.add(scale)
                    origin = time.monotonic() - at.seconds  # compiling is not training time
                self._unrecorded.append(torch.stack([summary["loss"], summary["acc"]]))
                at.step, at.finished = at.step + 1, is_last
                at.seconds, signal = self._dist_env.maximum(
                    [time.monotonic() - origin, max(signals, default=0)]
                )

                ends_epoch = at.step % trainer.steps_per_epoch == 0
                if self._passed(1 / _RECORDS, progress) or ends_epoch or is_last or at.step == 1:
                    detail = self._record()
                elif trainer.runtime.device.type == "cpu":  # where asking costs nothing
                    self._require_healthy()
                if (
                    self._validate
                    and recipe.validate_every != "auto"
                    and recipe.validate_every
                    and (is_last or self._passed(recipe.validate_every, progress))
                ):
                    self._dist_env.on_rank0(self._record_validation)
                    origin = time.monotonic() - at.seconds  # nor is validating
                if signal or is_last or at.seconds - saved_at >= trainer.config.checkpoint.seconds:
                    self._save()
                    saved_at = at.seconds
                bar.update(self._progress(), detail)
                if signal:
                    signals.append(int(signal))  # it may have reached only another rank
                    break

    def _passed(self, interval: float, before: float) -> bool:
        """Whether the last step crossed a multiple of this share of the stage."""
        return math.floor(self._progress() / interval + 1e-9) > math.floor(before / interval + 1e-9)

    def _record(self) -> str:
        trainer, name, lmda = self._trainer, self._name, self._engine.lmda
        self._require_healthy()
        loss, accuracy = self._dist_env.mean(torch.stack(self._unrecorded).mean(0)).tolist()
        self._unrecorded.clear()
        scalars = {"loss": loss, "acc": accuracy, "lr": trainer.lr} | trainer.routes.take()
        values = {f"{name}/{tag}": value for tag, value in scalars.items()}
        detail = f"epoch {self._engine.epoch + 1}  loss {loss:.2f}  acc {accuracy:.0f}%"
        if (choices := trainer.network.choices) is not None:
            probabilities = choices.by_name(choices.probabilities(lmda).tolist())
            values[f"{name}/lmda"] = lmda
            values |= {f"choice/{c}/{one}": p for c, of in probabilities.items() for one, p in of.items()}
            settled = sum(max(of.values()) for of in probabilities.values()) / len(probabilities)
            detail += f"  lmda {lmda:.2g}  settled {settled:.0%}"
        self._dist_env.on_rank0(lambda: self._log.write(self._at.step, values))
        return detail

    def _record_validation(self) -> None:
        if self._validate is not None:
            scores, prefix = self._validate(), "val" if self._name == "train" else f"{self._name}/val"
            self._log.write(
                self._at.step, {f"{prefix}/mAP": scores["mAP"], f"{prefix}/rank1": scores["rank1"]}
            )

    def _save(self) -> None:
        trainer, finished = self._trainer, self._at.finished
        if self._engine.guard.skipped_in_a_row and not finished:
            return  # these weights may be the cause; the last checkpoint is the better one to keep
        healthy = all(tensor.isfinite().all() for tensor in trainer.network.state_dict().values())
        if self._dist_env.maximum([not healthy or (finished and not self._gives_finite_features())])[0]:
            raise self._divergence()
        self._dist_env.on_rank0(
            lambda: self._checkpoints.save(asdict(self._at) | {"engine": trainer.state_dict()})
        )

    @torch.no_grad()
    def _gives_finite_features(self) -> bool:
        features = self._trainer.network.eval()(self._trainer.batches.at(0)["img"])
        return bool(features.isfinite().all() and self._engine.guard.skipped_in_a_row < 3)

    def _require_healthy(self) -> None:
        if self._engine.guard.has_diverged():
            raise self._divergence()

    def _divergence(self) -> RunError:
        name, path = self._name, self._checkpoints.newest
        precision = ", or set precision=fp32" if self._trainer.config.precision == "fp16" else ""
        return RunError(
            f"The {name} stage diverged at step {self._at.step}: the loss or gradients stay non-finite. "
            f"Lower {self._key('lr')} (now {self._recipe.lr:g}){precision}, with a new --out."
            + (f" The last good checkpoint is {path}." if path.exists() else "")
        )
