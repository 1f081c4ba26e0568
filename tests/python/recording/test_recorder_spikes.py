"""Recordings of finite steps: spikes, the user's own trigger, and save()."""

import math
import random

import pytest
import torch
from recorded_loop import Loop, assert_same, batch_of, state_in
from torch import nn

from amp_regress import Recorder, Recording, TrainingStopped, emulate, explain
from amp_regress._core.recording import Trigger, TriggerDetector

pytestmark = pytest.mark.filterwarnings("error:amp_regress")


def spikes_in(values, as_norm=False):
    detector = TriggerDetector()
    figures = [(None, 1, False, True, v) if as_norm else (v, 1, False, True, None) for v in values]
    return [step for step, each in enumerate(figures) if detector.next(*each) != Trigger.none]


def noise(count, mean=1.0, spread=0.02):
    generator = random.Random(0)
    return [generator.gauss(mean, spread) for _ in range(count)]


def test_the_rule_needs_twenty_steps_and_a_jump_of_half_the_usual_size():
    assert spikes_in([*noise(19), 100]) == []
    assert spikes_in([*noise(20), 100, *noise(50), 100, *noise(100), 100]) == [20, 172]
    assert spikes_in([*noise(50), 1.5]) == []
    assert spikes_in([*noise(50), 1.6]) == [50]
    assert spikes_in([*noise(50, -3), 0.5]) == [50]
    assert spikes_in([*noise(50), 1e-9, -100]) == []


def test_a_gradient_norm_has_to_treble():
    assert spikes_in([*noise(50), 2.9], as_norm=True) == []
    assert spikes_in([*noise(50), 3.1], as_norm=True) == [50]


def test_noisy_sound_series_have_no_spike():
    generator = random.Random(0)
    for draw in (
        lambda step: generator.gauss(0, 1),
        lambda step: generator.expovariate(1),
        lambda step: max(0, generator.gauss(-2.5, 1)),
        lambda step: math.exp(generator.gauss(-step / 1000, 1)),
        lambda step: 1 + step,
    ):
        assert spikes_in(map(draw, range(5000))) == []


