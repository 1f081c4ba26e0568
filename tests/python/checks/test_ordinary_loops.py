"""Loops as people write them: the sound ones pass the gate, and the faulty ones do not."""

from pathlib import Path

import pytest
import torch
from loops import labelled, mlp, training
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import amp_regress
from amp_regress._checks.gate import CheckFailed, Options


@pytest.fixture
def gate():
    torch.manual_seed(0)
    with amp_regress.emulate("a100") as emulation:
        options = Options("loop", "pytest", Path(), False, "off", True, False)
        yield amp_regress.Gate(emulation.gpu, None, options)


def notes_of(gate):
    return "\n".join(gate._verdicts[-1]["notes"])


def loss_of(model, batch):
    with torch.autocast("cuda"):
        return functional.cross_entropy(model(batch[0]), batch[1])


def accumulating(loop, index):
    def step(batch):
        nonlocal index
        loss = loss_of(loop.model, batch)
        loop.scaler.scale(loss).backward()
        if index % 3 == 0:
            loop.scaler.step(loop.optimizer)
            loop.scaler.update()
            loop.optimizer.zero_grad()
        index += 1
        return loss

    return step


@pytest.mark.parametrize(("index", "scale"), [(0, 2.0**10), (2, 2.0**10), (0, 2.0**22)])
def test_accumulation_may_begin_with_a_short_step(gate, index, scale):
    loop = training(mlp(), init_scale=scale)
    gate.check(loop.model, accumulating(loop, index), labelled(), steps=12)


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 6)),
    ],
    ids=["one_cycle", "linear"],
)
def test_a_schedule_may_end_early(gate, make):
    loop = training(mlp())
    schedule = make(loop.optimizer)
    gate.check(loop.model, lambda batch: (loop.step(batch), schedule.step()), labelled())


def test_a_rate_of_zero_without_a_schedule_stalls(gate):
    model = mlp()
    loop = training(model, optimizer=torch.optim.SGD(model.parameters(), 0.0))
    with pytest.raises(CheckFailed, match="stalled"):
        gate.check(model, loop.step, labelled())


def test_a_mapping_is_spread_by_name(gate):
    loop = training(mlp())

    def step(x, y):
        return loop.step((x, y))

    gate.check(loop.model, step, [{"y": y, "x": x} for x, y in labelled()], steps=2)
    with pytest.raises(TypeError, match=r"step takes \(x, y\), but a batch has the keys x, z"):
        gate.check(loop.model, step, [{"x": 0, "z": 0}])
    with pytest.raises(TypeError, match="a batch is one Tensor"):
        gate.check(loop.model, step, list(labelled()[0]))


@pytest.mark.parametrize(
    "result",
    [lambda loss: (torch.full((16, 4), -torch.inf), loss), lambda loss: {"train/loss": loss}],
    ids=["masked_logits", "metrics"],
)
def test_other_results_are_not_taken_for_the_loss(gate, result):
    loop = training(mlp())
    gate.check(loop.model, lambda batch: result(loop.step(batch)), labelled(), steps=2)


def test_a_step_may_change_its_numpy_batch(gate):
    loop = training(mlp())
    batches = [{"x": x.cpu().numpy(), "y": y} for x, y in labelled()]
    before = batches[0]["x"].copy()

    def step(batch):
        batch["x"] *= 2
        return loop.step((torch.from_numpy(batch["x"]).cuda(), batch["y"]))

    gate.check(loop.model, step, batches, steps=2)
    assert (batches[0]["x"] == before).all()


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda x: torch.distributions.Normal(0 * x, 1).rsample(),
        lambda x: checkpoint(lambda x: x * torch.randn_like(x), x, use_reentrant=False),
    ],
    ids=["randn_like", "rsample", "checkpointed"],
)
def test_noise_in_16_bits_is_no_gradient_error(gate, draw):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + draw(x)

    loop = training(nn.Sequential(nn.Linear(8, 8), Noisy(), mlp()))
    assert gate.check(loop.model, loop.step, labelled()).gradient_errors[0].error < 0.05


