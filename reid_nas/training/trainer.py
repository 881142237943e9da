"""The training loop: the one class that takes steps, in a search and in a training alike."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reid_nas import migrate
from reid_nas.config import Config, Stage
from reid_nas.data.augmentation import to_device
from reid_nas.data.training_set import TrainingSet
from reid_nas.models.batch_norm import statistics_by_group
from reid_nas.models.choices import gumbel_noise
from reid_nas.models.network import Network
from reid_nas.results import Length, Validation
from reid_nas.run_folder import MetricsLog, RunFolder
from reid_nas.system.distributed import SINGLE_PROCESS, DistEnv
from reid_nas.system.errors import InputError, RunError, first_line
from reid_nas.system.hardware import on_out_of_memory, tuning_cudnn
from reid_nas.system.process import deferring_signals
from reid_nas.system.progress import Progress, log
from reid_nas.training.architect import Architect
from reid_nas.training.checkpoints import Checkpoints
from reid_nas.training.clock import Clock
from reid_nas.training.cuda_graph import CudaGraphStep
from reid_nas.training.data_manager import DataManager
from reid_nas.training.engine import ImageSoftmaxNASEngine
from reid_nas.training.expert_loads import ExpertLoads
from reid_nas.training.freezing import Freezer
from reid_nas.training.guard import skips_on_the_device
from reid_nas.training.losses import Batch, ReidObjective
from reid_nas.training.optimisers import Optimisers, lr_factor
from reid_nas.training.pseudo_labels import Labeller
from reid_nas.training.teacher import Teacher

_POINTS_ON_A_CURVE = 100
_SHARE_AT_HALF_SIZE = 0.4
_FEWEST_FOR_STATISTICS = 4
_PATHS_ON_HELD_OUT = 4
"""Four sampled paths give three comparisons on held-out identities, where two give one."""


@dataclass(frozen=True)
class Runtime:
    """The device on which training runs, and the processes that run beside this one."""

    device: torch.device
    dist_env: DistEnv = SINGLE_PROCESS


class Trainer:
    """Trains a network by a recipe. If the network has open choices, this is a search.

    Every random stream is seeded anew from the step's number, so a checkpoint needs none of them.

    Args:
        labeller: Guesses the people in tracks or bare crops, as the training goes on.
        held_out: People from whom only the architecture's logits learn.
        architect: Draws the paths of a search. The default one knows no limits.
    """

    def __init__(
        self,
        network: Network,
        data: TrainingSet,
        config: Config,
        runtime: Runtime,
        *,
        labeller: Labeller | None = None,
        held_out: TrainingSet | None = None,
        architect: Architect | None = None,
    ):
        self.network, self.config, self.runtime = network, config, runtime
        choices, device, dist_env = network.choices, runtime.device, runtime.dist_env
        self.stage: Stage = "train" if choices is None else "search"
        self.recipe = recipe = config.recipe(self.stage)
        self._seed = (config.seed, int(choices is None))

        self.teacher = None
        if config.loss.teacher and config.loss.distill:
            self.teacher = Teacher(config.loss.teacher, data, network.head.dim, device)
            dist_env.wait_for_all()
            if data.has_no_labels and not config.train.adapt:
                labeller = self.teacher
        self.data = DataManager(
            data,
            config,
            recipe,
            self._seed,
            device,
            dist_env,
            teacher=self.teacher,
            labeller=labeller,
            held_out=held_out,
        )

        if choices is not None:
            architect = architect or Architect(choices, dist_env=dist_env)
            choices.logits.requires_grad_(not (choices.sampled or held_out))
        network.trunk.set_recompute(recipe.recompute)
        self._expert_loads = ExpertLoads(network, data.camera_names)
        self._optimisers = Optimisers(network, recipe, config)
        self.engine = self._build_engine(architect)
        # Each path of a search needs BatchNorm statistics of its own, so its stem is never folded.
        self._freezer = Freezer(network, recipe, config.train.fold_stem and choices is None, dist_env)
        self._has_fixed_shapes = choices is None or not choices.drawn
        self._cuda_graph = CudaGraphStep(network, self._optimisers, device) if self._can_record() else None
        self._clock, self.lr = Clock(recipe, self.data.steps_per_epoch), 0.0

    def _build_engine(self, architect: Architect | None) -> ImageSoftmaxNASEngine:
        config, network, search = self.config, self.network, self.config.search
        has_unused_weights = bool(
            architect or self._expert_loads.has_switches or network.arch.stem.has_backbone
        )
        model: Any = self.runtime.dist_env.replicated(network, has_unused_weights) or network
        if config.compile and not architect:
            model = torch.compile(model)
        return ImageSoftmaxNASEngine(
            self.data,
            model,
            self._optimisers,
            mc_iter=search.draws if architect else 1,
            init_lmda=search.init_lmda,
            min_lmda=search.min_lmda,
            lmda_decay_step=search.lmda_decay_step or 1,
            lmda_decay_rate=search.lmda_decay_rate,
            fixed_lmda=not architect,
            precision=config.precision,
            accumulate=self.recipe.accumulate,
            sync_summary=False,
            criterion=ReidObjective(config.loss, self._expert_loads.add),
            architect=architect,
            dist_env=self.runtime.dist_env,
        )

    def _can_record(self) -> bool:
        """Return whether every step launches the same kernels, with no work for the host between them."""
        is_alone = self.runtime.dist_env.size == self.recipe.accumulate == 1
        is_fused = all(map(skips_on_the_device, self._optimisers.members))
        varies = self.recipe.recompute or self.config.train.adapt or not self._has_fixed_shapes
        return (
            self.config.cuda_graph
            and _has_graphs(self.runtime.device)
            and is_fused
            and is_alone
            and not varies
            and not any(self.config.loss.extra.values())  # a user's loss may wait for the device
        )

    def fit(self, folder: RunFolder, validate: Callable[[], Validation] | None = None) -> Length:
        """Train to the end of the stage, going on from any checkpoint in `folder`."""
        clock, device, dist_env = self._clock, self.runtime.device, self.runtime.dist_env
        checkpoints, curves = Checkpoints(folder, self.stage), folder.curves(self.stage)
        self._resume(checkpoints)
        if not clock.finished:
            dist_env.on_rank0(lambda: curves.continue_from(clock.step))
            self.data.relabel(self.network, 0.0, self._scale_at(0.0))  # before the clock starts
            self.data.warn_of_thin_batches(self.stage)
            self.engine.set_model_mode("train")
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                self._loop(checkpoints, curves, validate)
        dist_env.broadcast_buffers(self.network)
        self._set_temperature(clock.step - 1, annealed=1.0)  # a finished stage may only have been loaded
        return {
            "steps": clock.step,
            "epochs": clock.step / self.data.steps_per_epoch,
            "seconds": clock.seconds,
        }

    def _loop(
        self, checkpoints: Checkpoints, curves: MetricsLog, validate: Callable[[], Validation] | None
    ) -> None:
        clock, dist_env = self._clock, self.runtime.dist_env
        interval = 0.0 if self.recipe.validate_every == "auto" else self.recipe.validate_every
        saved_at, status, warm_scale = clock.seconds, "", None
        summaries: list[Tensor] = []
        with deferring_signals() as signals, Progress(self.stage, clock.progress) as bar:
            while not clock.finished:
                progress, is_last = clock.progress, clock.next_is_last
                with on_out_of_memory(self._advice_on_memory()):
                    summary = self.take_step(clock.step, progress, annealed=1.0 if is_last else progress)
                summaries.append(torch.stack([summary["loss"], summary["acc"]]))
                if self._scale_at(progress) != warm_scale:
                    warm_scale = self._scale_at(progress)
                    clock.restart()  # the first step at a resolution compiles and tunes, maybe for minutes
                clock.step, clock.finished = clock.step + 1, is_last
                clock.seconds, signal = dist_env.maximum([clock.elapsed(), max(signals, default=0)])

                is_landmark = is_last or clock.step == 1 or clock.step % self.data.steps_per_epoch == 0
                is_plotted = is_landmark or clock.has_crossed(1 / _POINTS_ON_A_CURVE, progress)
                if is_plotted or self.runtime.device.type == "cpu":  # asking makes the host wait for a GPU
                    self._require_no_divergence(checkpoints)
                if is_plotted:
                    status, summaries = self._record(curves, summaries), []
                if validate and interval and (is_last or clock.has_crossed(interval, progress)):
                    dist_env.on_rank0(lambda: self._record_validation(curves, validate()))
                    clock.restart()
                if signal or is_last or clock.seconds - saved_at >= self.config.checkpoint.seconds:
                    self._save(checkpoints)
                    saved_at = clock.seconds
                bar.update(clock.progress, status)
                if signal:
                    signals.append(int(signal))  # it may have reached only another rank
                    break

    def take_step(self, step: int, progress: float, annealed: float) -> dict[str, Tensor]:
        """Learn from the batch of this step.

        Args:
            step: Its number, from 0.
            progress: The share of the stage that is done, which sets the learning rate.
            annealed: The same for the temperature. It is 1 on the last step of even the shortest search.
        """
        dist_env, architect, scale = self.runtime.dist_env, self.engine.architect, self._scale_at(progress)
        self.data.relabel(self.network, progress, scale)
        self._freezer.move_to(progress)
        self._set_temperature(step, annealed)
        factor = lr_factor(self.recipe, progress, step, self.engine.epoch)
        self._optimisers.scale_lr(factor)
        self.lr = factor * self.recipe.lr

        shared, *own = np.random.SeedSequence([*self._seed, 2, step]).generate_state(1 + dist_env.size)
        on_cpu = self.runtime.device.type == "cpu"
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(int(own[dist_env.rank]))
        logits_learn = bool(architect) and progress >= self.config.search.logits_warmup
        sampled = self.data.sample(step, with_held_out=logits_learn)
        if architect:
            architect.is_warming_up = not logits_learn
            sampled["noise"] = self._gumbel_noise(architect, int(shared))

        learn = partial(self._forward_backward, scale=scale)
        if self._cuda_graph is None:
            return learn(sampled)
        relabellings = self.data.labels and self.data.labels.rounds_done
        constants = scale, self._freezer.state, self.engine.lmda, logits_learn, relabellings
        return self._cuda_graph(learn, sampled, constants, factor)

    def _forward_backward(self, sampled: Batch, scale: float) -> dict[str, Tensor]:
        batch = self.data.prepare(sampled, scale)
        with ExitStack() as stack:
            stack.enter_context(tuning_cudnn(self._has_fixed_shapes))
            if self.config.train.adapt:
                batch, sizes = _by_camera(batch)
                stack.enter_context(statistics_by_group(self.network, sizes))
            else:
                stack.enter_context(self._freezer.folded())
            return self.engine.forward_backward(batch)

    def _gumbel_noise(self, architect: Architect, seed: int) -> Tensor:
        """Return a row of noise for each draw. It is the same on every rank."""
        choices, generator = architect.choices, torch.Generator().manual_seed(seed)
        count = self.engine.mc_iter
        if choices.sampled and self.data.held_out and not architect.is_warming_up:
            count = max(count, _PATHS_ON_HELD_OUT)
        noise = torch.stack([gumbel_noise(len(choices.logits), generator) for _ in range(count)])
        # The host draws the paths, so it must be able to read the noise.
        return noise if choices.drawn else to_device(noise.numpy(), self.runtime.device)

    def _set_temperature(self, step: int, annealed: float) -> None:
        """Spread the temperature's decays over the part of the search in which the logits learn."""
        search, epoch = self.config.search, step // self.data.steps_per_epoch
        if search.lmda_decay_step is None:
            self.engine.set_epoch(
                epoch, max(0.0, annealed - search.logits_warmup) / (1 - search.logits_warmup)
            )
        else:
            self.engine.set_epoch(epoch)

    def _scale_at(self, progress: float) -> float:
        """Return the scale of the images. The first steps learn coarse things, which small ones show too."""
        if progress >= self.recipe.low_resolution:
            return 1.0
        return 0.5 if progress < _SHARE_AT_HALF_SIZE * self.recipe.low_resolution else 0.75

    def _record(self, curves: MetricsLog, summaries: list[Tensor]) -> str:
        """Add a point to each curve, and return a line for the progress bar."""
        stage, lmda, dist_env = self.stage, self.engine.lmda, self.runtime.dist_env
        loss, accuracy = dist_env.mean(torch.stack(summaries).mean(0)).tolist()
        scalars = {"loss": loss, "acc": accuracy, "lr": self.lr} | self._expert_loads.pop_shares()
        values = {f"{stage}/{tag}": value for tag, value in scalars.items()}
        status = f"epoch {self.engine.epoch + 1}  loss {loss:.2f}  acc {accuracy:.0f}%"
        if (choices := self.network.choices) is not None:
            values[f"{stage}/lmda"] = lmda
            status += f"  lmda {lmda:.2g}"
            if learnt := choices.learnt_probabilities(lmda):
                values |= {f"choice/{c}/{name}": p for c, of in learnt.items() for name, p in of.items()}
                status += f"  settled {np.mean([max(of.values()) for of in learnt.values()]):.0%}"
        dist_env.on_rank0(lambda: curves.write(self._clock.step, values))
        return status

    def _record_validation(self, curves: MetricsLog, scores: Validation) -> None:
        prefix = "val" if self.stage == "train" else f"{self.stage}/val"
        curves.write(self._clock.step, {f"{prefix}/mAP": scores["mAP"], f"{prefix}/rank1": scores["rank1"]})

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful_parts().items()}

    def load_state_dict(self, state: dict[str, Any], version: int = migrate.CHECKPOINT_VERSION) -> None:
        state = migrate.trainer_state(state, version, self._optimisers.layout())
        for name, part in self._stateful_parts().items():
            part.load_state_dict(state[name])
        self.data.follow_labels()

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"network": self.network, "optimisers": self._optimisers, "scaler": self.engine.scaler}
        return parts | ({"labels": self.data.labels} if self.data.labels else {})

    def _resume(self, checkpoints: Checkpoints) -> None:
        if (saved := self.runtime.dist_env.on_rank0(checkpoints.load)) is None:
            return
        clock = self._clock
        try:
            self.load_state_dict(saved["engine"], saved["version"])
            clock.step, clock.seconds = int(saved["step"]), float(saved["seconds"])
        except (RuntimeError, KeyError, ValueError, TypeError, IndexError) as error:
            raise InputError(
                f"{checkpoints.newest} is not from this run ({first_line(error)}). "
                "Delete it to redo that stage."
            ) from None
        clock.finished = bool(saved["finished"])
        if not clock.finished:
            log.info(f"Resuming the {self.stage} stage at step {clock.step}.")

    def _save(self, checkpoints: Checkpoints) -> None:
        clock, dist_env = self._clock, self.runtime.dist_env
        if self.engine.guard.skipped_in_a_row and not clock.finished:
            return  # these weights may be the cause, so the last checkpoint is the better one to keep
        is_sound = all(tensor.isfinite().all() for tensor in self.network.state_dict().values())
        if dist_env.maximum([not is_sound or (clock.finished and not self._ended_soundly())])[0]:
            raise self._divergence(checkpoints)
        position = {"step": clock.step, "seconds": clock.seconds, "finished": clock.finished}
        dist_env.on_rank0(lambda: checkpoints.save(position | {"engine": self.state_dict()}))

    @torch.no_grad()
    def _ended_soundly(self) -> bool:
        """Return whether the features are finite, and the last three steps were not all skipped."""
        features = self.network.eval()(self.data.train_loader.at(0)["img"])
        return bool(features.isfinite().all() and self.engine.guard.skipped_in_a_row < 3)

    def _require_no_divergence(self, checkpoints: Checkpoints) -> None:
        if self.engine.guard.has_diverged():
            raise self._divergence(checkpoints)

    def _divergence(self, checkpoints: Checkpoints) -> RunError:
        precision = ", or set precision=fp32" if self.config.precision == "fp16" else ""
        return RunError(
            f"The {self.stage} stage diverged at step {self._clock.step}: the loss or gradients stay "
            f"non-finite. Lower {self._key('lr')} (now {self.recipe.lr:g}){precision}, with a new --out."
            + (f" The last good checkpoint is {checkpoints.newest}." if checkpoints.newest.exists() else "")
        )

    def _advice_on_memory(self) -> str:
        accumulate, recompute, batch_size = map(self._key, ("accumulate", "recompute", "batch_size"))
        return f"Raise {accumulate} or set {recompute}=true, or lower {batch_size} with a new --out."

    def _key(self, name: str) -> str:
        """Return the key that sets this part of the recipe. A search usually takes it from `train`."""
        is_own = self.stage == "search" and name in (self.config.search.model_extra or ())
        return f"{'search' if is_own else 'train'}.{name}"


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _by_camera(batch: Batch) -> tuple[Batch, list[int]]:
    """Return the batch in order of camera, and each group's size. A small group joins its neighbour."""
    order, sizes = batch["camid"].argsort(stable=True), [0]
    for count in batch["camid"].unique(return_counts=True)[1].tolist():
        if min(sizes[-1], count) < _FEWEST_FOR_STATISTICS:
            sizes[-1] += count
        else:
            sizes.append(count)
    return {key: tensor[order] for key, tensor in batch.items()}, sizes
