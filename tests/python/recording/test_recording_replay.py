"""Recordings through `explain` and the pytest plugin."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from recorded_loop import Loop, assert_same
from torch import nn

from amp_regress import Recorder, Recording, RecordingError, TrainingStopped, emulate, explain
from amp_regress._recording.files import _checksum
from amp_regress._recording.replay import resume_point_of
from amp_regress._recording.replay_notes import profile_for

SAMPLE = Path(__file__).parents[2] / "formats/v1/recording"


@pytest.fixture
def loop():
    """Fits the sample, and is on another GPU than that."""
    with emulate("a100"):
        yield Loop("cuda")


def stopped_by(train, *arguments):
    with pytest.raises(TrainingStopped) as stopped:
        train(*arguments)
    return stopped.value.recording


def plain_step(model, optimizer, scaler=None, dtype=torch.float16, recorder=None):
    scaler = scaler or torch.amp.GradScaler(enabled=False)

    def step(x):
        if recorder:
            recorder.batch(x)
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = model(x).float().square().mean()
        if recorder:
            recorder.loss(loss)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


def notes_of(answer):
    return "\n".join(answer.notes)


def test_the_sample_is_explained_on_the_gpu_that_it_names(loop):
    before = loop.state()
    answer = explain(loop.model, loop.step, recording=SAMPLE, search=False)
    assert (answer.reproduced, answer.outcome) == (True, "nonfinite_loss")
    fault = answer.first_fault
    assert (fault.step, fault.phase, fault.module, fault.op) == (
        3,
        "forward",
        "0",
        "aten::_to_copy",
    )
    assert "T4" in str(answer)
    assert_same(loop.state(), before)


@pytest.mark.parametrize("fused", [False, True])
def test_a_replay_repeats_every_bit_of_the_recorded_steps(tmp_path, fused):
    loop = Loop(fused=fused)
    loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, loop.scaler, stop=True, rewind=5)
    loop.model[3].eval()
    loop.model[4].bias.requires_grad_(False)
    loop.train(9)
    expected = loop.state()
    recording = stopped_by(loop.train, 1, True)

    again = Loop(fused=fused)
    start = resume_point_of(recording, again.model)
    assert (start.first_step, start.steps, len(start.batches)) == (5, 5, 10)
    start.restore(again.model, [again.optimizer], [again.scaler])
    for index in range(8):
        start.before_call(index)
        again.step(start.batches[index])
    assert_same(again.state(), expected)
    assert not again.model[3].training
    assert list(start.notes) == []


@pytest.mark.filterwarnings("ignore:.*recorder.loss")
@pytest.mark.parametrize("was_real", [False, True])
def test_a_replay_draws_the_gpus_own_masks_and_noise(tmp_path, capsys, was_real):
    def loop_on(device):
        model = nn.Sequential(nn.Linear(4, 64), nn.Dropout()).to(device)
        model[0].register_forward_hook(lambda _, x, y: print(x[0].tolist()) or y * 0 + 1)
        model[1].register_forward_hook(lambda _, x, y: print(y[0].tolist()))
        return model, torch.optim.SGD(model.parameters(), 0.1)

    with emulate("a100"):
        model, optimizer = loop_on("cuda")
        recorder = Recorder(tmp_path, model, optimizer, stop=True)
        step = plain_step(model, optimizer)

        def train(x):
            recorder.batch(x)
            step(x + torch.randn_like(x))

        train(torch.ones(2, 4, device="cuda"))
        recording = stopped_by(train, torch.tensor([[1.0] * 4, [1e5] * 4], device="cuda"))
    if was_real:  # As the first release wrote it.
        index = recording / "recording.json"
        document = json.loads(index.read_text().replace('"on_emulated_gpu"', '"unknown"'))
        document["gpu"]["profile"], document["numerics_revision"] = None, 1
        index.write_text(json.dumps(document | {"checksum": _checksum(document)}))

    noise, mask = capsys.readouterr().out.splitlines()[-2:]
    assert "0.0, 2.0" in mask
    model, optimizer = loop_on("cpu")
    step = plain_step(model, optimizer)
    explain(model, lambda x: step(x + torch.randn_like(x)), recording=recording, search=False)
    assert f"{noise}\n{mask}" in capsys.readouterr().out


def test_a_recording_of_revision_1_replays_and_says_that_its_masks_differ(tmp_path):
    with emulate("a100"):
        model = nn.Sequential(nn.Linear(4, 64), nn.Dropout()).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = plain_step(
            model, optimizer, recorder=Recorder(tmp_path, model, optimizer, stop=True)
        )
        recording = stopped_by(step, torch.full((2, 4), 1e5, device="cuda"))
    index = recording / "recording.json"
    document = json.loads(index.read_text()) | {"numerics_revision": 1}
    index.write_text(json.dumps(document | {"checksum": _checksum(document)}))
    answer = explain(model, plain_step(model, optimizer), recording=recording, search=False)
    assert answer.reproduced
    assert "Recorded with numerics revision 1" in " ".join(answer.notes)
    assert "dropout differ in the replay" in " ".join(answer.notes)


def test_a_run_on_the_plain_cpu_is_replayed_there(tmp_path):
    loop = Loop()
    loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, loop.scaler, stop=True)
    loop.train(2)
    recording = stopped_by(loop.train, 1, True)
    again = Loop()
    answer = explain(again.model, again.step, recording=recording, search=False)
    assert (answer.reproduced, answer.first_fault.step, answer.notes) == (True, 2, [])


def test_a_failure_of_one_gpu_does_not_reproduce_on_another_and_that_is_said(tmp_path):
    """The two halves of the channels cancel, and each alone sums past 65,504."""
    with emulate("gtx1660"):
        torch.manual_seed(0)
        model = nn.Conv2d(512, 4, 3)
        nn.init.zeros_(model.bias)  # Steps this small change nothing else for long.
        with torch.no_grad():
            model.weight.copy_(torch.cat([torch.ones(256), -torch.ones(256)]).view(-1, 1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
        recorder = Recorder(tmp_path, model, optimizer, stop=True)
        step = plain_step(model, optimizer, recorder=recorder)
        recording = stopped_by(step, 300 + torch.rand(1, 512, 3, 3) / 4)

        here = explain(model, step, recording=recording, search=False)
        there = explain(model, step, recording=recording, gpu="a100", steps=1, search=False)
    assert (here.reproduced, here.cause) == (True, "running_sum_overflow")
    assert there.reproduced is False
    assert "did not reproduce: the recording shows a non-finite loss at step 0" in str(there)
    assert (recorder.step, recorder.recordings) == (1, [recording])


class Gain(nn.Module):
    """Its backward pass overflows fp16 at any scale, and its forward pass does not."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False)
        nn.init.constant_(self.first.weight, 0.001)
        nn.init.constant_(self.second.weight, 5000)

    def forward(self, x):
        return self.second(self.first(x))


