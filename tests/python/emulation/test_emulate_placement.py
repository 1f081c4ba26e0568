"""Where a tensor is, and what follows from that: in a checked command, and inside `emulate`."""

import copy
import io
import os
import pickle
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import amp_regress
from amp_regress import emulate
from amp_regress._emulation.context import whole_command


@pytest.fixture
def command(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with whole_command(emulate("gtx1660").gpu) as emulation:
        yield emulation


@pytest.fixture(params=["emulate", "command"])
def either(request):
    if request.param == "command":
        yield request.getfixturevalue("command")
    else:
        with emulate("gtx1660") as emulation:
            yield emulation


def on_gpu():
    return torch.ones(2, device="cuda")


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cuda(),
        lambda x: x.to(0),
        lambda x: x.to(on_gpu()),
        lambda x: x.type_as(on_gpu()),
        lambda x: x.type(on_gpu().type()),
        lambda x: x.type(torch.cuda.FloatTensor),
        lambda x: torch.cuda.FloatTensor(x.numpy()),
        lambda x: torch.as_tensor(x, device="cuda"),
        lambda x: torch.as_tensor(x.numpy(), device="cuda"),
        lambda x: on_gpu().new_tensor(x.tolist()),
        lambda x: on_gpu().copy_(x),
        lambda x: x.pin_memory().cuda(non_blocking=True),
        lambda x: reloaded(x, map_location="cuda"),
    ],
)
def test_a_tensor_is_on_the_host_until_a_move_copies_it(command, move):
    x = torch.ones(2)
    moved = move(x)
    moved += 1
    assert (x.device.type, x.tolist()) == ("cpu", [1, 1])
    assert (moved.device, moved.tolist()) == (torch.device("cuda:0"), [2, 2])


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x[1:],
        lambda x: x.data,
        lambda x: nn.Parameter(x),
        lambda x: x.half().sum(),
        lambda x: x * torch.tensor(2.0),
        lambda x: x[[0]],
        lambda x: x.max(0).indices,
        lambda x: torch.zeros_like(x).add_(on_gpu()),
        lambda x: torch.broadcast_tensors(on_gpu(), x)[1],
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse().to_dense(),
        lambda x: torch.vmap(lambda row: torch.ones((), device=row.device) * row)(x),
        lambda x: x.clone().share_memory_(),
        lambda x: x.clone().resize_(100),
        copy.deepcopy,
        lambda x: copy.deepcopy(nn.Parameter(x)),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: pickle.loads(ForkingPickler.dumps(x)),
        reloaded,
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_what_comes_from_a_tensor_is_where_that_is(command, derive, device):
    x = torch.ones(2).to(device)
    assert (derive(x).device.type, x.device.type) == (device, device)


def test_files_and_arrays_come_to_the_host_unless_told(command, tmp_path):
    safetensors.torch.save_file({"x": on_gpu()}, tmp_path / "x")
    assert safetensors.torch.load_file(tmp_path / "x")["x"].is_cpu
    assert safetensors.torch.load_file(tmp_path / "x", device="cuda")["x"].is_cuda
    assert reloaded(on_gpu(), map_location="cpu").is_cpu
    assert torch.from_numpy(np.ones(2)).is_cpu


def test_gradients_and_optimiser_state_are_with_their_weights(command):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4).cuda())
    optimizer = torch.optim.Adam(model.parameters())
    seen = []
    hidden = model[0](torch.arange(4))
    output = model[1](hidden.cuda())
    for each in output, hidden:
        each.register_hook(lambda gradient: seen.append(gradient.device.type))
    output.sum().backward()
    optimizer.step()
    optimizer.load_state_dict(reloaded(optimizer.state_dict(), map_location="cpu"))
    assert seen == ["cuda", "cpu"]
    for weight, device in zip(model.parameters(), ["cpu", "cuda", "cuda"], strict=True):
        state = optimizer.state[weight]
        assert {x.device.type for x in (weight, weight.grad, state["exp_avg"])} == {device}
        assert state["step"].is_cpu


def test_what_pytorch_makes_beside_a_gpu_tensor_is_drawn_there(either):
    host, gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    functional.fractional_max_pool2d(torch.ones(1, 4, 4, device="cuda"), 2, 2)
    assert torch.equal(torch.get_rng_state(), host)
    assert not torch.equal(torch.cuda.get_rng_state(), gpu)


def test_every_thread_has_the_same_record(command):
    tensors, seen = [torch.ones(2), on_gpu()], []

    @whole_command(command.gpu)
    def look():
        seen.extend(each.is_cuda for each in tensors)
        tensors.append(torch.ones(2).cuda())

    thread = threading.Thread(target=look)
    thread.start(), thread.join()
    assert [*seen, tensors[2].is_cuda] == [False, True, True]


