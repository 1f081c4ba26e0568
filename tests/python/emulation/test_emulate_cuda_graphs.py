"""A captured CUDA graph runs the same ops on the same memory."""

import copy
import linecache

import pytest
import torch
from torch import nn

from amp_regress import emulate, watch


@pytest.fixture(autouse=True)
def _on_a_gpu():
    with emulate("a100"):
        yield


def test_a_capture_changes_nothing_and_a_replay_reads_the_memory_as_it_is():
    x, count, factor = torch.ones(3, device="cuda"), torch.zeros((), device="cuda"), 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        count += 1
        y = (x * factor)[1:].exp2()
    assert not torch.cuda.is_current_stream_capturing()
    assert count == 0
    x.fill_(2)
    factor = 5  # Python does not run again.
    graph.replay()
    graph.replay()
    assert (count.item(), y.tolist()) == (2, [16, 16])


def test_each_replay_draws_what_eager_code_would():
    torch.manual_seed(0)
    wanted = [torch.randn(4, device="cuda") for _ in range(2)]
    torch.manual_seed(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        noise = torch.randn(4, device="cuda")
    for each in wanted:
        graph.replay()
        assert torch.equal(noise, each)


def test_a_capture_cannot_wait_for_the_gpu():
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.item()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_whole_training_step_replays_bit_for_bit(is_compiled):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 1)).cuda()
    batches = torch.randn(4, 16, 8, device="cuda")

    def trainer(model):
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        forward = torch.compile(model) if is_compiled else model

        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                loss = (forward(x) * 3).square().float().mean()
            loss.backward()
            optimizer.step()

        step(batches[0])
        return step

    second = copy.deepcopy(first)
    eager, captured = trainer(first), trainer(second)
    graph, static = torch.cuda.CUDAGraph(), batches[0].clone()
    with torch.cuda.graph(graph):
        captured(static)
    for batch in batches[1:]:
        eager(batch)
        static.copy_(batch)
        graph.replay()
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_fault_in_a_replay_has_its_step_line_and_module():
    class Square(nn.Module):
        def forward(self, x):
            return x * x

    model = nn.Sequential(nn.Linear(4, 4), Square()).cuda().half()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    graph, static = torch.cuda.CUDAGraph(), torch.ones(2, 4, device="cuda").half()
    with watch(model) as seen:
        with torch.cuda.graph(graph):
            model(static).float().mean().backward()
            optimizer.step()
        graph.replay()
        static.fill_(20000)
        graph.replay()
    fault = seen.first_fault
    assert (fault.step, fault.module) == (2, "1")
    assert linecache.getline(fault.file, fault.line).strip() == "return x * x"
