"""Transformers' models, and loops of other shapes."""

import pytest
import torch
from torch import nn
from traced_runs import diff_of, trace_of


def pair(loop, first, second):
    return diff_of(trace_of(loop, **first), trace_of(loop, **first | second))


def fine_tune(attention="eager", packs=False, checkpoints=False, rate=1e-3, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, use_cache=False, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    if checkpoints:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.cuda().train().parameters())
    for step in range(2):
        optimizer.param_groups[0]["lr"] = rate * step  # A warm-up.
        words = torch.randint(64, (4, 12)).cuda()
        positions = (torch.arange(12) - torch.tensor([[0], [2], [5], [8]])).cuda()
        batch = {"input_ids": words, "labels": words.masked_fill(positions <= 0, -100)}
        batch["position_ids"] = positions.clamp_min(0)
        if packs:
            batch = {name: each[positions >= 0][None] for name, each in batch.items()}
        else:
            batch["attention_mask"] = (positions >= 0).long()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize("change", [{"attention": "sdpa"}, {"attention": "sdpa", "packs": True}])
def test_left_padding_with_another_backend_and_packing(change):
    answer = pair(fine_tune, {}, change)
    assert (answer.verdict, answer.compared_steps) == ("rounding", 2)
    assert bool(answer.not_compared) == ("packs" in change)


def test_dropout_inside_fused_attention():
    common = {"attention": "sdpa", "attention_dropout": 0.1}
    assert pair(fine_tune, common, {"checkpoints": True}).verdict == "identical"
    common |= {"hidden_act": "gelu", "initializer_range": 0.2}
    first = pair(fine_tune, common, {"hidden_act": "gelu_new"}).first
    assert (first.kind, first.module) == ("output", "model.layers.0.mlp.act_fn")


def test_a_change_is_found_under_packing():
    answer = pair(fine_tune, {}, {"packs": True, "rms_norm_eps": 1e-5})
    assert (answer.verdict, answer.first.step) == ("different", 0)


def test_weights_that_are_updated_by_hand():
    def loop(dtype=torch.bfloat16, rate=0.1):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).cuda()
        for x in torch.randn(3, 8, 16).cuda():
            with torch.autocast("cuda", dtype):
                (model(x) - x).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= rate * weight.grad
            model.zero_grad()

    assert pair(loop, {}, {"dtype": torch.float16}).verdict == "rounding"
    first = pair(loop, {}, {"dtype": torch.float16, "rate": 0.12}).first
    assert (first.step, first.kind) == (0, "update")


def test_two_models_with_an_optimiser_each():
    def loop(dtype=torch.bfloat16, slope=0.2):
        torch.manual_seed(0)
        maker = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16)).cuda()
        critic = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(slope), nn.Linear(32, 1)).cuda()
        optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, maker)]
        for real, noise in zip(torch.randn(3, 32, 16), torch.randn(3, 32, 8), strict=True):
            for sign, optimizer in zip((1, -1), optimizers, strict=True):
                optimizer.zero_grad()
                with torch.autocast("cuda", dtype):
                    gap = critic(maker(noise.cuda())) - critic(real.cuda())
                (sign * gap.float().mean()).backward()
                optimizer.step()

    assert pair(loop, {}, {"dtype": torch.float16}).verdict == "rounding"
    assert pair(loop, {}, {"dtype": torch.float16, "slope": 0.201}).first.module == "critic.1"


def test_an_evaluation_and_batch_norms_statistics():
    def loop(evaluates=True, momentum=0.1, switches_mode=True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16, momentum=momentum)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.randn(3, 8, 16).cuda():
            with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
                if evaluates:
                    model.train(not switches_mode)(x)
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                model.train()(x).sin().mean().backward()
            optimizer.step()

    answer = pair(loop, {}, {"evaluates": False})
    assert answer.verdict == "identical"
    assert "A's outputs in evaluation that have no partner" in answer.not_compared[0]
    first = pair(loop, {"evaluates": False}, {"momentum": 0.11}).first
    assert (first.step, first.kind, first.module) == (1, "buffer", "1")
    assert pair(loop, {}, {"switches_mode": False}).first.module == "1"


def test_a_shift_under_micro_batches_and_an_op_in_place_under_compile():
    class Residual(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.first, self.act, self.last = nn.Linear(16, 16), nn.ReLU(True), nn.Linear(16, 16)
            if shift:
                self.last.register_forward_hook(lambda *call: call[2].roll(shift, 1))

        def forward(self, x):
            hidden = self.act(self.first(x).add_(x))
            return (self.last(hidden) + hidden).tanh()

    def loop(shift=0, parts=1, compiles=False):
        torch.manual_seed(0)
        model = Residual(shift).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.randn(4, 8, 16).cuda().chunk(parts):
            with torch.autocast("cuda", torch.bfloat16):
                output = (torch.compile(model) if compiles else model)(x)
            output.float().square().sum().backward()
        optimizer.step()

    assert not [x for x in pair(loop, {}, {"compiles": True}).notes if "differs" in x]
    first = pair(loop, {}, {"shift": 1, "parts": 2, "compiles": True}).first
    assert (first.module, first.op) == ("last", "aten::roll")


def stack_of_relus(dtype, after_middle=None, after_last=None, parts=1, compiles=False):
    torch.manual_seed(0)
    model = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(64, 64), nn.ReLU()))).cuda()[
        :-1
    ]
    for layer, change in ((model[2], after_middle), (model[6], after_last)):
        if change is not None:
            forward = layer.forward
            layer.forward = lambda x, change=change, forward=forward: change(forward(x))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in zip(*(each.chunk(parts) for each in torch.randn(2, 8, 8, 64).cuda()), strict=True):
        with torch.autocast("cuda", dtype):
            output = (torch.compile(model) if compiles else model)(x)
        (output.float() - y).square().sum().backward()
    optimizer.step()


def test_a_wrong_backward_factor_shows_under_other_relu_masks():
    def off_by_2_percent(x):
        x.register_hook(lambda gradient: gradient * 1.02)
        return x

    bf16, fp16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
    assert pair(stack_of_relus, bf16, fp16).verdict == "rounding"
    first = pair(stack_of_relus, bf16, fp16 | {"after_middle": off_by_2_percent}).first
    assert (first.phase, first.module, round(first.error, 2)) == ("backward", "2", 0.02)


def test_a_change_in_the_last_layer_under_micro_batches_or_compile():
    bf16 = {"dtype": torch.bfloat16}
    shifted = {"after_last": lambda x: x.roll(1, 1), "parts": 2}
    assert pair(stack_of_relus, bf16, shifted).first.op == "aten::roll"
    same = {"after_last": torch.tanh}
    assert pair(stack_of_relus, bf16 | same, {"compiles": True}).verdict != "different"
    scaled = {"after_middle": lambda x: x * 1.002, "compiles": True}
    assert pair(stack_of_relus, bf16, scaled).first.module == "2"
