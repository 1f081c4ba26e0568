"""How the emulated GPU presents itself."""

import copy
import io

import pytest
import torch
from torch import zeros
from torch.cuda import get_device_properties, is_available
from torch.utils.data import DataLoader, TensorDataset

import amp_regress
from amp_regress import emulate

GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def _emulated():
    with emulate("gtx1660"):
        yield


def test_the_device_answers_as_the_card_does():
    assert is_available()
    assert torch.cuda.device_count() == 1
    assert torch.cuda.get_device_name(0) == "NVIDIA GeForce GTX 1660 Ti"
    assert torch.cuda.get_device_capability("cuda") == (7, 5)
    assert get_device_properties(GPU).major == 7
    assert torch.cuda.is_bf16_supported()
    assert not torch.cuda.is_bf16_supported(including_emulation=False)
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert amp_regress.current_emulation().gpu.id == "emu_gtx1660"
    with emulate("h100"):
        assert torch.cuda.get_device_capability() == (9, 0)
        assert torch.cuda.is_tf32_supported()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).cuda(0, non_blocking=True),
        lambda: torch.ones(2).pin_memory().to("cuda", non_blocking=True),
        lambda: torch.ones(2).cpu().to(0),
        lambda: torch.ones(2).cpu().to(GPU, torch.float32, False, True),
        lambda: torch.ones(2).cpu().to(device="cuda:0"),
        lambda: torch.ones(2).cpu().to(torch.ones(1).cuda()),
        lambda: torch.ones(2).type("torch.cuda.FloatTensor"),
        lambda: torch.ones(2).type(torch.cuda.FloatTensor),
        lambda: torch.cuda.FloatTensor([1, 1]),
        lambda: zeros(2, device="cuda") + 1,
        lambda: torch.tensor([1.0, 1.0], device=GPU),
        lambda: torch.as_tensor(torch.ones(2).cpu(), device=torch.cuda.current_device()),
        lambda: torch.ones(2, device=torch.ones(1).cuda().device),
        lambda: torch.ones(1).cpu().new_ones(2, device="cuda"),
        lambda: copy.deepcopy(torch.ones(2).cuda()),
    ],
)
def test_every_way_onto_the_gpu(make):
    tensor = make()
    assert (tensor.is_cuda, tensor.is_cpu, tensor.device) == (True, False, GPU)
    assert tensor.get_device() == 0
    assert tensor.cuda() is tensor
    assert tensor.tolist() == [1, 1]


def test_cuda_as_the_default_device():
    with torch.device("cuda"):
        assert torch.nn.Linear(2, 2).weight.device == GPU


def test_moving_to_the_cpu_copies():
    weights = torch.ones(2, device="cuda")
    best = weights.cpu()
    weights += 1
    assert best.numpy().tolist() == [1, 1]
    assert best.cpu() is best
    assert not (best * 2).is_cuda
    assert torch.cat([best, torch.ones(1, device="cpu")]).device.type == "cpu"
    assert best.half().cuda().is_cuda


def test_modules_move_and_keep_their_parameters():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    weight = model[0].weight
    for move, device in [(model.cpu, "cpu"), (model.cuda, "cuda"), (lambda: model.to(GPU), "cuda")]:
        move()
        assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
        assert model[0].weight is weight
    assert torch.nn.DataParallel(model)(torch.randn(3, 2)).is_cuda


def test_pytorchs_own_uses_of_the_host():
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2).cuda(), [3, 2])
    assert (packed.data.is_cuda, packed.batch_sizes.is_cuda) == (True, False)
    x = torch.ones(2, device="cuda", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = (x * x).sum()
    loss.backward()
    assert x.grad.tolist() == [2, 2]


def test_a_file_loads_onto_the_gpu():
    file = io.BytesIO()
    torch.save({"x": torch.ones(2).cuda()}, file)
    file.seek(0)
    assert torch.load(file, map_location="cuda")["x"].is_cuda


def test_random_state_is_saved_and_restored():
    torch.cuda.manual_seed_all(3)
    state = torch.cuda.get_rng_state_all()
    first = torch.rand(3, device="cuda")
    torch.cuda.set_rng_state_all(state)
    with torch.random.fork_rng():
        torch.rand(3, device="cuda")
    assert torch.equal(torch.rand(3, device="cuda"), first)
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert torch.equal(torch.rand(3, device="cuda", generator=generator), first)


def test_housekeeping_calls_do_no_harm():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    torch.cuda.set_device(0)
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("x"):
        torch.ones(1).record_stream(torch.cuda.current_stream())
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.empty_cache()
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
    assert torch.cuda.max_memory_allocated() == 0


def test_streams_and_events_of_any_accelerator():
    stream, start, end = torch.Stream(), torch.Event(enable_timing=True), torch.cuda.Event()
    start.record(stream)
    with stream:
        assert start.elapsed_time(stream.record_event(end)) > 0
    assert stream.device == GPU
    assert stream != torch.cuda.current_stream()
    assert all(isinstance(torch.cuda.Stream(), kind) for kind in (torch.cuda.Stream, torch.Stream))
    assert isinstance(end, torch.cuda.Event)
    assert torch.Stream("cpu").device.type == "cpu"
    assert get_device_properties(0).clock_rate == 1_770_000


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_that_pins_its_batches(workers):
    data = TensorDataset(torch.arange(4))
    loader = DataLoader(data, 2, shuffle=True, num_workers=workers, pin_memory=True)
    assert sorted(torch.cat([batch.cuda() for (batch,) in loader]).tolist()) == [0, 1, 2, 3]


def test_there_is_one_gpu():
    with pytest.raises(amp_regress.UnsupportedError, match="no cuda:1"):
        torch.ones(1).to("cuda:1")
