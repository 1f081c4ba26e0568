"""A Recorder with several optimisers."""

from pathlib import Path

import pytest
import torch
from recorded_gan import Gan, gan_batch, gan_state_in
from recorded_loop import assert_same
from torch import nn

from amp_regress import Recorder, Recording, TrainingStopped, explain
from amp_regress._recording.replay import resume_point_of

pytestmark = pytest.mark.filterwarnings("error:amp_regress")
SAMPLE = Path(__file__).parents[2] / "formats/v2/recording"
OVERFLOWS = 1e7


def fail_at(gan, number):
    """Returns the state that the failing step began in, and its recording."""
    for each in range(number):
        gan.step(gan_batch(each))
    before = gan.state()
    with pytest.raises(TrainingStopped) as stopped:
        gan.step(gan_batch(number, OVERFLOWS))
    return before, Recording(stopped.value.recording)


@pytest.mark.parametrize(("n_critic", "scalers"), [(1, 1), (1, 2), (3, 2)])
def test_the_second_optimisers_failure_saves_the_state_from_before_the_first(
    tmp_path, n_critic, scalers
):
    gan = Gan(n_critic, scalers)
    gan.recorder = Recorder(tmp_path, gan.model, gan.optimizers, gan.scalers[::-1], stop=True)
    before, recording = fail_at(gan, 5)
    assert not torch.equal(gan.model.critic[0].weight, before["parameters"]["critic.0.weight"])
    assert (recording.trigger, recording.step, gan.recorder.step) == ("nonfinite_loss", 5, 6)
    assert_same(gan_state_in(recording), before)
    assert recording.parameters["critic.0.weight"].requires_grad
    assert [row["step"] for row in recording.trace if row["optimizer"] == 1] == list(
        range(n_critic - 1, 6, n_critic)
    )

    again = Gan(n_critic, scalers)
    answer = explain(again.model, again.step, recording=recording, search=False)
    assert (answer.reproduced, answer.first_fault.step) == (True, 5)
    assert any("equally often" in note for note in answer.notes) == (n_critic > 1)


def test_a_replay_repeats_every_bit_of_both_optimisers(tmp_path):
    gan = Gan(2, 2)
    gan.recorder = Recorder(tmp_path, gan.model, gan.optimizers, stop=True, rewind=4)
    before, recording = fail_at(gan, 7)
    again = Gan(2, 2)
    start = resume_point_of(recording, again.model)
    assert (start.first_step, start.steps) == (4, 4)
    start.restore(again.model, again.optimizers[::-1], again.scalers)
    for index in range(3):
        start.before_call(index)
        again.step(start.batches[index])
    assert_same(again.state(), before)


def test_an_optimiser_that_keeps_failing_beside_a_sound_one_is_recorded_once(tmp_path):
    gan = Gan(scalers=2)
    gan.recorder = Recorder(tmp_path, gan.model, gan.optimizers)
    with pytest.warns(RuntimeWarning, match="at step 1") as heard:  # noqa: PT031
        for number in range(4):
            gan.step(gan_batch(number, OVERFLOWS if number else 0.1))
    assert (len(heard), len(gan.recorder.recordings), gan.recorder.step) == (1, 1, 4)


def test_an_optimiser_may_be_added_later(tmp_path):
    gan = Gan(n_critic=3)
    gan.recorder = Recorder(tmp_path, gan.model, gan.optimizers[0], stop=True)
    gan.step(gan_batch(0))
    for optimizer in gan.optimizers:
        gan.recorder.add_optimizer(optimizer)
    before, recording = fail_at(gan, 2)
    assert recording.step == 3
    assert_same(gan_state_in(recording), before)


def test_an_optimiser_may_step_again_after_all_have_had_their_turn(tmp_path):
    model = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in model]
    recorder = Recorder(tmp_path, model, optimizers, stop=True)

    def step(sizes):
        recorder.batch(sizes)
        for index, size in zip((0, 1, 1), sizes, strict=True):
            loss = (model[index](torch.ones(1)) + size).square().sum()
            recorder.loss(loss)
            optimizers[index].zero_grad()
            loss.backward()
            optimizers[index].step()

    step([1.0, 1.0, 1.0])
    before = {name: each.detach().clone() for name, each in model.named_parameters()}
    with pytest.raises(TrainingStopped, match="at step 1") as stopped:
        step([1.0, 1.0, 1e30])
    assert_same(Recording(stopped.value.recording).parameters, before)


def test_the_sample_of_version_2_opens_and_replays():
    recording = Recording(SAMPLE)
    assert (recording.trigger, recording.step, recording.batch_source) == (
        "nonfinite_loss",
        3,
        "step",
    )
    critic, generator = recording.optimizer_states
    assert (critic["critic.0.weight"]["step"], generator["generator.net.0.weight"]["step"]) == (
        3,
        1,
    )
    assert [state["scale"] for state in recording.scaler_states] == [32, 32]
    gan = Gan(2, 2)
    assert explain(gan.model, gan.step, recording=recording, search=False).reproduced
