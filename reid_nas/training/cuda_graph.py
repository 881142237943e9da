"""A training step as one CUDA graph. Launched singly, a small network's kernels leave the GPU mostly idle."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reid_nas.system.errors import first_line
from reid_nas.system.progress import log
from reid_nas.training.optimisers import Optimisers

Tensors = dict[str, Tensor]
Step = Callable[[Tensors], Tensors]
WARM_UP_STEPS = 3
"""Ordinary steps before a recording, so that optimiser states and cuDNN's plans exist."""
_LOSS_TOLERANCE, _UPDATE_TOLERANCE = 0.02, 0.3
"""Two ordinary steps differ too, since a GPU adds in no fixed order."""


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    summary: Tensors

    def replay(self, inputs: Tensors) -> Tensors:
        for key, tensor in self.inputs.items():
            tensor.copy_(inputs[key])
        self.graph.replay()
        return {key: tensor.clone() for key, tensor in self.summary.items()}


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise if the host waits for the GPU. A wait would spoil the capture and PyTorch's random numbers."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CudaGraphStep:
    """Takes a few ordinary steps, records one, and replays that from then on."""

    def __init__(self, network: nn.Module, optimisers: Optimisers, device: torch.device):
        self._network, self._optimisers, self._device = network, optimisers, device
        self._stream = torch.cuda.Stream(device)
        self._lr_factor = torch.zeros((), device=device)
        self._variant: Hashable = None
        self._warm_ups, self._has_failed = 0, False
        self._recording: _Recording | None = None

    def __call__(self, step: Step, inputs: Tensors, constants: Hashable, lr_factor: float) -> Tensors:
        """Take a `step`, which must not read the device. It is recorded anew when its `constants` change."""
        variant = constants, tuple((key, tensor.shape) for key, tensor in inputs.items())
        if variant != self._variant:
            self._variant, self._warm_ups, self._recording = variant, 0, None
        self._lr_factor.fill_(lr_factor)
        if self._recording:
            return self._recording.replay(inputs)
        self._warm_ups += 1
        if self._warm_ups <= WARM_UP_STEPS or self._has_failed:
            return self._ordinary(step, inputs)
        return self._record_and_check(step, inputs)

    def _ordinary(self, step: Step, inputs: Tensors) -> Tensors:
        """Take the step on the stream that will record it, since libraries keep a workspace for each."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            summary = step(inputs)
        current.wait_stream(self._stream)
        return summary

    def _record_and_check(self, step: Step, inputs: Tensors) -> Tensors:
        """Take the step in the ordinary way and again by its recording, which is kept only if they agree."""
        weights = [weight.detach() for weight in self._network.parameters()]
        moments = [one for of in self._optimisers.state_dict().values() for one in of.values()]
        state = [*weights, *self._network.buffers(), *moments]
        before = [tensor.clone() for tensor in state]

        def distance_from(copy: list[Tensor]) -> Tensor:
            return nn.utils.get_total_norm(torch._foreach_sub(weights, copy[: len(weights)]))

        with torch.random.fork_rng(devices=[self._device] if self._device.type == "cuda" else []):
            summary = self._ordinary(step, inputs)
        if not (moved := distance_from(before)):  # the step was skipped, so it would prove nothing
            return summary
        after = [tensor.clone() for tensor in state]
        torch._foreach_copy_(state, before)
        try:
            recording = self._record(step, inputs)
            agrees = torch.isclose(recording.replay(inputs)["loss"], summary["loss"], _LOSS_TOLERANCE)
            if not (agrees and distance_from(after) <= _UPDATE_TOLERANCE * moved):
                raise RuntimeError("its replay differs from an ordinary step")
            self._recording = recording
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as fault:  # a backbone or a user's operation may read the device
            cause = first_line(fault.__context__ or fault)
            log.warning(f"The step cannot be recorded as a CUDA graph ({cause}), and so is slower.")
            self._has_failed = True
        torch._foreach_copy_(state, after)
        return summary

    def _record(self, step: Step, inputs: Tensors) -> _Recording:
        graph, own = torch.cuda.CUDAGraph(), {key: tensor.clone() for key, tensor in inputs.items()}
        with (
            torch.cuda.stream(self._stream),  # a capture that fails does not restore the stream
            torch.cuda.graph(graph, stream=self._stream),
            self._optimisers.lr_from_tensor(self._lr_factor),
            _refusing_waits(),
        ):
            return _Recording(graph, own, step(own))
