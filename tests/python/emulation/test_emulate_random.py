"""The emulated GPU draws CUDA's Philox numbers, and only where a real run would."""

import copy
import struct

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from amp_regress import emulate

A100_THREADS = 108 * 2048


def words(seed, threads, calls):
    """Philox4x32-10, as [len(threads), 4]."""
    zero = np.zeros(len(threads), np.uint64)
    a, b, c, d = zero + np.uint64(calls), zero, np.asarray(threads, np.uint64), zero
    for turn in range(10):
        key = (seed + turn * 0x9E3779B9) % 2**32, (turn * 0xBB67AE85) % 2**32
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32) ^ b ^ key[0], second % 2**32
        c, d = (first >> 32) ^ d ^ key[1], first % 2**32
    return np.stack([a, b, c, d], 1)


def uniforms(*position):
    return torch.from_numpy(words(*position).astype(np.float32)) * 2**-32 + 2**-33


def offset():
    return struct.unpack("<QQ", bytes(torch.cuda.get_rng_state().tolist()))[1]


@pytest.fixture
def a100():
    with emulate("a100"):
        torch.manual_seed(0)
        yield


def test_the_reference_gives_the_published_answer_for_zeros():
    assert words(0, [0], 0).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]


def test_numbers_are_those_that_real_gpus_print(a100):
    def close(*values):
        return pytest.approx(values, abs=5e-5)

    assert torch.rand(5, device="cuda").tolist() == close(0.3990, 0.5167, 0.0249, 0.9401, 0.9459)
    assert torch.rand(3, device="cuda").tolist() == close(0.9722, 0.7910, 0.4690)
    torch.manual_seed(0)
    normal = torch.randn(5, device="cuda")
    assert normal.tolist() == close(-0.9247, -0.4253, -2.6438, 0.1452, -0.1209)


@pytest.mark.parametrize(("gpu", "threads"), [("t4", 40 * 1024), ("a100", A100_THREADS)])
def test_beyond_one_grid_a_thread_uses_its_other_words(gpu, threads):
    with emulate(gpu):
        torch.manual_seed(7)
        drawn = torch.rand(4 * threads + 3, device="cuda")
        assert offset() == 8
    assert torch.equal(drawn[:-3].view(4, threads)[:, :99].T, uniforms(7, range(99), 0))
    assert torch.equal(drawn[-3:], uniforms(7, range(3), 1)[:, 0])


def test_integers_take_two_words_from_a_range_of_2_to_the_28(a100):
    narrow, wide = (torch.randint(-5, high, (9,), device="cuda") for high in (995, 2**40 - 5))
    assert (narrow + 5).tolist() == (words(0, range(9), 0)[:, 0] % 1000).tolist()
    assert (wide + 5).tolist() == [
        (a << 32 | b) % 2**40 for a, b, *_ in words(0, range(9), 1).tolist()
    ]


@pytest.mark.parametrize(
    ("dtype", "count", "expected"),
    [
        (torch.float, 64, lambda: uniforms(0, range(16), 0)),
        (torch.half, 64, lambda: torch.cat([uniforms(0, range(8), call) for call in (0, 1)], 1)),
        (torch.float, 62, lambda: uniforms(0, range(31), 0)[:, :2]),
        (torch.bfloat16, 63, lambda: uniforms(0, range(63), 0)[:, 0]),
    ],
)
def test_a_dropout_thread_takes_as_many_neighbours_as_it_can_load(a100, dtype, count, expected):
    x = torch.ones(count, dtype=dtype, device="cuda", requires_grad=True)
    y = functional.dropout(x, 0.25)
    y.sum().backward()
    assert torch.equal(y, ((expected().flatten() < 0.75) / 0.75).to(dtype))
    assert torch.equal(x.grad, y)
    assert offset() == 4


def test_bernoulli_has_one_layout_for_a_number_and_another_for_a_tensor(a100):
    p = torch.full((40,), 0.3, device="cuda")
    assert torch.equal(torch.bernoulli(p).bool(), uniforms(0, range(10), 0).flatten() <= 0.3)
    assert offset() == 12
    assert torch.equal(p.bernoulli_(0.3).bool(), uniforms(0, range(40), 3)[:, 0] < 0.3)


def test_a_fill_follows_memory(a100):
    filled = torch.empty(3, 5, device="cuda").T.uniform_()
    assert torch.equal(filled.T.flatten(), uniforms(0, range(15), 0)[:, 0])


def ones():
    return torch.ones(2, 2, 32, 32).cuda()


def on_default_device():
    with torch.device("cuda"):
        return torch.rand(4096)


