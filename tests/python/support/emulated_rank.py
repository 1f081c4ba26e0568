"""One of two ranks, for test_emulate_distributed.py. Prints the name of each check that holds."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from amp_regress import _core, emulate, explain, watch

RANK = int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("cuda", RANK)


def devices():
    assert dist.is_nccl_available()
    assert (torch.cuda.device_count(), torch.cuda.current_device()) == (2, RANK)
    assert torch.ones(1).to(f"cuda:{RANK}").device == DEVICE
    for backend in (None, "nccl", "cuda:nccl,cpu:gloo", "cuda:nccl"):
        group = dist.new_group(backend=backend)
        total = torch.ones(1, device=DEVICE)
        dist.all_reduce(total, group=group)
        assert total == 2
    dist.barrier(device_ids=[RANK])
    ranks = [None, None]
    dist.all_gather_object(ranks, RANK)
    assert ranks == [0, 1]


def _reductions(value, dtype, op):
    given = torch.full((2,), value, dtype=dtype, device=DEVICE)
    everywhere, scattered = given.clone(), given.new_empty(1)
    dist.all_reduce(everywhere, op)
    dist.reduce_scatter_tensor(scattered, given, op)
    assert given[0] == value
    return {everywhere[0].item(), scattered.item()}


def sums_keep_their_dtype():
    assert _reductions(40000, torch.half, dist.ReduceOp.SUM) == {torch.inf}
    assert _reductions([256, 1][RANK], torch.bfloat16, dist.ReduceOp.SUM) == {256}


def averages_divide_first():
    assert _reductions(40000, torch.half, dist.ReduceOp.AVG) == {40000}
    assert _reductions(2**-24, torch.half, dist.ReduceOp.AVG) == {0}
    large = torch.full((2,), 40000, dtype=torch.half, device=DEVICE)
    assert functional.all_reduce(large, "avg", dist.group.WORLD).tolist() == [40000] * 2


def nccl_takes_more_than_gloo():
    def own(*shape, dtype=torch.float):
        return torch.full(shape, RANK + 1, device=DEVICE).to(dtype)

    dist.all_gather_into_tensor(stacked := own(2, 3), own(3))
    assert stacked.tolist() == [[1] * 3, [2] * 3]
    dist.reduce_scatter_tensor(row := own(3), stacked)
    assert row.tolist() == [2 * RANK + 2] * 3
    dist.all_gather(uneven := [own(1), own(2)], own(RANK + 1))
    assert [each.tolist() for each in uneven] == [[1], [2, 2]]
    fp8 = torch.float8_e4m3fn
    dist.all_gather_into_tensor(narrow := own(2, dtype=fp8), own(1, dtype=fp8))
    assert narrow.float().tolist() == [1, 2]
    dist.all_reduce(counts := own(1, dtype=torch.long) * 3, dist.ReduceOp.AVG)
    assert counts.item() == 4
    dist.reduce(total := own(1), 1)
    assert total.item() == [1, 3][RANK]


def shards_can_stay_on_the_host():
    model = fully_shard(nn.Linear(8, 8), offload_policy=CPUOffloadPolicy())
    output = model(torch.ones(2, 8, device=DEVICE))
    output.sum().backward()
    assert (output.is_cuda, model.weight.is_cpu, model.weight.grad.is_cpu) == (True, True, True)
    assert model.weight.grad.to_local().unique().tolist() == [2]


def _model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)).to(DEVICE)


def _ddp(**options):
    return nn.parallel.DistributedDataParallel(_model(), device_ids=[RANK], **options)


def _fsdp(dtype, model=None):
    model, mesh = model or _model(), init_device_mesh("cuda", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def _train(model, dtype, scaler=None, inputs=(1, 1), losses=(1, 1)):
    """The last two multiply each rank's inputs and loss."""
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(RANK), device="cpu")
    history = []
    with watch(model) as seen:
        for _ in range(4):
            with torch.autocast("cuda", dtype):
                loss = model(batch.to(DEVICE) * inputs[RANK]).float().square().mean()
            scaler.scale(loss * losses[RANK]).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            history.append(loss.item())
    return seen.first_fault, history


def sound_training_raises_no_alarm():
    for model in (_ddp(), _ddp(gradient_as_bucket_view=True), _fsdp(torch.bfloat16)):
        fault, losses = _train(model, torch.bfloat16)
        assert fault is None, fault
        assert losses[-1] < losses[0]


def a_scaler_excuses_the_other_ranks_overflow():
    for model in (_ddp(), _fsdp(torch.half)):
        scaler = torch.amp.GradScaler(init_scale=2.0**14, backoff_factor=2.0**-10)
        fault, _ = _train(model, torch.half, scaler, losses=(0.01, 1000))
        assert fault is None, fault
        assert 2.0**-6 <= scaler.get_scale() < 2.0**14


def a_fault_is_found_where_it_was_made():
    for model in (_ddp(), _fsdp(torch.half)):
        fault, _ = _train(model, torch.half, inputs=(1, 1e6))
        assert fault.step == 0
        assert fault.op.startswith("c10d::") == (RANK == 0), fault


def digests_and_explain_take_shards():
    model = _fsdp(torch.bfloat16)
    state = dict(model.named_parameters())
    shards = {name: value.to_local() for name, value in state.items()}
    assert _core.checks.digest_of(state) == _core.checks.digest_of(shards)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    assert explain(model, step, [torch.randn(4, 8)]).ok


def a_sharded_model_is_initialised_in_place():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 16, bias=False))
    weight = _fsdp(torch.bfloat16, model).to_empty(device="cuda")[0].weight
    first, second = nn.init.normal_(weight).full_tensor().chunk(2)
    assert 0.5 < first.std() < 1.5
    assert not torch.equal(first, second)


def sync_batch_norm_is_batch_norm_over_both_ranks():
    torch.manual_seed(0)
    images, weights = (torch.randn(2, 8, 3, 4, 4, device="cpu") * 2 + 1).half().to(DEVICE)
    own = [slice(3), slice(3, None)][RANK]
    results = []
    for norm, part, dtype in (
        (nn.BatchNorm2d(3), slice(None), torch.float),
        (nn.SyncBatchNorm(3), own, torch.half),
    ):
        x = images[part].to(dtype, copy=True).requires_grad_()
        y = norm.to(DEVICE)(x)
        y.backward(weights[part].to(dtype))
        assert y.dtype == x.grad.dtype == dtype
        results.append([y, x.grad, norm.weight.grad, norm.bias.grad, *norm.buffers()])
    whole, shared = results
    for gradient in shared[2:4]:
        dist.all_reduce(gradient)
    torch.testing.assert_close(shared[:2], [each[own].half() for each in whole[:2]])
    torch.testing.assert_close(shared[2:], whole[2:])


if __name__ == "__main__":
    with emulate("a100") as emulation:
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl", device_id=DEVICE)
        for name in sys.argv[1:]:
            globals()[name]()
            dist.barrier()
            print(name, flush=True)
        dist.destroy_process_group()
    assert not emulation.unemulated_ops
