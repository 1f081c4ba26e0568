"""Which code counts as compiled, and where its faults are said to be."""

import linecache

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_regress import emulate, watch


def magnitude(x):
    return (x * x).sqrt()


def large(*shape):
    return torch.full(shape or (2, 4), 300.0, device="cuda", dtype=torch.float16)


def is_fused(function):
    with emulate("a100"):
        return bool(function(large()).isfinite().all())


def text_of(fault):
    return linecache.getline(fault.file, fault.line).strip()


def test_dynamo_compiles_again_afterwards():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    zero = torch.zeros(())
    assert compiled(zero) == 1
    with emulate("a100"):
        assert compiled(zero) == 0
    assert compiled(zero) == 1


def test_products_have_the_gpus_arithmetic():
    with emulate("gtx1660"):
        model = nn.Conv2d(64, 4, 3).cuda().half()
        x = torch.randn(1, 64, 5, 5, device="cuda").half()
        assert torch.equal(torch.compile(model, fullgraph=True)(x), model(x))


@pytest.mark.parametrize(
    ("settings", "fuses"),
    [
        ({}, True),
        ({"mode": "reduce-overhead"}, True),
        ({"fullgraph": True}, True),
        ({"backend": "eager"}, False),
        ({"backend": "aot_eager"}, False),
        ({"disable": True}, False),
        ({"options": {"emulate_precision_casts": True}}, False),
        ({"options": {"triton.codegen_upcast_to_fp32": False}}, False),
    ],
    ids=str,
)
def test_the_arguments_of_compile_count(settings, fuses):
    assert is_fused(torch.compile(magnitude, **settings)) == fuses


@pytest.mark.parametrize(
    "switch",
    [
        lambda: torch._inductor.config.patch(emulate_precision_casts=True),
        lambda: torch._dynamo.config.patch(disable=True),
        lambda: torch.compiler.set_stance("force_eager"),
    ],
)
def test_global_switches_count(switch):
    compiled = torch.compile(magnitude)
    with switch():
        assert not is_fused(compiled)
    assert is_fused(compiled)


def test_a_compiled_function_is_inlined_into_another():
    square = torch.compile(lambda x: x * x)
    assert is_fused(torch.compile(lambda x: square(x).sqrt()))
    assert not is_fused(lambda x: torch.compile(torch.sqrt)(square(x)))


def test_inference_mode_changes_nothing():
    def attend(x):
        x = nn.functional.layer_norm((x * x).to(torch.float32), (8,)).half()
        return nn.functional.scaled_dot_product_attention(x, x, x).softmax(-1)

    with emulate("a100"):
        x = large(1, 2, 4, 8) * torch.randn(1, 2, 4, 8, device="cuda").half()
        with torch.inference_mode():
            result = torch.compile(attend)(x)
        assert result.isfinite().all()
        assert torch.equal(result, torch.compile(attend)(x))


def test_eager_code_follows_an_exception():
    def fails(x):
        x.mul_(2)
        raise KeyError

    with emulate("a100"):
        x = large()
        with pytest.raises(KeyError):
            torch.compile(fails)(x)
        assert x[0, 0] == 600
        assert magnitude(x).isinf().all()


def test_python_reads_what_was_changed_in_place():
    with emulate("a100"):
        assert torch.compile(lambda x: x.add_(1).tolist())(large(2)) == [301, 301]


def test_a_tensor_that_is_kept_and_changed_later_keeps_that_change():
    kept = []
    keep, read = torch.compile(lambda x: kept.append(x * 2)), torch.compile(lambda x: x + 1)
    with emulate("a100"):
        keep(large())
        assert read(kept[0].zero_()).eq(1).all()


def test_slices_of_one_buffer_are_changed_side_by_side():
    def swap_squares(first, second):
        first.mul_(first).div_(second)
        second.add_(first)

    with emulate("a100"):
        flat = large(8)
        torch.compile(swap_squares)(flat[:3], flat[3:6])
    assert flat.tolist() == [300] * 3 + [600] * 3 + [300] * 2


def test_a_change_is_kept_when_another_operand_reaches_beyond_it():
    def change(flat):
        flat[:4].mul_(2)
        flat[:2].add_(flat[3:5])

    with emulate("a100"):
        flat = large(5)
        torch.compile(change)(flat)
    assert flat.tolist() == [1200, 900, 600, 600, 300]


def test_attention_on_the_host_is_fused_too():
    with emulate("a100"):
        x = large(1, 2, 4, 8).cpu()
        assert torch.compile(lambda x: (x @ x.mT / 2.0).softmax(-1) @ x)(x).eq(300).all()


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("checkpoint_is_inside", [False, True])
def test_a_checkpoint_is_computed_again_in_the_same_way(is_reentrant, checkpoint_is_inside):
    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=is_reentrant)

    if checkpoint_is_inside:
        function = torch.compile(checkpointed(magnitude))
    else:
        function = checkpointed(torch.compile(magnitude))
    with emulate("a100"), watch(nn.Module()) as seen:
        x = large().requires_grad_()
        function(x).float().sum().backward()
    assert seen.first_fault is None
    assert x.grad.eq(1).all()


class Square(nn.Module):
    def forward(self, x):
        return x * x


@pytest.mark.parametrize("last", [nn.Identity, lambda: nn.Linear(4, 4)], ids=["result", "product"])
def test_an_overflow_has_the_line_and_the_module_that_computed_it(last):
    with emulate("a100"):
        model = nn.Sequential(nn.ReLU(), Square(), last()).cuda().half()
        with watch(model) as seen:
            torch.compile(model)(large())
    fault = seen.first_fault
    assert (fault.module, fault.phase, text_of(fault)) == ("1", "forward", "return x * x")


def test_scores_that_are_not_fused_overflow_in_their_product():
    def attend(x):
        scores = x @ x.mT
        return scores.div(2).tril().softmax(-1) @ x

    with emulate("a100"), watch(nn.Module()) as seen:
        torch.compile(attend)(large(1, 2, 4, 8))
    assert (seen.first_fault.op, text_of(seen.first_fault)) == ("aten::bmm", "scores = x @ x.mT")


def test_a_gradient_that_overflows_is_seen_in_the_backward_pass():
    with emulate("a100"):
        model = nn.Linear(4, 4).cuda().half()
        with watch(model) as seen:
            torch.compile(lambda x: (model(x).float() * 1e5).sum())(large() / 300).backward()
    assert seen.first_fault.phase == "backward"
    assert model.weight.grad.isinf().all()
