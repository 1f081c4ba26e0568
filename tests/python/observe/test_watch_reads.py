"""The way that `watch` takes on a real GPU, here with the CPU's tensors in place of a device's."""

import functools

import pytest
import torch
from loops import Squaring, labelled, mlp, training
from reported_loops import BF16, REPORTS
from sound_loops import SOUND
from torch import nn

import amp_regress
from amp_regress._core import diagnosis


@pytest.fixture(autouse=True)
def _on_an_a100():
    with amp_regress.emulate("a100"):
        yield


def watched(build, as_gpu, steps=5, each_op=False):
    torch.manual_seed(0)
    model, step, batches = build()
    with pytest.MonkeyPatch.context() as patch:
        options = functools.partial(diagnosis.WatchOptions, defers_cpu=as_gpu)
        patch.setattr(diagnosis, "WatchOptions", options)
        with amp_regress.watch(model, each_op=each_op) as watch:
            for batch in batches[:steps]:
                step(batch)
    return watch


def classifier(model, **options):
    return model, training(model, **options).step, labelled(5)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.stem, self.function = nn.Linear(8, 4), function

    def forward(self, x):
        return self.function(self.stem(x))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_one_transfer_a_step_and_no_other_read(dtype):
    def reads(run):
        with torch.profiler.profile() as profile:
            result = run()
        return result, sum(each.name == "aten::_local_scalar_dense" for each in profile.events())

    def unwatched():
        torch.manual_seed(0)
        _, step, batches = SOUND["lora"](dtype)
        for batch in batches[:5]:
            step(batch)

    watch, watched_reads = reads(lambda: watched(lambda: SOUND["lora"](dtype), True))
    assert watch._core.transfers() == 5
    # The loss scale is the one other value that it asks for.
    assert watched_reads - reads(unwatched)[1] <= (0 if dtype == BF16 else 2 * 5)


@pytest.mark.parametrize("name", REPORTS)
def test_the_same_findings(name):
    found = [watched(lambda: REPORTS[name][0](False), as_gpu, 2) for as_gpu in (False, True)]
    assert found[0].findings
    assert str(found[0].findings) == str(found[1].findings)


@pytest.mark.parametrize(
    ("build", "has_fault"),
    [
        (lambda: classifier(Squaring()), True),
        (lambda: classifier(Applying(lambda x: x * 1e-3 * 6e4 * 1e-2), init_scale=1), False),
        (lambda: classifier(Applying(lambda x: (x * 1e3 * 1e3).tanh())), True),
        (lambda: classifier(Applying(lambda x: x.sqrt())), True),
        (lambda: classifier(Applying(lambda x: (x * 0 + x / 1e7) * 6e4 * 6e4), scaled=False), True),
        (lambda: classifier(mlp(), init_scale=2.0**22), False),
        (lambda: classifier(Applying(lambda x: x + (x.detach() / 0).where(x > 9, 0))), False),
        (
            lambda: classifier(Applying(lambda x: x + x.masked_fill(x < -1, -torch.inf).exp())),
            False,
        ),
    ],
    ids=["overflow", "large", "hidden", "NaN", "backward", "skipped", "discarded", "mask"],
)
def test_the_same_fault(build, has_fault):
    def place(watch):
        fault = watch.first_fault
        return fault and (fault.step, fault.phase, fault.module, fault.op, fault.line, fault.kind)

    exact, postponed = (watched(build, as_gpu) for as_gpu in (False, True))
    assert (place(exact) is not None) == has_fault
    assert place(postponed) == place(exact)
    assert postponed.headroom.underflow_share == exact.headroom.underflow_share


@pytest.mark.parametrize("gain", [1, 1e6], ids=["sound", "hidden overflow"])
def test_the_same_share_of_gradients_underflows(gain):
    def build():
        return classifier(Applying(lambda x: x * 1e-6 + (x.detach() * gain).tanh()), init_scale=1)

    exact, postponed = (watched(build, as_gpu) for as_gpu in (False, True))
    assert (exact.first_fault is not None) == (gain > 1)
    assert postponed.headroom.underflow_share == exact.headroom.underflow_share > 0


def test_the_same_headroom():
    exact, postponed = (watched(lambda: classifier(mlp()), as_gpu) for as_gpu in (False, True))
    assert str(postponed.headroom) == str(exact.headroom)


def test_only_a_watch_that_waits_for_each_op_knows_what_fp32_gives():
    assert watched(lambda: classifier(Squaring()), True).first_fault.reference is None
    assert watched(lambda: classifier(Squaring()), True, each_op=True).first_fault.reference > 65504
