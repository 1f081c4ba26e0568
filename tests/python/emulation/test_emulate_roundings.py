"""The CUDA kernels for which "compute in fp32 and round once" is wrong."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from amp_regress import emulate

pytestmark = pytest.mark.filterwarnings("ignore::amp_regress.UnemulatedOpWarning")
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def a100():
    torch.manual_seed(0)
    with emulate("a100"):
        yield


def ones(*shape):
    return torch.ones(*shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize(
    ("op", "steps"),
    [
        (aten.tanh_backward, lambda dy, y: dy * (1 - y * y)),
        (aten.sigmoid_backward, lambda dy, y: dy * (1 - y) * y),
        (lambda x, _: x**3, lambda x, _: x * x * x),
        (lambda x, _: x.clone().pow_(-2), lambda x, _: 1 / (x * x)),
        (lambda _, y: y**0.3, lambda _, y: y ** torch.full_like(y, 0.3)),
        (lambda x, _: 10001**x, lambda x, _: torch.full_like(x, 10001) ** x),
    ],
)
def test_some_pointwise_kernels_round_at_each_step(op, steps, dtype):
    x, y = torch.randn(512).to(dtype), torch.rand(512).to(dtype)
    assert torch.equal(op(x, y), steps(x, y))
    assert not torch.equal(op(x, y), op(x.float(), y.float()).to(dtype))


def test_group_norm_loses_a_tiny_eps_in_fp16():
    flat = torch.ones(1, 2, 4)
    assert functional.group_norm(flat.half(), 1, eps=1e-8).isnan().all()
    assert not functional.group_norm(flat.bfloat16(), 1, eps=1e-8).any()


@pytest.mark.parametrize("shape", [(3, 8), (3, 8, 5, 4)])
@pytest.mark.skipif(torch.__version__ >= "2.13", reason="it keeps them in fp32")
def test_group_norm_uses_its_rounded_statistics(shape):
    x, weight, bias = (torch.randn(each).bfloat16() for each in (shape, 8, 8))
    y, mean, rstd = torch.native_group_norm(x, weight, bias, 3, 8, x[0, 0].numel(), 2, 1e-5)
    normal = ((x.double().view(3, 2, -1) - mean[..., None]) * rstd[..., None]).view(3, 8, -1)
    assert torch.equal(y, (normal * weight[:, None] + bias[:, None]).view(shape).bfloat16())
    torch.testing.assert_close(mean, x.view(3, 2, -1).mean(2))


def test_group_norm_keeps_its_mean_in_fp32_from_pytorch_2_13():
    x = torch.tensor([[[100, 100.5]]]).bfloat16()  # The mean of 100.25 is 100 in bf16.
    y, mean, _ = torch.native_group_norm(x, None, None, 1, 1, 2, 1, 0)
    assert y.flatten().tolist() == ([-1, 1] if torch.__version__ >= "2.13" else [0, 2])
    assert (mean.dtype, mean.item()) == (torch.bfloat16, 100)


def test_cumsum_stalls_along_an_outer_axis_and_is_a_tree_along_the_last():
    assert ones(1024, 2).cumsum(0)[-1].tolist() == [256, 256]
    assert ones(2, 1024).cumsum(1)[:, -1].tolist() == [1024, 1024]
    row = torch.tensor([[256, 1, 1, 1]] * 2).bfloat16()
    assert row.cumsum(1)[0].tolist() == [256, 256, 256, 258]
    small = torch.randint(-2, 3, (600, 70))  # Each row takes several blocks, and sums exactly.
    assert torch.equal(small.half().cumsum(1).long(), small.cumsum(1))


def test_atomic_adds_round_each_time():
    index = torch.zeros(1024, dtype=torch.long)
    total, terms, spread = ones(2, 64) - 1, ones(1024, 64), index[:, None].expand(1024, 64)
    for result in (
        total.index_add(0, index, terms),
        total.clone().scatter_add_(0, spread, terms),
        (total + 7).scatter_reduce(0, spread, terms, "sum", include_self=False)[:1],
    ):
        assert result[0].unique().tolist() == [256]
        assert not result[1:].any()


@pytest.mark.parametrize(("width", "expected"), [(1, 1024), (32, 1024), (33, 256)])
def test_the_gradient_of_indexing_stalls_only_in_wide_rows(width, expected):
    table = ones(2, width).requires_grad_()
    table[torch.zeros(1024, dtype=torch.long)].sum().backward()
    assert table.grad.tolist() == [[expected] * width, [0] * width]


def test_sums_by_index_put_each_term_in_its_place():
    x, terms = torch.randint(9, (4, 5, 6)).half(), torch.randint(9, (4, 3, 6)).half()
    index, spread = torch.tensor([4, 0, 4]), torch.randint(5, (3, 2, 6))
    for op in (
        lambda x, terms: x.index_add(1, index, terms, alpha=2),
        lambda x, terms: x.scatter_add(1, spread, terms),
        lambda x, terms: x.index_put((index - 1, index), terms[0], accumulate=True),
        lambda x, terms: x.index_put((x[..., 0] > 4,), terms[0, 0], accumulate=True),
    ):
        assert torch.equal(op(x, terms).float(), op(x.float(), terms.float()))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        x.index_add(1, index + 1, terms)


@pytest.mark.parametrize(("count", "expected"), [(3072, 512), (3104, 608)])
def test_embedding_backward_rounds_after_each_32_of_few_indices(count, expected):
    indices = torch.zeros(count, dtype=torch.long)
    indices[-1] = 2
    above = ones(count, 1) / 32
    above[0], above[1:32] = 512, 0
    gradient = aten.embedding_dense_backward(above, indices, 3, 2, False)
    assert gradient.flatten().tolist() == [expected, 0, 0]


def test_an_lstm_cell_rounds_its_two_products_and_then_its_results():
    cell = nn.LSTMCell(8, 16).bfloat16()
    x, h, c = (torch.randn(32, width).bfloat16() for width in (8, 16, 16))
    sums = (x @ cell.weight_ih.T).float() + h @ cell.weight_hh.T + cell.bias_ih + cell.bias_hh
    i, f, g, o = (part.contiguous() for part in sums.chunk(4, 1))
    memory = f.sigmoid() * c + i.sigmoid() * g.tanh()
    expected = (o.sigmoid() * memory.tanh()).bfloat16(), memory.bfloat16()
    assert all(map(torch.equal, cell(x, (h, c)), expected))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.LSTM(4, 6, bias=False),
        lambda: nn.GRU(4, 6, 2, bidirectional=True),
    ],
)
def test_recurrent_layers_agree_with_pytorchs_in_fp64(make, packed):
    def results(layer, x):
        if packed:
            x = nn.utils.rnn.pack_padded_sequence(x, [5, 5, 4, 2, 1], layer.batch_first)
        output, state = layer(x)
        outputs = [output.data if packed else output, *state]
        loss = sum(each.cos().sum() for each in outputs)
        return [
            each.float()
            for each in (*outputs, *torch.autograd.grad(loss, list(layer.parameters())))
        ]

    layer, x = make(), torch.randn(5, 5, 4)
    torch.testing.assert_close(
        results(layer, x), results(copy.deepcopy(layer).double(), x.double())
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_autocast_gives_cudnns_recurrent_layers_fp16(kind, dtype):
    with torch.autocast("cuda", dtype):
        assert kind(4, 4)(torch.randn(3, 2, 4))[0].dtype == torch.half


def test_cudnn_adds_a_depthwise_bias_to_the_rounded_sum():
    x, weight, bias = (torch.randn(each).bfloat16() for each in ((2, 8, 9, 9), (8, 1, 3, 3), 8))
    once = functional.conv2d(x.float(), weight.float(), bias.float(), groups=8).bfloat16()
    twice = functional.conv2d(x, weight, groups=8) + bias[:, None, None]
    assert not torch.equal(once, twice)
    assert torch.equal(functional.conv2d(x, weight, bias, groups=8), once)
    x = x.contiguous(memory_format=torch.channels_last)
    assert torch.equal(functional.conv2d(x, weight, bias, groups=8), twice)


@pytest.mark.parametrize("channels", [3, 80])
def test_a_convolution_sums_128_bytes_of_channels_at_each_position_in_turn(channels, request):
    x, weight = torch.randn(1, channels, 9, 9), torch.randn(5, channels, 3, 3)

    def in_order(tensor):  # From [rows, channels, 9].
        return torch.cat([chunk.mT.flatten(1) for chunk in tensor.split(32, 1)], 1)

    patches = functional.unfold(x, 3, padding=1)[0].T.unflatten(1, (channels, 9))
    # The newest pytest's monkeypatch would undo this by deleting it, which PyTorch refuses.
    products, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(products, "fp32_precision", before))
    products.fp32_precision = "tf32"
    expected = in_order(weight.flatten(2)) @ in_order(patches).T
    assert torch.equal(functional.conv2d(x, weight, padding=1).view(5, 81), expected)


def test_a_convolution_without_cudnn_follows_the_switch_of_matrix_products():
    x, weight = torch.randn(1, 16, 5, 5), torch.randn(4, 16, 3, 3)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        in_fp32 = functional.conv2d(x, weight)
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert torch.equal(functional.conv2d(x, weight), in_fp32)
    assert not torch.equal(functional.conv2d(x, weight), in_fp32)


def test_grouped_mm_is_one_emulated_product_for_each_group():
    x, experts = torch.randn(24, 512).bfloat16(), torch.randn(3, 512, 64).bfloat16()
    inputs = x.requires_grad_(), experts.requires_grad_()
    # Tensor Cores lose the small products beside these two, which cancel.
    x.data[:, :2], experts.data[:, 0], experts.data[:, 1] = 2.0**10, 2.0**10, -(2.0**10)
    with emulate("h100") as emulation:
        grouped = torch._grouped_mm(x, experts, torch.tensor([8, 8, 24], dtype=torch.int32))
        looped = torch.cat([x[:8] @ experts[0], x[8:] @ experts[2]])
        gradients = [torch.autograd.grad(y, inputs, looped.detach()) for y in (grouped, looped)]
    assert torch.equal(grouped, looped)
    assert all(map(torch.equal, *gradients))
    assert not torch.equal(grouped[:8], (x[:8].double() @ experts[0].double()).bfloat16())
    assert emulation.unemulated_ops == []


def test_a_tensor_of_counts_is_read_in_the_results_dtype():
    sums = torch.full([4], 9000, dtype=torch.half)
    assert (sums / torch.full([4], 76000)).tolist() == [0] * 4
    assert (sums / 72000).tolist() == [0.125] * 4
    assert (ones(1) + torch.tensor([257])).item() == 256
