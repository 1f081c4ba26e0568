import copy
import json
import random

import numpy as np
import pytest
import torch
from loops import Cancelling, Squaring, labelled, mlp, training
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import amp_regress


@pytest.fixture(autouse=True)
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


def kinds(answer):
    return [fix.kind for fix in answer.fixes]


def fix_of(answer, kind):
    return answer.fixes[kinds(answer).index(kind)]


def test_a_running_sum_and_its_cures(tmp_path):
    loop, trials = training(Cancelling()), []
    answer = amp_regress.explain(
        loop.model, loop.step, labelled(), gpu="gtx1660", out=tmp_path, progress=trials.append
    )
    assert (answer.outcome, answer.cause) == ("nonfinite_loss", "running_sum_overflow")
    assert (answer.first_fault.module, answer.first_fault.op) == ("conv", "aten::convolution")
    assert fix_of(answer, "fp32_modules").modules == ["conv"]
    assert "other_gpu" in kinds(answer)
    assert "emulated" in str(answer)
    assert trials
    assert not any("bf16" in trial for trial in trials)  # This card has none.
    written = json.loads((tmp_path / "explain.json").read_text())
    assert written["id"] == "cancelling/emu_gtx1660/fp16/none/dynamic"
    assert written["first_fault"]["module"] == "conv"


def test_the_place_the_cause_and_each_fix_are_said_ahead_of_the_other_trials(capsys):
    loop = training(Squaring(), init_scale=64)
    answer = amp_regress.explain(loop.model, loop.step, labelled(), progress=True)
    said = capsys.readouterr().err
    news = ["overflow", "the cause is", "a fix is verified", "use bf16"]
    assert sorted(news, key=said.index) == news
    assert [said.count(f"{fix.change}.") for fix in answer.fixes] == [1] * len(answer.fixes)
    # The first run has shown that fp32 holds the value, and it failed in its first step.
    assert "fp32 control" not in said
    assert {fix.verified_steps for fix in answer.fixes} == {4}


class Checkpointed(Squaring):
    def forward(self, x):
        return self.head(checkpoint(self.block, x, use_reentrant=False))


@pytest.mark.parametrize("kind", [Squaring, Checkpointed])
def test_the_printed_lines_cure_the_model(kind):
    loop, batches = training(kind()), labelled()
    answer = amp_regress.explain(loop.model, loop.step, batches)
    assert answer.cause == "result_too_large"
    fix = fix_of(answer, "fp32_modules")
    assert fix.modules == ["square"]
    exec(fix.pytorch, {"model": loop.model, "amp_regress": amp_regress})
    assert amp_regress.explain(loop.model, loop.step, batches).cause == "none"


def test_routine_skips_in_a_short_steep_run_are_healthy():
    model = mlp().cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    loop = training(model, optimizer=optimizer, init_scale=2.0**24)
    answer = amp_regress.explain(model, loop.step, labelled(1))
    assert (answer.outcome, answer.first_fault, answer.fixes) == ("healthy", None, [])
    assert 0 < answer.headroom.bits < 16


def test_adds_a_scaler_to_a_loop_that_accumulates_and_clips():
    model = mlp().cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-14)
    norms = []

    def step(micro_batches):
        for x, y in micro_batches:
            with torch.autocast("cuda"):
                loss = functional.cross_entropy(model(x), y) * 1e-7
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norms.append(loss.item())
        return loss.item()

    answer = amp_regress.explain(model, step, [labelled(2)])
    assert answer.cause == "scale_too_low"
    assert kinds(answer)[:2] == ["dynamic_scaler", "fixed_scale"]
    assert norms == []


def test_a_fixed_scale_that_the_loop_applies_itself():
    model = mlp().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / 2**22)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(x), y)
        (loss * 2**22).backward()
        optimizer.step()

    answer = amp_regress.explain(model, step, labelled(), loss_scale=2**22)
    assert (answer.cause, answer.first_fault.phase) == ("scale_too_high", "backward")
    assert "dynamic_scaler" in kinds(answer)
    assert max(fix_of(answer, "fixed_scale").loss_scales) < 2**22


