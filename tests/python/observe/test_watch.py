import copy
import math
import pickle

import pytest
import torch
from loops import Cancelling, Squaring, labelled, mlp, training
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_regress


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def watched(gpu, make_model, count=4, **options):
    with amp_regress.emulate(gpu):
        loop, batches = training(make_model(), **options), labelled(count)
        with amp_regress.watch(loop.model) as watch:
            for batch in batches:
                loop.step(batch)
    return watch, loop


def place(fault):
    return fault.step, fault.phase, fault.module, fault.op


def test_names_a_running_sum_that_only_one_gpu_overflows():
    fault = watched("gtx1660", Cancelling)[0].first_fault
    assert place(fault) == (0, "forward", "conv", "aten::convolution")
    assert fault.kind == "running_sum"
    assert watched("a100", Cancelling)[0].first_fault is None


def test_a_scalers_routine_skips_are_no_fault():
    watch, loop = watched("a100", mlp, count=10, init_scale=2.0**24)
    assert loop.scaler.get_scale() < 2.0**23
    assert watch.first_fault is None
    assert watch.steps == 10


def test_the_padding_of_fused_attention_is_no_fault(request):
    """CUDA's memory-efficient kernel returns its log-sum-exp padded with infinities."""
    library = torch.library.Library("padded", "DEF")
    request.addfinalizer(library._destroy)  # Collecting it would leave dead ops in torch.ops.
    library.define("attend(Tensor x) -> (Tensor output, Tensor log_sumexp)")
    library.define("attend_backward(Tensor grad, Tensor logsumexp) -> Tensor")
    library.impl("attend", lambda x: (x.clone(), torch.tensor([0, math.inf])), "CPU")
    library.impl("attend_backward", lambda grad, _: grad * 1000, "CPU")

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            output, context.statistic = torch.ops.padded.attend(x)
            return output

        @staticmethod
        def backward(context, grad):
            return torch.ops.padded.attend_backward(grad, context.statistic)

    def build():
        model = mlp()
        model[0].register_forward_hook(lambda _, __, output: Attend.apply(output))
        return model

    watch, loop = watched("a100", build, count=10, init_scale=2.0**24)
    assert loop.scaler.get_scale() < 2.0**23
    assert watch.first_fault is None


@pytest.mark.parametrize("ending", ["logits", "loss", "clamped"])
def test_an_overflow_is_swallowed_only_if_its_nans_are(ending):
    with amp_regress.emulate("a100"), amp_regress.watch(nn.Identity()) as watch:
        x = torch.full((1, 1, 4, 8), 300.0).half() * 300
        x = x * x.float().square().mean(-1, keepdim=True).rsqrt()
        x = nn.functional.scaled_dot_product_attention(x, x, x)
        x = {"logits": x.clone, "loss": x.mean, "clamped": x.nan_to_num}[ending]()
    assert watch.first_fault.op == "aten::mul"
    assert watch.first_fault.swallowed == (ending == "clamped")


def test_headroom_is_the_distance_from_the_limit():
    model = nn.Sequential(nn.Identity(), nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[1].weight, 64)
    with amp_regress.emulate("a100"), amp_regress.watch(model) as watch, torch.autocast("cuda"):
        model(torch.full((1, 1), 128.0))
    assert watch.headroom.bits == pytest.approx(math.log2(65504 / 8192))
    assert watch.headroom.closest[0].module == "1"


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("fused", [True, False])
def test_counts_the_optimisers_steps(scaled, fused):
    with amp_regress.emulate("a100"):
        model = Squaring(gain=1).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        loop = training(model, scaled=scaled, optimizer=optimizer)
        with amp_regress.watch(model) as watch:
            for batch in labelled(3) + labelled(1, size=1000):
                loop.step(batch)
    assert place(watch.first_fault) == (3, "forward", "square", "aten::mul")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_ties_a_backward_op_to_its_module(reentrant):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False), nn.Tanh())
    nn.init.constant_(model[1].weight, 1000)
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
    x = torch.ones(1, 2, requires_grad=True)
    with amp_regress.emulate("a100"), amp_regress.watch(model) as watch:
        with torch.autocast("cuda"):
            y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        (100 * y.float().sum()).backward()
    assert place(watch.first_fault) == (0, "backward", "1", "aten::mm")


def test_an_exception_in_forward_leaves_the_module_paths_right():
    model = nn.ModuleDict({"first": nn.Sequential(nn.Linear(3, 3))})
    with amp_regress.watch(model) as watch:
        with pytest.raises(RuntimeError, match="shapes"):
            model["first"](torch.ones(1, 2))
        (torch.full((1,), 300.0, dtype=torch.float16) * 300).sum().item()
    assert (watch.first_fault.module, watch.first_fault.op) == ("", "aten::mul")


def test_changes_no_bit_and_leaves_nothing_behind():
    torch.manual_seed(1)
    _, with_watch = watched("a100", mlp)
    torch.manual_seed(1)
    with amp_regress.emulate("a100"):
        loop, batches = training(mlp()), labelled()
        before = dict(vars(torch.amp.GradScaler))
        with pytest.raises(KeyError), amp_regress.watch(loop.model):
            raise KeyError
        assert dict(vars(torch.amp.GradScaler)) == before
        for batch in batches:
            loop.step(batch)
    assert all(map(torch.equal, loop.model.parameters(), with_watch.model.parameters()))
    assert not nn.modules.module._global_forward_hooks


def test_a_watched_model_can_be_copied_and_pickled():
    model = mlp()
    with amp_regress.watch(model):
        assert len(pickle.loads(pickle.dumps(copy.deepcopy(model)))) == 3


def test_bad_calls_name_the_cause():
    with pytest.raises(TypeError, match="Module, not str"):
        amp_regress.watch("model")
    with pytest.raises(RuntimeError, match="with amp_regress"):
        _ = amp_regress.watch(mlp()).first_fault


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, lowest: torch.where(x > 0, x, torch.full((), lowest, device="cuda")),
        lambda x, lowest: x.maximum(torch.full((), lowest, device="cuda").bfloat16()),
    ],
)
def test_a_mask_of_fp32s_lowest_value_is_no_fault_in_bf16(masked):
    with amp_regress.emulate("a100"), amp_regress.watch(nn.Identity()) as watch:
        scores = torch.tensor([1.0, -1.0], device="cuda", dtype=torch.bfloat16)
        assert masked(scores, torch.finfo(torch.float).min).softmax(0).isfinite().all()
    assert watch.first_fault is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cast_that_overflows_is_seen_in_inference(mode):
    with amp_regress.emulate("a100"), amp_regress.watch(nn.Identity()) as watch, mode():
        assert torch.full((4,), 1e5, device="cuda").half().tanh().isfinite().all()
    assert (watch.first_fault.kind, watch.first_fault.op) == ("overflow", "aten::_to_copy")
