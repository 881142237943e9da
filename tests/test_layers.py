import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from reid_nas import InputError
from reid_nas.layers import MultiHeadAttention, SwitchGate, get_init, segment_softmax


def softmax_by_loop(src, index):
    result = torch.zeros_like(src)
    for segment in index.unique():
        result[index == segment] = src[index == segment].softmax(0)
    return result


@given(
    st.lists(st.sampled_from([0, 1, 5, 1_499_999]), max_size=30),
    st.sampled_from([(), (3,)]),
    st.sampled_from([1, 500]),
)
def test_segment_softmax_and_its_gradient_match_a_loop(index, columns, size):
    index = torch.tensor(index, dtype=torch.long)
    src = (size * (2 * torch.rand(len(index), *columns, dtype=torch.float64) - 1)).requires_grad_()
    found, upstream = segment_softmax(src, index), torch.randn_like(src)
    y = softmax_by_loop(src.detach(), index)
    torch.testing.assert_close(found, y)
    within = (index[:, None] == index).double() @ (y * upstream)
    torch.testing.assert_close(torch.autograd.grad(found, src, upstream)[0], y * (upstream - within))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_segment_softmax_sums_long_segments_in_half_precision(dtype):
    found = segment_softmax(torch.full((4096,), 500, dtype=dtype), torch.zeros(4096, dtype=torch.long))
    assert found.dtype == dtype and (found == 1 / 4096).all()


def test_segment_softmax_takes_many_sparse_indices():
    index = torch.randint(1_500_000, (50_000,))
    sums = torch.zeros(1_500_000).index_add(0, index, segment_softmax(torch.randn(50_000), index))
    torch.testing.assert_close(sums[index], torch.ones(50_000))


@pytest.mark.parametrize("index", [[0, -1], [0, 2], [0], [0.0, 1.0]])
def test_segment_softmax_refuses_a_bad_index(index):
    with pytest.raises(ValueError, match="index"):
        segment_softmax(torch.zeros(2), torch.tensor(index), 2)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_matches_torch(causal):
    ours = MultiHeadAttention(12, 12, 3, 4, causal)
    theirs = nn.MultiheadAttention(12, 3, bias=False, batch_first=True)
    theirs.in_proj_weight, theirs.out_proj.weight = ours.parameters()
    x, mask = torch.randn(2, 5, 12), torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    torch.testing.assert_close(ours(x), theirs(x, x, x, attn_mask=mask)[0])


def test_attention_has_free_dimensions():
    assert MultiHeadAttention(5, 7, 2, 3)(torch.randn(2, 4, 5)).shape == (2, 4, 7)


@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 2), st.sampled_from([0.5, 1, 1.25]))
def test_switch_gate_follows_the_formulas(items, experts, world_size, factor):
    gate, x = SwitchGate(4, experts, world_size, 0, (factor, None)), torch.randn(items, 4)
    probabilities, total = gate.router(x).softmax(1), experts * world_size
    wanted, limit = probabilities.argmax(1).tolist(), math.ceil(factor * items / total)
    routing = gate(x)
    assert routing.index.tolist() == [e if wanted[:n].count(e) < limit else -1 for n, e in enumerate(wanted)]
    torch.testing.assert_close(routing.weight, probabilities.amax(1))
    balance = total * sum(wanted.count(e) / items * probabilities[:, e].mean() for e in range(total))
    torch.testing.assert_close(routing.balance_loss, balance)
    assert gate.eval()(x).index.tolist() == wanted


def test_switch_gate_jitters_only_in_training_and_within_eps():
    gate, x = SwitchGate(1, 2, switch_eps=0.1), torch.ones(2000, 1)
    gate.router.weight.data, gate.router.bias.data = torch.tensor([[1.0], [0.0]]), torch.zeros(2)
    noise = gate(x).weight.logit()
    assert 0.899 < noise.min() < 0.91 and 1.09 < noise.max() < 1.101 and (x == 1).all()
    assert gate.eval()(x).weight.unique().numel() == 1


def test_switch_gate_stays_in_fp32_under_autocast():
    gate, x = SwitchGate(8, 4).eval(), torch.randn(9, 8)
    with torch.autocast("cpu", torch.bfloat16):
        weight = gate(x).weight
    assert torch.equal(weight, gate(x).weight)


DEVIATIONS = {
    "normal": 0.05,
    "scaled_normal": 0.05 / 4,
    "single_residual_scaled_normal": 0.05 / 8**0.5,
    "orthogonal": (2 / 288) ** 0.5,
    "scaled_orthogonal": (2 / 8 / 288) ** 0.5,
    "xavier_uniform": (2 / (288 + 576)) ** 0.5,
    "xavier_normal": (2 / (288 + 576)) ** 0.5,
    "wang_init": 2 / (8 * 10),
    "small_init": (2 / 500) ** 0.5,
    "kaiming": (2 / 288) ** 0.5,
    "kaiming_uniform": (2 / 288) ** 0.5,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", DEVIATIONS)
def test_initialisers_have_their_deviation_on_kernels(name, dtype):
    kernel = nn.Parameter(torch.empty(64, 32, 3, 3, dtype=dtype, memory_format=torch.channels_last))
    get_init(name, sigma=0.05, num_layers=8, dim=100)(kernel)
    assert kernel.detach().float().std() == pytest.approx(DEVIATIONS[name], rel=0.03)


def test_orthogonal_kernels_are_orthogonal():
    rows = get_init("orthogonal")(torch.empty(8, 4, 3, 3)).flatten(1)
    torch.testing.assert_close(F.linear(rows, rows), 2 * torch.eye(8))


def test_an_unknown_initialiser_gets_a_suggestion():
    with pytest.raises(InputError, match="wang_init"):
        get_init("wang")