@pytest.mark.parametrize("one_scaler", [True, False])
def test_a_loss_that_is_scaled_twice(one_scaler):
    model = mlp().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler()
    frameworks = scaler if one_scaler else torch.amp.GradScaler()

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(x), y)
        frameworks.scale(scaler.scale(loss) / 1).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    answer = amp_regress.explain(model, step, labelled(), steps=30)
    assert answer.cause == "scaled_twice"
    assert kinds(answer)[0] == "single_scaler"


def test_an_overflow_that_nothing_uses_does_not_hide_a_loss_that_is_scaled_twice():
    class Logging(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            self.statistic = output.detach() * 1e3 * 1e3
            return output

    model = nn.Sequential(Logging(8, 4)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler, frameworks = torch.amp.GradScaler(), torch.amp.GradScaler()

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(x), y)
        frameworks.scale(scaler.scale(loss)).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    assert amp_regress.explain(model, step, labelled(), search=False).cause == "scaled_twice"


def test_a_model_that_casts_by_itself():
    model = Squaring().cuda().half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x.half()).float(), y)
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    answer = amp_regress.explain(model, step, labelled())
    assert (answer.cause, answer.first_fault.module) == ("result_too_large", "square")
    assert {"fp32_modules", "bf16"} <= set(kinds(answer))
    assert model.head.weight.dtype == torch.float16


def test_an_error_in_the_step_is_an_outcome():
    loop = training(mlp().half())
    answer = amp_regress.explain(loop.model, loop.step, labelled())
    assert (answer.outcome, answer.cause) == ("error", "fp16_parameters")
    assert answer.fixes[0].pytorch == "model.float()"
    assert loop.model[0].weight.dtype == torch.float16


@pytest.mark.parametrize("unscales", [False, True])
def test_clipping_ahead_of_unscaling(unscales):
    model = mlp().cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.3), torch.amp.GradScaler()

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        if unscales:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    answer = amp_regress.explain(model, step, labelled(1))
    assert answer.cause == ("none" if unscales else "changed_while_scaled")
    assert unscales or "+        scaler.unscale_(optimizer)\n" in answer.fixes[0].patch


@pytest.mark.parametrize("switch", ["old", "new", "medium"])
def test_tf32_by_any_switch_is_seen_and_left_as_it_was(switch):
    products = torch.backends.cuda.matmul
    on_the_cpu = torch.backends.mkldnn.matmul.fp32_precision
    read = {
        "old": lambda: products.allow_tf32,
        "new": lambda: products.fp32_precision,
        "medium": torch.get_float32_matmul_precision,
    }[switch]
    try:
        if switch == "medium":
            torch.set_float32_matmul_precision("medium")
        elif switch == "old":
            products.allow_tf32 = True
        else:
            products.fp32_precision = "tf32"
        before = read()
        loop = training(mlp(), dtype=None, scaled=False)
        answer = amp_regress.explain(loop.model, loop.step, labelled(), steps=2)
        assert (answer.outcome, read()) == ("healthy", before)
        assert " in tf32 on " in str(answer)
    finally:
        products.allow_tf32 = False
        torch.backends.mkldnn.matmul.fp32_precision = on_the_cpu


def test_a_loader_with_persistent_workers():
    loop = training(mlp())
    data = TensorDataset(*labelled(1)[0])
    loader = DataLoader(data, batch_size=8, shuffle=True, num_workers=1, persistent_workers=True)
    assert amp_regress.explain(loop.model, loop.step, loader, steps=2).outcome == "healthy"


class Trainer:
    """One micro-batch a call, with all the state that a real loop gathers."""

    def __init__(self):
        self.model = nn.Sequential(
            nn.Embedding(8, 8), nn.BatchNorm1d(8), nn.Dropout(), Squaring(), nn.Linear(4, 8)
        ).cuda()
        self.out = nn.Linear(8, 8).cuda()
        self.out.weight = self.model[0].weight
        self.model.append(self.out)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.average = torch.optim.swa_utils.AveragedModel(self.model)
        self.scaler = torch.amp.GradScaler(init_scale=64, growth_interval=3)
        self.generator = torch.Generator().manual_seed(3)
        self.calls, self.log = 0, []

    def step(self, batch):
        tokens = batch[0].add_(torch.randint(2, (16,), generator=self.generator)).cuda()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(self.model(tokens), tokens)
        self.scaler.scale(loss * (1 + random.random() + np.random.rand())).backward()
        self.calls += 1
        self.log.append(loss.item())
        if self.calls % 2 == 0:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.schedule.step()
            self.optimizer.zero_grad()
            self.average.update_parameters(self.model)
        return loss