def test_emulate_inside_a_command_keeps_its_own_default(command):
    with emulate("a100"):
        assert torch.ones(1).is_cuda
    assert not torch.ones(1).is_cuda


def test_the_host_computes_as_the_cpu(either):
    def total(device):
        ones = torch.ones(1, 4096, 1, device=device, dtype=torch.half)
        return torch.conv1d(ones, ones).item()

    assert (total("cpu"), total("cuda")) == (4096, 2048)
    on_host = torch.ones(2, 2, device="cpu")
    assert functional.layer_norm(on_host.bfloat16(), [2], on_host[0]).dtype == torch.bfloat16
    torch.linalg.inv(torch.eye(2, device="cpu"))
    assert either.unemulated_ops == []


def dtypes_on(device):
    x = torch.ones(2, 2, device=device)
    return (x @ x).dtype, x.half().exp().dtype


@pytest.mark.parametrize("cuda", [True, False])
@pytest.mark.parametrize("cpu", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_each_autocast_has_its_own_switch_tensors_and_policy(either, cuda, cpu, order):
    regions = torch.autocast("cuda", torch.half, cuda), torch.autocast("cpu", torch.bfloat16, cpu)
    outer, inner = regions[::order]
    with outer, inner:
        assert (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")) == (cuda, cpu)
        assert dtypes_on("cuda") == (
            (torch.half, torch.float) if cuda else (torch.float, torch.half)
        )
        assert dtypes_on("cpu") == (torch.bfloat16 if cpu else torch.float, torch.half)


def test_inside_emulate_a_tensor_without_a_device_obeys_either_autocast():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2)
    with emulate("a100"):
        with torch.autocast("cuda"), torch.autocast("cpu", enabled=False):
            assert model(x).dtype == torch.half
        with torch.autocast("cpu"):
            with torch.autocast("cuda", enabled=False):
                assert model(x).dtype == torch.float
            assert model(x).dtype == torch.bfloat16


def test_a_watched_model_is_the_gpus_even_if_it_was_sent_to_the_cpu():
    with emulate("gtx1660"):
        model = nn.Conv1d(4096, 1, 1, bias=False).to("cpu", torch.half)
        nn.init.ones_(model.weight)
        with amp_regress.watch(model):
            assert model(torch.ones(4096, 1).to("cpu", torch.half)).item() == 2048


def test_pinned_memory_is_on_the_host(either):
    pinned = torch.ones(2).pin_memory()
    assert (pinned.is_pinned(), pinned[1:].is_pinned(), pinned.is_cpu) == (True, True, True)
    assert torch.empty(2, pin_memory=True).is_pinned()
    assert not (pinned + 1).is_pinned()


def test_the_older_tensor_types(either):
    assert on_gpu().type() == "torch.cuda.FloatTensor"
    assert isinstance(on_gpu(), torch.cuda.FloatTensor)
    assert not isinstance(on_gpu().cpu(), torch.cuda.FloatTensor)
    assert on_gpu().type(torch.LongTensor).type() == "torch.LongTensor"


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("3", 1), ("0,1,-1,2", 2)])
def test_cuda_visible_devices_counts_a_commands_gpus(command, monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (torch.cuda.device_count(), torch.cuda.is_available()) == (count, count > 0)
    if count == 0:
        with pytest.raises(RuntimeError, match="No CUDA GPUs are available"):
            on_gpu()
    with emulate("a100"):
        assert torch.cuda.device_count() == 1


PROCESSES = """
import amp_regress, torch
from amp_regress._emulation.context import whole_command
from amp_regress._emulation.placement import has_computed_on_gpu

def work(rank):
    torch.cuda.set_device(rank)
    assert (torch.cuda.device_count(), torch.ones(1).to(rank).device.index) == (2, rank)

with whole_command(amp_regress.emulate("a100").gpu):
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    assert torch.cuda.device_count() == 1
    model = torch.nn.Linear(2, 2).cuda().cpu()
    model(torch.ones(2)).sum().backward()
    torch.zeros(1, device="cuda") + 1
    assert not has_computed_on_gpu()
    model.cuda()(torch.ones(2).cuda())
    assert has_computed_on_gpu()
"""


def test_spawned_processes_have_a_gpu_each_and_work_on_the_host_does_not_count():
    visible = {"CUDA_VISIBLE_DEVICES": "0"}
    subprocess.run([sys.executable, "-c", PROCESSES], env=os.environ | visible, check=True)
