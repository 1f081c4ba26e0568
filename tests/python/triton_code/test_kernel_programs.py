"""A grid's programs branch, loop and share memory, and a launch goes through Triton's layers."""

import pytest
import torch

from amp_regress import UnsupportedError, emulate

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402


@pytest.fixture(autouse=True)
def _on_an_h100():
    with emulate("h100"):
        torch.manual_seed(0)
        yield


@triton.jit
def steps_to_one(n):
    if n > 40:
        return -1
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@triton.jit
def wander(values, even, odd):
    program = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    if program % 7 == 6:
        return
    sums = tl.zeros((2,), tl.float32)
    for row in range(program, 0, -3):
        if row % 2 == 0:
            sums += tl.load(values + 2 * row + tl.arange(0, 2))
    target = even if program % 2 == 0 else odd
    tl.store(target + program, tl.sum(sums) + 1000 * steps_to_one(program + 1))


def test_each_program_goes_its_own_way():
    values = torch.randint(9, (48, 2), device="cuda").float()
    wander[(8, 6)](values, even := torch.zeros(48).cuda(), odd := torch.zeros(48).cuda())
    expected = torch.zeros(2, 48).cuda()
    for program in (each for each in range(48) if each % 7 != 6):
        rows = [row for row in range(program, 0, -3) if row % 2 == 0]
        expected[program % 2, program] = values[rows].sum() + 1000 * steps_to_one.fn(program + 1)
    assert torch.equal(torch.stack([even, odd]), expected)


@triton.jit
def gather_statistics(x, sums, largest, counts, tickets):
    places = tl.program_id(0) * 8 + tl.arange(0, 8)
    values = tl.load(x + places)
    tl.atomic_add(sums + places % 2, values)
    tl.atomic_max(largest, tl.max(values))
    ticket = tl.atomic_add(counts + places % 2, 1, mask=values > 0)
    tl.store(tickets + places, ticket, mask=values > 0)


def test_atomics():
    x = torch.randn(64, device="cuda")
    sums, largest = torch.zeros(2).cuda(), torch.full((1,), -9.0).cuda()
    counts, tickets = torch.zeros(2).cuda().int(), torch.full((64,), -1).cuda()
    gather_statistics[(8,)](x, sums, largest, counts, tickets)
    torch.testing.assert_close(sums, x.view(-1, 2).sum(0))
    assert largest == x.max()
    is_counted = x.view(-1, 2) > 0
    assert torch.equal(tickets.view(-1, 2), is_counted.cumsum(0) * is_counted - 1)


@triton.jit
def count_up(total):
    tl.atomic_add(total, 1.0)


def test_a_16_bit_atomic_sum_stalls():
    count_up[(3000,)](total := torch.zeros(1, device="cuda").half())
    assert total.item() == 2048


@triton.jit
def under_a_lock(lock, total):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total) + tl.program_id(0))
    tl.atomic_xchg(lock, 0)


def test_programs_take_turns_at_a_lock():
    lock, total = torch.zeros(2, 1, device="cuda", dtype=torch.int32)
    under_a_lock[(10,)](lock, total)
    assert total.item() == 45
    with pytest.raises(UnsupportedError, match="a loop that waits for a later program"):
        under_a_lock[(10,)](lock.fill_(1), total)


@triton.jit
def copy(source, target, size, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(source + places, mask=places < size)
    tl.store(target + places, values, mask=places < size)


def test_an_access_out_of_bounds_has_its_line_and_changes_nothing():
    small, large = torch.ones(10, device="cuda"), torch.zeros(16, device="cuda")
    line = copy.fn.__code__.co_firstlineno
    with pytest.raises(IndexError, match=rf":{line + 3}: .* reads .* element 11 of `source`"):
        copy[(2,)](small, large, 12, 8)
    with pytest.raises(IndexError, match=rf":{line + 4}: .* writes .* element 11 of `target`"):
        copy[(2,)](large, small, 12, 8)
    assert (small.sum(), large.sum()) == (10, 0)


def test_a_kernel_writes_a_parameter_as_autograd_cannot_see():
    weight, flags = torch.nn.Parameter(torch.ones(8).cuda()), torch.zeros(8).cuda().bool()
    copy[(1,)](torch.arange(8.0).cuda(), weight[4:], 3, 8)
    copy[(1,)](weight > 0, flags, 8, 8)
    assert (weight.tolist(), weight._version) == ([1, 1, 1, 1, 0, 1, 2, 1], 0)
    assert torch.equal(flags, weight > 0)


@triton.jit
def through_a_table(addresses, target):
    source = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(target + tl.program_id(0), tl.load(source + 1))


def test_addresses_may_come_from_a_table():
    parts = [torch.arange(4.0).cuda() + start for start in (10, 20)]
    addresses = torch.tensor([each.data_ptr() for each in parts], device="cuda")
    through_a_table[(2,)](addresses, target := torch.zeros(2).cuda())
    assert target.tolist() == [11, 21]


@triton.jit
def transpose_tiles(source, target, rows):
    tiles = tl.make_tensor_descriptor(target, [8, rows], [24, 1], [8, 16])
    tiles.store([0, 16 * tl.program_id(0)], source.load([16 * tl.program_id(0), 0]).T + 1)


def test_descriptors_stop_at_the_edge():
    x, y = torch.randn(20, 8, device="cuda"), torch.zeros(8, 24, device="cuda")
    transpose_tiles[(2,)](TensorDescriptor.from_tensor(x, [16, 8]), y, 22)
    assert torch.equal(y, torch.cat([x + 1, torch.ones(2, 8).cuda(), torch.zeros(2, 8).cuda()]).T)


@triton.jit
def sum_of_blocks(source, target, size):
    block = tl.make_block_ptr(source, [size], [1], [0], [8], [0])
    first = tl.load(block, boundary_check=(0,), padding_option="zero")
    second = tl.load(tl.advance(block, [8]), boundary_check=(0,), padding_option="zero")
    tl.store(target, tl.sum(first + second))


@pytest.mark.skipif("removed" in tl.make_block_ptr.__doc__, reason="this Triton has none")
def test_block_pointers():
    sum_of_blocks[(1,)](torch.arange(11.0).cuda(), total := torch.zeros(1).cuda(), 11)
    assert total.item() == 55


def test_autotuning_takes_the_first_that_compiles_and_stores_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    configs = [triton.Config({"block": size}) for size in (2, 8, 4)]

    @triton.autotune(configs, key=["size"], cache_results=True)
    @triton.heuristics({"factor": lambda arguments: 100 * arguments["size"]})
    @triton.jit
    def add_block(target, size, block: tl.constexpr, factor: tl.constexpr):
        tl.static_assert(block > 2)
        tl.atomic_add(target, block + factor)

    add_block[lambda meta: (16 // meta["block"],)](total := torch.zeros(1).cuda(), 3)
    assert total.item() == 2 * 308
    assert (add_block.cache, list(tmp_path.iterdir())) == ({}, [])


def test_the_driver_describes_the_emulated_card():
    driver = triton.runtime.driver.active
    assert driver.get_current_target().arch == 90
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == 132


def test_a_kernel_can_be_compiled_first_and_launched_later():
    x, y = torch.randn(2, 8, device="cuda")
    compiled = copy.warmup(x, y, 8, block=8, num_warps=2, grid=(1,))
    assert not torch.equal(x, y)
    compiled[(1, 1, 1)](x, y, 8, 8)
    assert torch.equal(x, y)
