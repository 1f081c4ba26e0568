"""After any run, also one that raised, the user's objects and processes are as they were."""

import multiprocessing

import pytest
import torch
from accelerate import Accelerator
from loops import Squaring, labelled, mlp, training
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import amp_regress
from amp_regress._rerun.accelerate_state import accelerate_state, keeping_accelerate_state
from amp_regress._rerun.snapshot import Snapshot

pytest_plugins = ["pytester"]


@pytest.fixture
def a100():
    torch.manual_seed(0)
    with keeping_accelerate_state(), amp_regress.emulate("a100"):
        yield


@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
def test_gradients_of_16_bit_weights(a100, grad_dtype):
    model = mlp().cuda().bfloat16()
    if grad_dtype is torch.float32:
        for parameter in model.parameters():
            parameter.grad_dtype = grad_dtype

    def step(x, y):
        loss = functional.cross_entropy(model(x.bfloat16()).float(), y)
        loss.backward()
        return loss

    batches = labelled()
    step(*batches[0])
    before = [(each, each.grad, each.grad.clone()) for each in model.parameters()]
    amp_regress.explain(model, step, batches, steps=2)
    for parameter, gradient, values in before:
        assert (parameter.dtype, parameter.grad_dtype) == (torch.bfloat16, grad_dtype)
        assert parameter.grad is gradient
        assert torch.equal(gradient, values)


def test_sparse_momentum_and_gradients():
    model = nn.Embedding(9, 4, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(rows):
        loss = model(rows).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    def state():
        return [optimizer.state[model.weight]["momentum_buffer"], model.weight.grad]

    step(torch.arange(3))
    before = [(each, each.to_dense()) for each in state()]
    amp_regress.explain(model, step, [torch.arange(2, 9)], steps=2)
    for now, (tensor, values) in zip(state(), before, strict=True):
        assert now is tensor
        assert torch.equal(now.to_dense(), values)


@pytest.mark.filterwarnings("ignore:Sparse CS")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_that_gains_entries(layout):
    tensor = torch.eye(3).to_sparse(layout=layout)
    snapshot = Snapshot(None, [tensor], on_real_gpu=False)
    for _ in range(2):
        tensor.add_(torch.ones(3, 3).to_sparse(layout=layout))
        snapshot.restore()
        assert torch.equal(tensor.to_dense(), torch.eye(3))


def test_storages_that_are_freed_and_allocated():
    kept, freed = torch.arange(4.0), torch.arange(4.0)
    freed.untyped_storage().resize_(0)
    snapshot = Snapshot(None, [kept, freed], on_real_gpu=False)
    assert len(snapshot.all_of(torch.Tensor)) == 1
    kept.untyped_storage().resize_(0)
    freed.untyped_storage().resize_(16)
    snapshot.restore()
    assert (kept.tolist(), freed.untyped_storage().nbytes()) == ([0, 1, 2, 3], 0)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_fsdp2_model_after_a_forward_pass_that_raised(tmp_path, steps_before):
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, x = mlp(), torch.randn(4, 8)
        mesh = distributed.init_device_mesh("cpu", (1,))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        for _ in range(steps_before):
            step()
        snapshot = Snapshot(step, [model], on_real_gpu=False)
        losses = [step() for _ in range(3)]
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.randn(4, 5))
        snapshot.restore()
        assert [step() for _ in range(3)] == losses
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("prepared", [False, True], ids=["plain", "accelerate"])
def test_workers_end_with_their_run(a100, prepared):
    loop = training(Squaring())
    data = TensorDataset(torch.randn(64, 8), torch.randint(4, (64,)))
    loader = DataLoader(data, 8, num_workers=1, persistent_workers=prepared)
    if prepared:
        loader = Accelerator().prepare(loader)
    others, alive = len(multiprocessing.active_children()), []

    def count(_=None):
        alive.append(len(multiprocessing.active_children()) - others)

    amp_regress.explain(loop.model, loop.step, loader, steps=2, search=False, progress=count)
    count()
    assert set(alive) == {0}


def test_workers_end_when_the_step_is_interrupted(a100):
    model = mlp()

    def step(batch):
        raise KeyboardInterrupt

    others = multiprocessing.active_children()
    with pytest.raises(KeyboardInterrupt) as caught:
        amp_regress.explain(model, step, DataLoader(range(8), num_workers=1))
    assert caught.traceback  # It keeps every frame alive.
    assert multiprocessing.active_children() == others


def test_each_pytest_cell_gets_its_own_accelerator(pytester):
    for state in accelerate_state():  # An earlier test of this process may have made one.
        state.clear()
    pytester.makepyfile("""
        import os
        import pytest
        from accelerate import Accelerator

        @pytest.mark.amp(gpus=["a100"], precisions=["fp16", "bf16"])
        def test_cell(amp):
            os.environ.setdefault("ACCELERATE_MIXED_PRECISION", amp.precision)
            assert Accelerator().mixed_precision == amp.precision
    """)
    pytester.runpytest_inprocess("-p", "amp_regress.pytest_plugin").assert_outcomes(passed=2)


def with_frozen_layer():
    frozen = nn.Linear(8, 4096).requires_grad_(False)
    return training(nn.Sequential(frozen, nn.Linear(4096, 4)), torch.bfloat16, False), frozen.weight


def test_a_frozen_weight_is_not_copied(a100):
    loop, weight = with_frozen_layer()
    with torch.profiler.profile(record_shapes=True) as profile:
        amp_regress.explain(loop.model, loop.step, labelled(), steps=2, search=False)
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert [loop.model[1].weight.nbytes] in copied
    assert [weight.nbytes] not in copied


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.mul_(0.5),
        lambda weight: torch._foreach_add_([weight], 1),
        lambda weight: torch.neg(weight[3], out=weight[5]),
        lambda weight: weight.untyped_storage().resize_(0).resize_(weight.nbytes).fill_(0),
    ],
)
def test_a_frozen_weight_that_the_step_changes_is_put_back(a100, change):
    loop, weight = with_frozen_layer()
    before = weight.clone()

    def step(batch):
        change(weight)
        return loop.step(batch)

    amp_regress.explain(loop.model, step, labelled(), steps=2, search=False)
    assert torch.equal(weight, before)


def test_a_change_to_a_frozen_weight_that_no_op_made_is_reported(a100):
    loop, weight = with_frozen_layer()
    outside = weight.data.numpy()

    def step(batch):
        outside[0, 0] = 0
        return loop.step(batch)

    with pytest.warns(RuntimeWarning, match="changed outside PyTorch's ops"):
        amp_regress.explain(loop.model, step, labelled(), steps=2, search=False)
