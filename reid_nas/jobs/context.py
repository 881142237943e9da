"""What every job that trains works with: its run, and the hardware that it holds."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from reid_nas.config import Config, Hardware
from reid_nas.config_files import Request
from reid_nas.data.inputs import Inputs
from reid_nas.data.training_set import is_bare
from reid_nas.export.latency import Timer
from reid_nas.results import Plan, SearchResult
from reid_nas.run_folder import RunFolder
from reid_nas.system.distributed import joined_processes
from reid_nas.system.hardware import choose_device, on_out_of_memory, require_trainable, using_threads
from reid_nas.system.parsing import validate
from reid_nas.training.trainer import Runtime

FROM_MODELS = "run --from"
"""The name of the job that starts from the user's models."""


@dataclass(frozen=True)
class Run:
    """A run as it stands when a job begins or takes it up. Rank 0 reads this from the folder, for all."""

    job: str
    config: Config
    plan: Plan
    inputs: Inputs
    folder: RunFolder
    timer: Timer
    searched: SearchResult | None = None
    """The result of its search, if that has ended."""
    has_search_checkpoint: bool = False
    has_train_checkpoint: bool = False

    @property
    def holds_out_validation(self) -> bool:
        """Whether the validation identities stay out of the final training. Usually they rejoin it."""
        if self.job == FROM_MODELS:
            # The folds replace validation. Bare crops stay out, because agreement is measured on them.
            return bool(self.config.train.validate_every) or is_bare(self.inputs.sources[0])
        return bool(self.config.train.validate_every or (self.config.loss.teacher and not self.inputs.scored))


def job_of(request: Request) -> str:
    """Return the name of the job that a request asks for."""
    if request.value("starts.models"):
        return FROM_MODELS
    if request.value("train.adapt"):
        return "adapt"
    if request.value("train.arch") or request.value("train.start_from"):
        return "train"
    return "run"


@contextmanager
def working_in(folder: RunFolder, values: Mapping[str, Any]) -> Iterator[Runtime]:
    """Take the device, the threads and the folder's lock, and join the other processes."""
    hardware = validate(
        Hardware, {key: values[key] for key in Hardware.model_fields if key in values}, "Config"
    )
    device = choose_device(hardware.device)
    require_trainable(device)
    with using_threads(hardware.threads), joined_processes(device) as dist_env, ExitStack() as stack:
        elsewhere = "" if device.type == "cpu" else ", or use device=cpu"
        stack.enter_context(on_out_of_memory(f"Free some{elsewhere}. The run continues where it stopped."))
        dist_env.on_rank0(lambda: stack.enter_context(folder.locked()))
        yield Runtime(device, dist_env)
