"""Tensor subclasses, dispatch modes and tracing, inside `emulate` and `watch`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from amp_regress import _core, emulate, watch

# On this card a convolution sums in fp16, so only the emulated one overflows.
SUMS_IN_FP16 = "gtx1660"


def cancelling_convolution():
    image = torch.full((1, 4, 3, 3), 100, dtype=torch.half)
    weight = torch.tensor([100, 100, -100, -100], dtype=torch.half).view(1, 4, 1, 1)
    return image, weight.repeat(1, 1, 3, 3)


def test_the_tensors_inside_a_subclass_are_emulated_and_watched():
    image, weight = cancelling_convolution()
    assert F.conv2d(image.float(), weight.float()) == 0
    with emulate(SUMS_IN_FP16), watch(nn.Module()) as seen:
        output = F.conv2d(TwoTensor(image, image / 100), weight)
    assert (output.a.item(), output.b.isfinite().item()) == (torch.inf, True)
    assert seen.first_fault.op == "aten::convolution"


def test_a_subclass_has_both_passes():
    with emulate("a100"):
        layer, x = nn.Linear(4, 4).cuda(), torch.randn(2, 4, device="cuda")
        (expected,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
        (pair,) = torch.autograd.grad(layer(TwoTensor(x, -x)).square().sum(), layer.weight)
        assert pair.device == x.device
    assert torch.equal(pair.a, expected)


def test_a_mode_sees_an_op_that_is_still_emulated():
    image, weight = cancelling_convolution()
    with emulate(SUMS_IN_FP16), FlopCounterMode(display=False) as counter:
        output = F.conv2d(image, weight)
    assert (counter.get_total_flops(), output.item()) == (72, torch.inf)


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: make_fx(model)(x),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    ],
    ids=["make_fx", "export", "strict export"],
)
def test_a_traced_graph_computes_what_the_model_does(trace):
    with emulate("a100"):
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda().half()
        example, other = torch.randn(2, 4, 8, device="cuda").half()
        assert torch.equal(trace(model, example)(other), model(other))


def test_selective_checkpointing_changes_no_gradient():
    contexts = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    with emulate("a100"), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)).cuda()
        x = torch.randn(4, 8, device="cuda")
        outputs = [
            model(x),
            checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts),
        ]
        gradients = [torch.autograd.grad(each.sum(), model[0].weight)[0] for each in outputs]
    assert torch.equal(*gradients)


def test_a_digest_covers_every_tensor_inside_a_subclass():
    def digest(a, b):
        return _core.checks.digest_of({"weight": TwoTensor(torch.tensor([a]), torch.tensor([b]))})

    assert digest(1.0, 2.0) == digest(1.0, 2.0)
    assert len({digest(1.0, 2.0), digest(1.0, 3.0), digest(0.0, 2.0)}) == 3