class Fit:
    def __init__(self, model=None):
        torch.manual_seed(0)
        self.model = model or nn.Linear(8, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        self.recorder = None

    def record(self, folder, **options):
        self.recorder = Recorder(folder, self.model, self.optimizer, **options)
        return self

    def step(self, x):
        if self.recorder:
            self.recorder.batch(x)
        with torch.autocast("cuda", torch.bfloat16):
            loss = self.model(x).float().square().mean()
        if self.recorder:
            self.recorder.loss(loss)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def train(self, *sizes):
        for size in sizes:
            self.step(torch.randn(32, 8) * size)


@pytest.fixture
def a100():
    with emulate("a100"):
        yield


@pytest.mark.usefixtures("a100")
def test_spikes_stop_nothing_and_leave_room_for_a_failure(tmp_path):
    fit = Fit().record(tmp_path, stop=True)
    with pytest.warns(RuntimeWarning) as heard:
        fit.train(*[1] * 25, 1e2, 1, 1e5, 1, 1e12)
    with pytest.raises(TrainingStopped, match="non-finite loss at step 30; saved"):
        fit.train(1e30)
    assert [Recording(each).step for each in fit.recorder.recordings] == [25, 27, 30]
    assert "a spike of the loss at step 25; saved in" in str(heard[0].message)
    assert "kept for a failure" in str(heard[2].message)


@pytest.mark.usefixtures("a100")
def test_a_spike_stops_the_run_or_is_ignored_when_asked(tmp_path):
    Fit().record(tmp_path, on_spike="ignore").train(*[1] * 25, 1e3)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(TrainingStopped, match="spike of the loss at step 25; saved"):
        Fit().record(tmp_path, on_spike="stop", max_recordings=1).train(*[1] * 25, 1e3)


@pytest.mark.usefixtures("a100")
def test_a_replay_says_whether_the_spike_came_again_and_whether_fp32_has_it(tmp_path):
    fit = Fit().record(tmp_path, on_spike="stop")
    with pytest.raises(TrainingStopped) as stopped:
        fit.train(*[1] * 25, 1e3)
    replay = {"recording": stopped.value.recording, "search": False, "steps": 1}
    answer = explain(fit.model, fit.step, **replay)
    assert answer.reproduced
    assert "so look at the batch" in answer.notes[0]
    answer = explain(fit.model, lambda x: fit.step(x.clamp(-1, 1)), **replay)
    assert answer.reproduced is False
    assert "the spike did not reproduce: the loss rose from about" in answer.notes[0]


class Centred(nn.Linear):
    """Takes the mean off after the product, whose rounding a large mean makes coarse."""

    def forward(self, x):
        mean = x.mean(0)
        return super().forward(x).float() - (self.weight * mean).sum(1)


@pytest.mark.usefixtures("a100")
def test_a_spike_that_rounding_makes_is_blamed_on_it(tmp_path):
    fit = Fit(Centred(8, 16)).record(tmp_path, on_spike="stop")
    fit.train(*[1] * 25)
    with pytest.raises(TrainingStopped) as stopped:
        fit.step(torch.randn(32, 8) + 1e5)
    answer = explain(fit.model, fit.step, recording=stopped.value.recording, search=False, steps=1)
    assert "so mixed precision causes it" in answer.notes[0]


@pytest.mark.usefixtures("a100")
def test_a_spike_of_the_gradient_norm_alone_is_recorded_and_replayed(tmp_path):
    class Root(nn.Linear):
        def forward(self, x):
            return (self.weight * x + self.bias * 0).abs().pow(0.05)

    fit = Fit(Root(8, 1)).record(tmp_path, on_spike="stop")
    for _ in range(25):
        fit.step(1 + torch.rand(32, 8))
    fit.model.weight.data[0, 0] = 1e-7
    with pytest.raises(TrainingStopped, match="spike of the gradient norm") as stopped:
        fit.step(1 + torch.rand(32, 8))
    answer = explain(fit.model, fit.step, recording=stopped.value.recording, search=False, steps=1)
    assert answer.reproduced


def test_the_users_trigger_records_the_first_of_a_row_of_steps(tmp_path):
    loop, seen = Loop(), []

    def trigger(figures):
        seen.append(figures)
        return figures.step in (2, 3)

    loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, trigger=trigger)
    loop.train(2)
    before = loop.state()
    with pytest.warns(RuntimeWarning, match="your own trigger at step 2; saved"):
        loop.train(3)
    (recording,) = map(Recording, loop.recorder.recordings)
    assert (recording.trigger, recording.trace[2]["grad_norm"]) == ("custom", seen[2].grad_norm)
    assert_same(state_in(recording), before)
    assert explain(loop.model, loop.step, recording=recording, steps=1).reproduced is None


def test_a_trigger_that_raises_is_one_warning(tmp_path):
    loop = Loop()
    loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, trigger=lambda each: each.lose)
    with pytest.warns(RuntimeWarning, match="your trigger raised AttributeError") as heard:
        loop.train(2)
    assert len(heard) == 1


def test_save_works_inside_a_step_and_after_it_and_takes_no_room(tmp_path):
    loop = Loop()
    recorder = loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, max_recordings=1)
    with pytest.warns(RuntimeWarning, match="no step is under way"):
        assert recorder.save() is None
    loop.train(1)
    before = loop.state()
    loop.step(batch_of(2))
    inside = Recording(recorder.save())
    assert (inside.trigger, inside.step, inside.path.name) == ("saved", 1, "step_1_saved")
    assert_same(state_in(inside), before)

    loop.step(batch_of(3))
    after = Recording(recorder.save())
    assert_same(after.batches, [batch_of(2), batch_of(3)])
    answer = explain(loop.model, loop.step, recording=after, steps=1)
    assert "saved after the step's update" in answer.notes[0]
    with pytest.warns(RuntimeWarning, match="at step 2; saved in"):
        loop.train(1, outlier=True)