GPU_DRAWS = {
    "like": (lambda: torch.randn_like(ones().half() * 2), 0),
    "double": (lambda: torch.randn(4096, dtype=torch.double, device=0), 0),
    "complex": (lambda: torch.randn(4096, dtype=torch.cfloat, device="cuda").abs().square(), 1),
    "around": (lambda: torch.normal(ones(), ones() / 2), 1),
    "exponential": (lambda: ones().exponential_(2), 0.5),
    "log_normal": (lambda: ones().log_normal_(0, 0.5), 1.133),
    "geometric": (lambda: ones().geometric_(0.8), 1.25),
    "cauchy": (lambda: ones().cauchy_().abs() < 1, 0.5),
    "random": (lambda: ones().bool().random_(), 0.5),
    "randperm": (
        lambda: torch.randperm(4096, device="cuda").sort().values - torch.arange(4096),
        None,
    ),
    "multinomial": (lambda: torch.multinomial(ones().view(-1, 2), 1), 0.5),
    "with_replacement": (lambda: torch.multinomial(ones()[0, 0, 0, :2], 4096, True), 0.5),
    "poisson": (lambda: torch.poisson(ones()), 1),
    "in_place_dropout": (lambda: functional.dropout(ones(), 0.2, inplace=True), 1),
    "attention": (lambda: functional.scaled_dot_product_attention(*[ones()] * 3, None, 0.2), 1),
    "moved_module": (lambda: nn.init.normal_(nn.BatchNorm1d(4096).cuda().half().weight), 0),
    "default_device": (on_default_device, 0.5),
    "unmoved_model": (lambda: functional.dropout(nn.BatchNorm1d(4096).weight * torch.ones(1)), 1),
}


@pytest.mark.parametrize("name", GPU_DRAWS)
def test_draws_on_the_gpu_repeat_and_leave_the_cpu_generator_alone(a100, name):
    draw, mean = GPU_DRAWS[name]
    host, gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = draw()
    assert torch.equal(torch.get_rng_state(), host)
    assert offset() > 0
    if mean is None:
        assert not first.any()
    else:
        assert first.double().mean().item() == pytest.approx(mean, abs=0.07)
        assert not torch.equal(draw(), first)
    torch.cuda.set_rng_state(gpu)
    assert torch.equal(draw(), first)


def host_draws():
    layer = nn.TransformerEncoderLayer(8, 2, 8)
    return [
        torch.randn(3),
        torch.rand_like(torch.ones(3) * 2),
        torch.Tensor(3).normal_(),
        torch.randperm(5, device="cpu"),
        functional.dropout(torch.ones(16)),
        *layer.parameters(),
        nn.init.orthogonal_(copy.deepcopy(layer).linear1.weight),
    ]


@pytest.mark.filterwarnings("ignore::amp_regress.UnemulatedOpWarning")
def test_draws_that_a_real_run_makes_on_the_host_are_the_cpus():
    torch.manual_seed(1)
    expected = host_draws()
    with emulate("a100"):
        torch.manual_seed(1)
        drawn = host_draws()
        torch.rand_like(torch.ones(3, device="cuda").cpu())
        assert offset() == 0
    torch.testing.assert_close(drawn, expected)


def test_a_state_saved_under_revision_1_still_loads(a100):
    state, drawn = torch.get_rng_state(), []
    for _ in range(2):
        torch.cuda.set_rng_state(state)
        drawn.append(torch.rand(3, device="cuda").tolist() + torch.rand(3).tolist())
    assert drawn[0] == drawn[1]


def test_seeding_ahead_of_the_emulation_counts():
    for _ in range(2):
        torch.manual_seed(5)
        with emulate("a100"):
            assert torch.equal(torch.rand(4, device="cuda"), uniforms(5, range(4), 0)[:, 0])


def test_a_cuda_generator_is_a_stream_of_its_own(a100):
    generator = torch.Generator("cuda").manual_seed(3)
    assert generator.device.type == "cuda"
    first = torch.rand(4, device="cuda", generator=generator)
    assert torch.equal(first, uniforms(3, range(4), 0)[:, 0])
    assert (generator.get_offset(), offset()) == (4, 0)
    assert torch.equal(copy.deepcopy(generator).get_state(), generator.get_state())


def test_fork_rng_puts_the_generator_back(a100):
    with torch.random.fork_rng():
        inside = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), inside)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("device", ["cuda", None])
def test_activation_checkpointing_draws_the_same_masks_again(a100, reentrant, device):
    model = nn.Sequential(nn.Dropout(), nn.Linear(16, 16), nn.Dropout()).to(device)
    x = torch.ones(4, 16, device=device, requires_grad=True)
    results = []
    for run in model, lambda x: checkpoint(model, x, use_reentrant=reentrant):
        torch.manual_seed(0)
        x.grad = None
        run(x).sum().backward()
        results.append((x.grad.tolist(), offset()))
    assert results[0] == results[1]


def test_bad_arguments_are_refused_before_anything_is_drawn(a100):
    with pytest.raises(RuntimeError, match="std"):
        ones().normal_(0, -1)
    with pytest.raises(RuntimeError, match="from 0 to 1"):
        torch.bernoulli(ones() * 2)
    assert offset() == 0