@pytest.mark.parametrize("weight", [1, 64], ids=["finite", "overflowing"])
def test_what_a_generator_leaves_in_its_critic_does_not_count(gate, weight):
    generator, critic = nn.Linear(4, 8).cuda(), nn.Linear(8, 1, bias=False).cuda()
    critic.weight.data /= 100
    generator.bias.data += 8
    optimizers = [torch.optim.SGD(each.parameters(), 1e-5) for each in (critic, generator)]
    scaler = torch.amp.GradScaler(init_scale=2.0**10)

    def update(optimizer, loss):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)

    def step(real, _):
        with torch.autocast("cuda"):
            fake = generator(torch.randn(16, 4, device="cuda"))
            loss = critic(fake.detach()).float().mean() - critic(real).float().mean()
        update(optimizers[0], loss)
        with torch.autocast("cuda"):
            fooled = -weight * critic(fake).float().mean()
        update(optimizers[1], fooled)
        scaler.update()
        return loss + 1

    model = nn.ModuleList([generator, critic])
    if weight == 1:
        assert gate.check(model, step, labelled(), steps=4).gradient_errors[0].error < 0.01
    else:
        answer = amp_regress.explain(model, step, labelled(), steps=4, search=False)
        assert answer.outcome == "healthy"


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (None, None),
        ("clips_first", r"still scaled(.|\n)*scaler.unscale_\(optimizer\)"),
        ("never_unscales", r"never calls scaler.step\(optimizer\)"),
    ],
)
def test_gradients_are_judged_as_the_optimiser_gets_them(gate, fused, mistake, message):
    model = mlp().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=fused)
    scaler = torch.amp.GradScaler()

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        if mistake == "never_unscales":
            optimizer.step()
            return
        if mistake == "clips_first":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    if mistake is None:
        assert gate.check(model, step, labelled(), steps=2).gradient_errors[0].error < 0.05
        return
    with pytest.raises(CheckFailed, match=message):
        gate.check(model, step, labelled(), steps=2)


def test_a_pass_in_fp32_says_so(gate):
    loop = training(mlp(), dtype=None, scaled=False)
    gate.check(loop.model, loop.step, labelled(), steps=2)
    assert "neither fp16 nor bf16" in notes_of(gate)


def test_too_few_steps_for_the_scaler_are_named(gate):
    loop = training(mlp(), init_scale=2.0**24)
    answer = amp_regress.explain(loop.model, loop.step, labelled(), steps=2, search=False)
    assert answer.outcome == "stalled"
    assert (answer.cause, answer.first_fault) == ("scaler_backing_off", None)
    assert "run more steps" in str(answer)


def test_a_step_that_raises_ahead_of_its_scaler_still_has_one(gate):
    class Masking(nn.Module):
        def forward(self, x):
            return x.masked_fill(x > 100, -1e9)

    loop = training(nn.Sequential(mlp(), Masking()))
    answer = amp_regress.explain(loop.model, loop.step, labelled(), steps=4)
    assert "/fp16/none/dynamic" in answer.details()
    assert ["1"] in [fix.modules for fix in answer.fixes]


def test_fixes_for_a_half_model_say_what_else_to_change(gate):
    model = mlp().cuda().half()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        functional.cross_entropy(model(x.half()), y).backward()
        optimizer.step()

    answer = amp_regress.explain(model, step, labelled(), steps=3)
    assert answer.fixes[-1].pytorch == "model.to(torch.bfloat16)"
    assert ".bfloat16()" in answer.fixes[-1].patch


def recording_of(folder, loop, step, batches):
    recorder = amp_regress.Recorder(
        folder, loop.model, loop.optimizer, loop.scaler, stop=True, first_step=275
    )
    loop.model.register_forward_hook(lambda *call: recorder.loss(call[-1].float().mean()))
    with pytest.raises(amp_regress.TrainingStopped) as stopped:  # noqa: PT012
        for batch in batches:
            recorder.batch(batch)
            step(batch)
    return stopped.value.recording


def test_a_recordings_test_names_its_step_and_shows_notes_on_a_pass(gate, tmp_path):
    loop = training(mlp())
    recording = recording_of(tmp_path, loop, loop.step, labelled(size=1e5))
    loop = training(mlp())
    with pytest.raises(CheckFailed, match=r"got nonfinite_loss \(at step 275\)"):
        gate.check(loop.model, loop.step, recording=recording)
    loop = training(mlp(), dtype=None, scaled=False)
    gate.check(loop.model, loop.step, recording=recording)
    assert "The recorded run had a GradScaler" in notes_of(gate)


def test_a_replay_without_the_accumulation_still_meets_the_failure(gate, tmp_path):
    loop = training(mlp())
    batches = [*labelled(2), *labelled(1, size=1e5)]
    recording = recording_of(tmp_path, loop, accumulating(loop, 1), batches)
    loop = training(mlp())
    answer = amp_regress.explain(loop.model, loop.step, recording=recording, search=False)
    assert answer.reproduced
    assert "3 micro-batches to an update, and step has 1" in answer.notes[0]


def test_updates_by_hand_are_steps_beside_an_idle_optimiser(gate):
    model = mlp().cuda()
    idle = torch.optim.SGD(model.parameters())

    def step(batch):
        idle.zero_grad()
        loss_of(model, batch).backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad

    assert amp_regress.explain(model, step, labelled(), steps=3).ok
