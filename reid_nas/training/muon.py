"""The Muon optimiser, which makes each matrix's update orthogonal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)
ROUNDS, TF32_ROUNDS = (5,), (2, 3)
"""Iterations on each Gram matrix. TF32 rounds small eigenvalues below 0, and five would blow those up."""
_KAIMING_ROW_NORM, _LEAST_RELATIVE_SIZE = 2**0.5, 0.01
_FEWEST_ROWS_FOR_ONEDNN = 192


def is_matrix(shape: torch.Size) -> bool:
    """Whether Muon takes a weight of this shape. A depthwise kernel is no matrix."""
    return len(shape) in (2, 4) and shape[1] > 1


def _uses_onednn(matrices: Tensor) -> bool:
    """Whether to multiply with oneDNN. torch's own product is MKL's, at under half the speed on AMD."""
    return (
        matrices.is_cpu
        and matrices.dtype == torch.float32
        and matrices.shape[1] >= _FEWEST_ROWS_FOR_ONEDNN
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise
    products = [linear(a, b.T, None, "none", [], "") for a, b in zip(left, right, strict=True)]
    return torch.stack(products) if len(products) > 1 else products[0][None]  # which spares a copy


def orthogonalised(matrices: Tensor, rounds: tuple[int, ...] = ROUNDS) -> Tensor:
    """Newton-Schulz on a stack [N, rows, columns]: every singular value is moved to about 1.

    A kernel is many times as wide as it is tall, so the iteration runs on its small Gram matrix.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, rounds).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    return reduce(_iterated, rounds, matrices)


def _iterated(matrices: Tensor, iterations: int) -> Tensor:
    a, b, c = _QUINTIC
    large = _uses_onednn(matrices)
    times = _onednn_product if large else torch.bmm
    gram, product = times(matrices, matrices.mT), None
    for remaining in reversed(range(iterations)):
        factor = c * times(gram, gram) + b * gram if large else gram.baddbmm(gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else times(factor, product)
        if remaining:
            gram = times(times(factor, gram), factor)
    assert product is not None
    return times(product, matrices)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """View a channels-last kernel as it lies in memory, to spare a copy. The columns' order is free."""
    return tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor


@contextmanager
def _in_tf32() -> Iterator[None]:
    """Let a GPU use its faster, coarser products, since the iteration only needs to come near."""
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


class Muon(torch.optim.Optimizer):
    """Momentum, made orthogonal (Jordan et al., 2024). torch's own takes no kernels, and works in bf16.

    In a group that is `relative`, each update is in proportion to its weight's size. Pretrained layers
    differ tenfold in size, so one plain rate would hardly move some and wreck others. Such updates shrink
    with their weight, so nothing balances a decay. With `keep_norm`, a weight only turns, and has no decay.
    """

    _step_supports_amp_scaling = True
    found_inf: Tensor | None = None
    """As in torch's fused optimisers: where this is 1, the step changes nothing."""

    def __init__(self, params: Iterable[Any], lr: float, momentum: float, weight_decay: float):
        rates = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, rates | {"relative": False, "keep_norm": False})

    @torch.no_grad()
    @_in_tf32()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape.setdefault(weight.shape, []).append(weight)
            for weights in by_shape.values():
                self._update(weights, group)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        gradients = torch.stack([_in_memory_order(weight.grad) for weight in weights])  # type: ignore[arg-type]
        taken = gradients.new_ones(()) if self.found_inf is None else 1 - self.found_inf
        gradients.nan_to_num_(0, 0, 0).mul_(taken)
        for weight, gradient in zip(weights, gradients, strict=True):
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(gradient)
            momentum = self.state[weight]["momentum"].lerp_(gradient, taken * (1 - group["momentum"]))
            gradient.lerp_(momentum, group["momentum"])  # Nesterov
        rows, columns = gradients.flatten(2).shape[1:]
        rate, rounds = taken * group["lr"], TF32_ROUNDS if gradients.is_cuda else ROUNDS
        updates = orthogonalised(gradients.flatten(2), rounds).mul_(rate * max(1, rows / columns) ** 0.5)
        if group["relative"]:
            norms = torch.stack(torch._foreach_norm(weights)).view(-1, 1, 1)
            updates.mul_((norms / (rows**0.5 * _KAIMING_ROW_NORM)).clamp_min(_LEAST_RELATIVE_SIZE))
        kept = 1 if group["keep_norm"] else 1 - rate * group["weight_decay"]
        for weight, update in zip(weights, updates.reshape(gradients.shape), strict=True):
            _in_memory_order(weight).mul_(kept).sub_(update)
        if group["keep_norm"]:
            now = torch.stack(torch._foreach_norm(weights))
            torch._foreach_mul_(weights, torch.where(now > 0, norms.flatten() / now, 1).unbind())