@pytest.mark.parametrize(
    ("scaled", "trigger"), [(True, "scale_collapse"), (False, "nonfinite_grads")]
)
def test_failures_of_the_gradients_reproduce(tmp_path, scaled, trigger):
    def build():
        model = Gain()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        return model, optimizer, torch.amp.GradScaler(enabled=scaled)

    with emulate("a100"):
        objects = build()
        step = plain_step(*objects, recorder=Recorder(tmp_path, *objects, stop=True))
        recording = Recording(stopped_by(lambda: [step(torch.ones(1, 2)) for _ in range(20)]))
        objects = build()
        answer = explain(objects[0], plain_step(*objects), recording=recording)
    assert recording.trigger == trigger
    assert answer.reproduced
    # The replay goes on, and without a scaler it applies those gradients.
    assert answer.outcome == ("nonfinite_grads" if scaled else "nonfinite_loss")
    assert (answer.first_fault.phase, answer.first_fault.module) == ("backward", "second")
    assert "bf16" in [fix.kind for fix in answer.fixes]


@pytest.mark.parametrize("rewind", [0, 1, 4])
def test_an_update_that_ruins_the_weights_is_caught_by_rewinding(tmp_path, rewind):
    """Adam's eps is 0 in fp16, so a gradient of 0 makes its update 0 / 0."""

    def build():
        torch.manual_seed(0)
        model = nn.Linear(2, 1, bias=False).half()
        return model, torch.optim.Adam(model.parameters())

    with emulate("a100"):
        model, optimizer = build()
        recorder = Recorder(tmp_path, model, optimizer, stop=True, rewind=rewind)
        step = plain_step(model, optimizer, dtype=None, recorder=recorder)
        x = torch.tensor([[4.0, 0.0]]).half()
        recording = Recording(stopped_by(lambda: [step(x) for _ in range(3)]))
        model, optimizer = build()
        step = plain_step(model, optimizer, dtype=None)
        answer = explain(model, step, recording=recording, search=False)
    assert (recording.step, answer.reproduced) == (1, True)
    assert bool(recording.parameters["weight"].isfinite().all()) == (rewind > 0)
    if rewind:
        assert (answer.first_fault.step, answer.first_fault.phase) == (0, "update")
    else:
        assert answer.cause == "nonfinite_state"
        assert "weight began the step non-finite" in notes_of(answer)


