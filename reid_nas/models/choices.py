"""Holds the architecture's logits, and turns them into gates by Gumbel-softmax."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from reid_nas.arch import Architecture, ArchSample
from reid_nas.layers import segment_softmax
from reid_nas.models.cell import Gate

T = TypeVar("T")
Scores = Mapping[str, Mapping[str, float]]
"""A log-probability, up to a constant for each choice, by choice and candidate."""


def argmax_path(scores: Scores) -> dict[str, str]:
    return {choice: max(of, key=of.__getitem__) for choice, of in scores.items()}


def gumbel_noise(count: int, generator: torch.Generator | None = None) -> Tensor:
    # rand can return exactly 0, but never 1.
    return -(-torch.rand(count, generator=generator).clamp_min(1e-20).log()).log()


class Choices(nn.Module):
    """Holds the logits of all choices, which begin equal, in one vector. It has two modes.

    dense:   every candidate runs, weighted by softmax((logits + noise) / lmda). Sizes, cuts and blocks cannot
             be mixed, so one of each is drawn at random, and their logits stay as they are.
    sampled: one path runs, drawn from softmax(logits / lmda).
    """

    owner: Tensor

    def __init__(self, space: Architecture, sampled: bool):
        super().__init__()
        self.candidates, self.sampled = space.choices(), sampled
        self.drawn = list(self.candidates) if sampled else space.shape_choices()
        self.mixed = [choice for choice in self.candidates if choice not in self.drawn]
        # For each logit, the number of the choice that it belongs to.
        owner = [number for number, names in enumerate(self.candidates.values()) for _ in names]
        self.logits = nn.Parameter(torch.zeros(len(owner)))
        self.register_buffer("owner", torch.tensor(owner), persistent=False)

    def probabilities(self, lmda: float = 1.0) -> Tensor:
        """Return how often each candidate wins a draw. In a dense search, `lmda` does not change that."""
        return self._softmax(self.logits / lmda if self.sampled else self.logits)

    def learnt_probabilities(self, lmda: float = 1.0) -> dict[str, dict[str, float]]:
        """Return those probabilities by name, for the choices whose logits learn."""
        every = self.by_name(self.probabilities(lmda).tolist())
        return {choice: every[choice] for choice in (self.drawn if self.sampled else self.mixed)}

    def scores(self, lmda: float = 1.0) -> dict[str, dict[str, float]]:
        """Return each candidate's log-probability."""
        return self.by_name(self.probabilities(lmda).clamp_min(1e-30).log().tolist())

    def perturbed(self, scores: Scores, gumbel: Callable[[], float]) -> Scores:
        """Add Gumbel noise to the scores of the choices that are drawn."""
        noisy = {c: {name: score + gumbel() for name, score in scores[c].items()} for c in self.drawn}
        return {**scores, **noisy}

    @torch.no_grad()
    def expectation_gradient(self, values: Tensor) -> Tensor:
        """Return the logits' gradient of the expected sum of `values`, which has one for each candidate."""
        probabilities = self._softmax(self.logits)
        expected = values.new_zeros(len(self.candidates)).index_add(0, self.owner, probabilities * values)
        return probabilities * (values - expected[self.owner])

    def gates(self, lmda: float, noise: Tensor | None, path: ArchSample) -> Mapping[str, Gate]:
        """Return a gate for each choice. Those in `path` are settled already."""
        if self.sampled:
            return {**self.path(lmda, noise), **path}
        logits = (
            self.logits if noise is None else self.logits + noise.to(self.logits.device, non_blocking=True)
        )
        weights = self.by_name(self._softmax(logits.float() / lmda).unbind())
        return {**weights, **{choice: self.candidates[choice][0] for choice in self.drawn}, **path}

    def path(self, lmda: float = 1.0, noise: Tensor | None = None) -> dict[str, str]:
        """Return the Gumbel-max draw, or without noise the most probable path."""
        scores = self.logits.detach().cpu() / lmda  # divided first: an argmax ignores temperature
        return argmax_path(self.by_name((scores if noise is None else scores + noise).tolist()))

    def by_name(self, values: Sequence[T]) -> dict[str, dict[str, T]]:
        flat = iter(values)
        return {choice: {name: next(flat) for name in names} for choice, names in self.candidates.items()}

    def _softmax(self, logits: Tensor) -> Tensor:
        return segment_softmax(logits, self.owner, len(self.candidates))
