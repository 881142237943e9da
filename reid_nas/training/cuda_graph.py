"""A training step as one CUDA graph. Launched singly, a small network's kernels leave the GPU mostly idle."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from reid_nas.system.errors import first_line
from reid_nas.system.progress import log
from reid_nas.training.optimisers import Optimisers

Tensors = dict[str, Tensor]
Step = Callable[[Tensors], Tensors]
PLAIN_STEPS = 3
"""Before a recording, so that optimiser states and cuDNN's plans exist."""


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    summary: Tensors


class CudaGraphStep:
    def __init__(self, optimisers: Optimisers, of_logits: torch.optim.Optimizer | None, device: torch.device):
        self._optimisers, self._of_logits, self._device = optimisers, of_logits, device
        self._stream = torch.cuda.Stream(device)
        self._lr_factor = torch.zeros((), device=device)
        self._variant: Hashable = None
        self._rehearsals, self._has_failed = 0, False
        self._recording: _Recording | None = None

    def __call__(
        self, step: Step, inputs: Tensors, constants: Hashable, lr_factor: float, frozen: bool
    ) -> Tensors:
        """`step` must not read the device. It is recorded anew when the `constants` that it reads change."""
        variant = constants, frozen, tuple((key, tensor.shape) for key, tensor in inputs.items())
        if variant != self._variant:
            self._variant, self._rehearsals, self._recording = variant, 0, None
        self._lr_factor.fill_(lr_factor)
        if self._rehearsals >= PLAIN_STEPS and self._recording is None and not self._has_failed:
            self._recording = self._record(step, inputs, frozen)
        if self._recording is None:
            self._rehearsals += 1
            return self._rehearse(step, inputs)
        for key, tensor in self._recording.inputs.items():
            tensor.copy_(inputs[key])
        self._recording.graph.replay()
        return {key: tensor.clone() for key, tensor in self._recording.summary.items()}

    def _rehearse(self, step: Step, inputs: Tensors) -> Tensors:
        """On the stream that will record, since libraries keep a workspace for each stream."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            summary = step(inputs)
        current.wait_stream(self._stream)
        return summary

    def _record(self, step: Step, inputs: Tensors, frozen: bool) -> _Recording | None:
        graph, own = torch.cuda.CUDAGraph(), {key: tensor.clone() for key, tensor in inputs.items()}
        groups = self._of_logits.param_groups if self._of_logits else []
        for group in groups:
            group["capturable"] = True
        try:
            with (
                torch.cuda.stream(self._stream),  # a capture that fails does not restore the stream
                torch.cuda.graph(graph, stream=self._stream),
                self._optimisers.following(self._lr_factor, frozen),
            ):
                return _Recording(graph, own, step(own))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # a backbone or a user's operation may read the device
            cause = first_line(error.__context__ or error)
            log.warning(
                f"The step cannot be recorded as a CUDA graph ({cause}), and so is slower. "
                "If the run now fails, set cuda_graph=false."
            )
            self._has_failed = True
            return None
        finally:
            for group in groups:
                group["capturable"] = False