def test_training_goes_on_as_if_explain_had_not_run():
    def train(explains):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        trainer = Trainer()
        loader = DataLoader(TensorDataset(torch.randint(6, (64,))), batch_size=16, shuffle=True)
        trainer.model[3].gain = 1.0
        for batch in loader:
            trainer.step(batch)
        if explains:
            trainer.model[3].gain = 1000.0
            assert amp_regress.explain(trainer.model, trainer.step, loader, steps=6).fixes
            trainer.model[3].gain = 1.0
            answer = amp_regress.explain(trainer.model, trainer.step, loader, steps=6)
            assert answer.outcome == "healthy"
        for batch in loader:
            trainer.step(batch)
        assert trainer.out.weight is trainer.model[0].weight
        assert not any("forward" in vars(module) for module in trainer.model.modules())
        parts = [trainer.model, trainer.average, trainer.scaler]
        return (
            trainer.log,
            [part.state_dict() for part in parts],
            trainer.optimizer.state_dict()["state"],
        )

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_an_interruption_restores_the_model():
    loop = training(Squaring())
    before = [parameter.clone() for parameter in loop.model.parameters()]

    def interrupt(trial):
        if "bf16" in trial:
            raise KeyboardInterrupt

    backward = torch.autograd.backward
    with pytest.raises(KeyboardInterrupt):
        amp_regress.explain(loop.model, loop.step, labelled(), progress=interrupt)
    assert all(map(torch.equal, loop.model.parameters(), before))
    assert not loop.optimizer.state
    assert torch.autograd.backward is backward


def test_batches_from_a_generator_are_the_same_in_every_run():
    loop = training(nn.Sequential(nn.Dropout(0.1), mlp()))
    batches = (labelled(1)[0] for _ in range(100))
    assert amp_regress.explain(loop.model, loop.step, batches).outcome == "healthy"


def test_a_generator_and_a_step_may_share_pythons_random_numbers():
    loop, (x, y) = training(mlp()), labelled(1)[0]
    batches = (x * random.random() for _ in range(100))
    answer = amp_regress.explain(
        loop.model, lambda x: loop.step((x * 100 * random.random(), y)), batches
    )
    assert answer.outcome == "healthy"


def test_sparse_gradients():
    model = nn.Sequential(nn.Embedding(4, 8, sparse=True), nn.Linear(8, 4)).cuda()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(torch.arange(4)), torch.arange(4))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    assert amp_regress.explain(model, step).outcome == "healthy"


def test_refuses_a_step_that_takes_its_own_data_from_an_iterator():
    loop, batches = training(mlp()), iter(labelled(50))
    with pytest.raises(ValueError, match="step function does not repeat"):
        amp_regress.explain(loop.model, lambda: loop.step(next(batches)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"batches": torch.ones(2, 8)}, TypeError, r"pass \[batch\]"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": None}, TypeError, "step takes a batch"),
        ({"steps": 0}, ValueError, "at least 1"),
        ({"gpu": "gtx9999"}, ValueError, "gtx1660"),
        ({"step": lambda batch: 1.0}, ValueError, "never calls the model"),
        ({"step": lambda batch: batch.misspelt}, AttributeError, "misspelt"),
        ({"loss_scale": 0}, ValueError, "positive"),
    ],
)
def test_bad_calls_name_the_cause(change, error, message):
    loop = training(mlp())
    with pytest.raises(error, match=message):
        amp_regress.explain(
            **{"model": loop.model, "step": loop.step, "batches": labelled()} | change
        )