@pytest.mark.parametrize(
    ("index", "module", "difference"),
    [
        (4, nn.Linear(8, 2), r"4.weight has shape \[2, 8\] and was recorded with \[1, 8\]"),
        (4, nn.Linear(8, 1, bias=False), "it lacks the parameter 4.bias"),
        (3, nn.PReLU(), "the recording lacks the parameter 3.weight"),
        (1, nn.LayerNorm(8), "it lacks the buffer 1.running_mean, 1.running_var"),
    ],
)
def test_a_model_that_does_not_match_is_refused_with_the_difference(
    loop, index, module, difference
):
    loop.model[index] = module
    with pytest.raises(RecordingError, match=f"the model does not match .*{difference}"):
        explain(loop.model, loop.step, recording=SAMPLE)


def test_an_optimiser_that_does_not_match_is_refused_with_the_difference(loop):
    loop.optimizer = torch.optim.SGD(loop.model[:2].parameters())
    with pytest.raises(RecordingError, match=r"it is SGD, not AdamW; it does not train 4\.weight"):
        explain(loop.model, loop.step, recording=SAMPLE)


def test_changes_that_may_be_a_fix_are_kept_and_named():
    loop = Loop(eps=1e-4, scaled=False)
    loop.model[3] = nn.ReLU()
    loop.optimizer.param_groups[0]["weight_decay"] = 0.5
    start = resume_point_of(SAMPLE, loop.model)
    start.restore(loop.model, [loop.optimizer], [loop.scaler])
    group = loop.optimizer.param_groups[0]
    assert (group["eps"], group["weight_decay"]) == (1e-4, 0.5)
    assert group["lr"] == pytest.approx(0.01 * 0.99**4)
    assert {
        "The model differs from the recorded one: 3 was Tanh and is ReLU.",
        "The optimiser's eps is 0.0001 here, and was 1e-08.",
        "The recorded run had a GradScaler, and this one has none.",
    } <= set(start.notes)


def test_a_failure_at_the_resume_point_of_a_warm_up_still_gets_a_fix(tmp_path):
    with emulate("a100"):
        model = Gain()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
        recorder = Recorder(tmp_path, model, optimizer, stop=True)
        step = plain_step(model, optimizer, recorder=recorder)
        answer = explain(model, step, recording=stopped_by(step, torch.ones(1, 2)))
    assert "bf16" in [fix.kind for fix in answer.fixes]
    assert "learning rate of 0" in notes_of(answer)


def test_a_scheduled_momentum_is_restored():
    loop = Loop()
    torch.optim.lr_scheduler.OneCycleLR(loop.optimizer, 0.1, total_steps=10)
    resume_point_of(SAMPLE, loop.model).restore(loop.model, [loop.optimizer], [loop.scaler])
    assert loop.optimizer.param_groups[0]["betas"] == (0.9, 0.999)


def test_a_compiled_model_has_the_plain_models_names():
    start = resume_point_of(SAMPLE, torch.compile(Loop().model))
    assert not any("differs" in note for note in start.notes)


def test_a_weight_that_the_forward_pass_changes_is_named(tmp_path):
    model = nn.Embedding(3, 2, max_norm=0.1)
    optimizer = torch.optim.SGD(model.parameters())
    recorder = Recorder(tmp_path, model, optimizer, stop=True)
    recorder.batch(None)
    recorder.loss(model(torch.tensor([1])).sum() / 0)
    notes = resume_point_of(stopped_by(optimizer.step), model).notes
    assert list(notes) == ["The step changed weight in place, and the changed values were saved."]


@pytest.mark.parametrize(
    ("name", "capability", "profile"),
    [
        ("NVIDIA GeForce RTX 3090", [8, 6], "a100"),
        ("NVIDIA L4", [8, 9], "ada"),
        ("NVIDIA H200", [9, 0], "h100"),
        ("NVIDIA GeForce RTX 5090", [12, 0], "b200"),
        ("NVIDIA GeForce RTX 2080 Ti", [7, 5], "t4"),
        ("NVIDIA GeForce GTX 1650", [7, 5], "gtx1660"),
        ("Tesla P100-PCIE-16GB", [6, 0], None),
        ("AMD Instinct MI300X", [9, 4], None),
    ],
)
def test_a_real_card_is_replayed_on_the_nearest_profile(name, capability, profile):
    assert profile_for({"name": name, "capability": capability, "profile": None}) == profile


def test_the_limits_of_redrawing_a_real_gpus_numbers_are_said(tmp_path, loop):
    notes = "".join(resume_point_of(SAMPLE, loop.model).notes)
    assert "as revision 1 did" in notes
    assert "cuDNN's dropout" not in notes
    index = shutil.copytree(SAMPLE, tmp_path / "copy") / "recording.json"
    document = json.loads(index.read_text())
    document["gpu"]["profile"] = None
    index.write_text(json.dumps(document | {"checksum": _checksum(document)}))
    answer = explain(loop.model, loop.step, recording=index, search=False)
    assert "Recorded on a real Tesla T4" in str(answer)
    assert "cuDNN's dropout masks may still differ" in str(answer)
