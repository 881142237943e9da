"""A training step as one CUDA graph. Launched singly, a small network's kernels leave the GPU mostly idle."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from reid_nas.system.errors import RunError, first_line
from reid_nas.training.optimisers import Optimisers

Tensors = dict[str, Tensor]
_PLAIN_STEPS = 3
"""Before a recording, so that optimiser states and cuDNN's plans exist."""


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Tensors
    summary: Tensors


class CudaGraphStep:
    """Records `step` once for each size of image. It must not read the device, or branch on a batch."""

    def __init__(self, step: Callable[[Tensors], Tensors], optimisers: Optimisers, device: torch.device):
        self._step, self._optimisers, self._device = step, optimisers, device
        self._stream = torch.cuda.Stream(device)
        self._lr_factor = torch.zeros((), device=device)
        self._steps_taken: Counter[torch.Size] = Counter()
        self._recording: _Recording | None = None

    def __call__(self, batch: Tensors, lr_factor: float) -> Tensors:
        shape = batch["img"].shape
        self._steps_taken[shape] += 1
        if self._steps_taken[shape] <= _PLAIN_STEPS:
            self._recording = None  # frees its memory
            return self._rehearse(batch)
        if self._recording is None or self._recording.batch["img"].shape != shape:
            self._recording = self._record(batch)
        for key, tensor in self._recording.batch.items():
            tensor.copy_(batch[key])
        self._lr_factor.fill_(lr_factor)
        self._recording.graph.replay()
        return {key: tensor.clone() for key, tensor in self._recording.summary.items()}

    def _rehearse(self, batch: Tensors) -> Tensors:
        """On the stream that will record, since libraries keep a workspace for each stream."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            summary = self._step(batch)
        current.wait_stream(self._stream)
        return summary

    def _record(self, batch: Tensors) -> _Recording:
        graph, own = torch.cuda.CUDAGraph(), {key: tensor.clone() for key, tensor in batch.items()}
        try:
            with torch.cuda.graph(graph, stream=self._stream), self._optimisers.following(self._lr_factor):
                return _Recording(graph, own, self._step(own))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RunError(
                f"The step cannot be recorded as a CUDA graph ({first_line(error)}). Set cuda_graph=false."
            ) from error
