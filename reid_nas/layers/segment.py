import torch
from torch import Tensor


def segment_softmax(src: Tensor, index: Tensor, num_segments: int | None = None) -> Tensor:
    """Softmax over the rows of `src` ([E] or [E, F]) that share a value of `index` ([E]).

    The indices may come in any order and with any gaps. Half precision is computed in fp32.
    """
    if index.ndim != 1 or src.ndim == 0 or len(index) != len(src) or index.is_floating_point():
        raise ValueError(
            f"index must hold one integer for each row of src; got {index.dtype} of shape "
            f"{tuple(index.shape)} for shape {tuple(src.shape)}"
        )
    if len(src) == 0:
        return src.clone()
    # Checking a GPU tensor's values would stall the device; its kernels assert the bounds instead.
    if index.device.type == "cpu" or num_segments is None:
        low, high = (int(bound) for bound in index.aminmax())
        if low < 0 or (num_segments is not None and high >= num_segments):
            raise ValueError(f"index runs from {low} to {high}, outside [0, {num_segments or 'inf'})")
        num_segments = high + 1
    if num_segments > len(src):  # keeps memory proportional to the rows, however sparse the indices
        used, index = index.unique(return_inverse=True)
        num_segments = len(used)

    values = src.to(torch.promote_types(src.dtype, torch.float32))
    index = index.long()
    per_segment = values.new_zeros(num_segments, *values.shape[1:])
    spread = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    peak = per_segment.scatter_reduce(0, spread, values.detach(), "amax", include_self=False)
    weights = (values - peak.index_select(0, index)).exp()
    result = weights / per_segment.index_add(0, index, weights).index_select(0, index)
    return result.to(src.dtype) if src.is_floating_point() else result