def test_the_lines_that_keep_a_module_in_fp32_survive_a_deep_copy():
    loop, batches = training(Squaring()), labelled()
    answer = amp_regress.explain(loop.model, loop.step, batches)
    assert not answer.ok
    for name in ("square", "head"):
        lines = fix_of(answer, "fp32_modules").pytorch.replace('"square"', f'"{name}"')
        exec(lines, {"amp_regress": amp_regress, "model": loop.model})
    assert amp_regress.explain(loop.model, loop.step, batches).ok

    average = copy.deepcopy(loop.model)
    nn.init.zeros_(average.head.weight), nn.init.zeros_(average.head.bias)
    assert not average(batches[0][0]).any()


def half_loop(model):
    optimizer = torch.optim.SGD(model.cuda().half().parameters(), 1e-3)

    def step(x, y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x.half()), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def test_the_lines_for_a_half_model_work_as_they_are_pasted():
    model = nn.Sequential(Squaring(), nn.Linear(4, 4))
    step, batches = half_loop(model), labelled()
    fixes = {fix.kind: fix for fix in amp_regress.explain(model, step, batches).fixes}
    assert "autocast" not in fixes["bf16"].pytorch
    exec(fixes["fp32_modules"].pytorch, {"amp_regress": amp_regress, "model": model})
    assert amp_regress.explain(model, step, batches).ok


def test_bf16_takes_fp16_weights_along_under_autocast():
    loop = training(mlp().half())
    answer = amp_regress.explain(loop.model, loop.step, labelled())
    assert answer.cause == "fp16_parameters"
    assert [(fix.kind, fix.remedy) for fix in answer.fixes] == [
        ("remedy", "fp32_weights"),
        ("bf16", ""),
    ]


@pytest.mark.parametrize(
    ("mistake", "cause", "advice"),
    [
        ("no update", "scaler_misused", "scaler.update()"),
        ("plain step", "scaler_misused", "in place of optimizer.step()"),
        ("no zero_grad", "gradients_not_cleared", "zero_grad()"),
        ("early clip", "changed_while_scaled", "scaler.unscale_(optimizer)"),
    ],
)
def test_a_line_that_the_loop_lacks_is_named(mistake, cause, advice):
    model = mlp().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(init_scale=2.0 ** (21 if mistake == "no zero_grad" else 10))

    def step(x, y):
        if mistake != "no zero_grad":
            optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        if mistake == "early clip":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step() if mistake == "plain step" else scaler.step(optimizer)
        if mistake != "no update":
            scaler.update()
        return loss

    answer = amp_regress.explain(model, step, labelled(), max_divergence=None)
    assert answer.cause == cause
    assert advice in " ".join([answer.reason, *(each.advice for each in answer.findings)])
    added = "scaler.step(optimizer)" if mistake == "plain step" else advice
    assert any(line[0] == "+" and added in line for line in answer.fixes[0].patch.splitlines())


def test_a_step_that_wants_a_batch_index_is_refused():
    loop = training(mlp())
    with pytest.raises(TypeError, match="has no index"):
        amp_regress.explain(loop.model, lambda batch, batch_idx: loop.step(batch), labelled())


class AssertsItsDtype(nn.Linear):
    def forward(self, x):
        out = x.half() @ self.weight.half()
        assert out.dtype == torch.float16
        return out.float()


@pytest.mark.parametrize("unscales", [False, True])
def test_a_fixed_scale_in_a_model_that_asserts_its_dtype(unscales):
    model = AssertsItsDtype(8, 8, bias=False).cuda()
    optimizer = torch.optim.RAdam(model.parameters(), 1e-2)  # Its first steps are not normalised.

    def step(x, _):
        optimizer.zero_grad()
        loss = model(x).pow(2).mean()
        (loss * 2**20).backward()
        model.weight.grad.nan_to_num_().div_(2**20 if unscales else 1)
        optimizer.step()
        return loss

    answer = amp_regress.explain(model, step, labelled(size=10), loss_scale=2**20)
    assert (answer.cause, answer.notes) == ("scale_too_high", [])
    assert "fixed_scale" in [fix.kind for fix in answer.fixes]
