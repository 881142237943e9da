"""Coordinate the processes that `torchrun` started. A single process has the same interface."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from reid_nas.system.errors import RELAYED, InputError, RunError, first_line

T = TypeVar("T")
_LONG_WAIT = timedelta(hours=2)
_USE_TORCHRUN = "Start the processes with torchrun, or unset WORLD_SIZE to use one."
_NAME_THE_INTERFACE = "On several machines, set GLOO_SOCKET_IFNAME on each to the interface that joins them."


@dataclass(frozen=True)
class DistEnv:
    """Holds this process's place among the ranks, and the operations that all of them do together."""

    rank: int = 0
    size: int = 1
    _host_group: Any = None
    """A gloo group for control messages, so that exchanging them never stalls a GPU."""

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def maximum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group)
        return tensor.tolist()

    def wait_for_all(self) -> None:
        """Wait for every rank, for hours if need be. A training step's collectives time out in minutes."""
        self.maximum([0])

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.clone()
        dist.all_reduce(total)
        return total / self.size

    def concatenated(self, tensor: Tensor) -> Tensor:
        """Join every rank's rows, in order. Only this rank's own rows keep their gradient."""
        if self.size == 1:
            return tensor
        parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, tensor.detach().contiguous())
        parts[self.rank] = tensor
        return torch.cat(parts)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._host_group)
        return values

    def share(self, count: int) -> slice:
        """Return this rank's part of `count` items. In rank order the parts cover each item once."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def on_rank0(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its result, or its error."""
        outcome: Any = None
        if self.is_rank0:
            try:
                outcome = action()
            except (InputError, RunError, OSError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Exception):
            if not self.is_rank0:
                outcome.add_note(RELAYED)
            raise outcome
        return outcome

    def replicated(self, model: nn.Module, has_unused_weights: bool) -> DistributedDataParallel | None:
        """Wrap the model so that its gradients are averaged over the ranks. A single process gets None."""
        if self.size == 1:
            return None
        renamed = torch.__version__ >= "2.13"
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        return DistributedDataParallel(model, find_unused_parameters=has_unused_weights, **options)

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every rank the BatchNorm statistics of rank 0, which are the ones that are saved."""
        if self.size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)


SINGLE_PROCESS = DistEnv()


def _is_loopback(host: str) -> bool:
    try:
        return all(ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except OSError:  # gloo then binds to loopback
        return True


def _require_an_interface() -> None:
    """Refuse a machine that would listen on loopback, for which the others would wait until a timeout."""
    spans_machines = os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ["WORLD_SIZE"])
    if (
        spans_machines
        and "GLOO_SOCKET_IFNAME" not in os.environ
        and _is_loopback(socket.gethostname())
        and not _is_loopback(os.environ.get("MASTER_ADDR", "localhost"))
    ):
        raise InputError(f"This machine's name leads to its loopback address. {_NAME_THE_INTERFACE}")


def _require_variables(*names: str) -> None:
    """Refuse a launcher's WORLD_SIZE without the rest of its variables, as a scheduler may leave it."""
    if missing := [name for name in names if not os.environ.get(name)]:
        raise InputError(f"WORLD_SIZE is set without {', '.join(missing)}. {_USE_TORCHRUN}")


@contextmanager
def joined_processes(device: torch.device) -> Iterator[DistEnv]:
    """Join the other processes that `torchrun` started, if there are any."""
    size = os.environ.get("WORLD_SIZE") or "1"
    if not size.isdecimal() or int(size) == 0:
        raise InputError(f"WORLD_SIZE is {size!r}, which is not a count of processes. {_USE_TORCHRUN}")
    if int(size) == 1:
        yield SINGLE_PROCESS
        return
    _require_an_interface()
    if creates_group := not dist.is_initialized():
        _require_variables("RANK", "MASTER_ADDR", "MASTER_PORT")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        if creates_group:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        host_group = dist.new_group(backend="gloo", timeout=_LONG_WAIT)
    except RuntimeError as error:
        raise RunError(
            f"The processes cannot reach each other ({first_line(error)}). {_NAME_THE_INTERFACE}"
        ) from None
    yield DistEnv(dist.get_rank(), dist.get_world_size(), host_group)
    # This is skipped after an error, when NCCL would deadlock with the ranks that wait for this one.
    if creates_group:
        dist.destroy_process_group()
