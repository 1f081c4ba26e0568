"""A Recorder that finds the batches and losses by itself."""

import contextlib

import pytest
import torch
from recorded_gan import Gan, gan_batch, gan_state_in
from recorded_loop import OUTLIER, Loop, assert_same, batch_of, state_in
from torch import nn
from torch.utils.data import DataLoader

from amp_regress import Recorder, Recording, TrainingStopped, emulate, explain
from amp_regress._recording.replay import resume_point_of

pytestmark = pytest.mark.filterwarnings("error:amp_regress")


def loader_of(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def batches_with_outlier(count):
    return [batch_of(number, OUTLIER if number == count - 1 else 1.0) for number in range(count)]


def automatic(folder, loop):
    return Recorder(folder, loop.model, loop.optimizer, automatic=True, stop=True)


@contextlib.contextmanager
def stops():
    found = []
    with pytest.raises(TrainingStopped) as stopped:
        yield found
    found.append(Recording(stopped.value.recording))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_loaders_batches_and_the_unscaled_losses_are_found(tmp_path, device):
    batches = batches_with_outlier(8)
    with emulate("a100") if device == "cuda" else contextlib.nullcontext():
        loop, losses = Loop(device), []
        with automatic(tmp_path, loop), stops() as found:
            for number, batch in enumerate(loader_of(batches)):
                if number == 6:
                    before = loop.state()
                losses.append(loop.step(batch).item())
        (recording,) = found
        again = Loop(device)
        assert explain(again.model, again.step, recording=recording, search=False).reproduced
        assert resume_point_of(recording, again.model).batch_source == "loader"
    assert (recording.step, recording.batch_source) == (3, "loader")
    assert_same(recording.batches, batches_with_outlier(8)[6:])
    assert_same(state_in(recording), before)
    assert recording.trace[0]["loss"] == pytest.approx((losses[0] + losses[1]) / 2)


def test_without_a_loader_the_models_arguments_are_the_batch(tmp_path):
    model, criterion = nn.Bilinear(1, 1, 1), nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder(tmp_path, model, optimizer, automatic=True, stop=True), stops() as found:
        for size in 1.0, 1e30:
            with torch.no_grad():
                model(torch.zeros(1), torch.zeros(1))
            output = model(torch.ones(1), input2=torch.full((1,), size))
            criterion(output, torch.zeros(1)).backward()
            optimizer.step()
    assert (found[0].step, found[0].batch_source) == (1, "forward")
    assert_same(found[0].batches, [((torch.ones(1),), {"input2": torch.full((1,), 1e30)})])


@pytest.mark.parametrize("trains_from_loader", [False, True])
@pytest.mark.parametrize(
    "style", ["no_grad around", "no_grad inside", "only eval()", "only no_grad inside"]
)
def test_evaluation_batches_are_not_recorded(tmp_path, style, trains_from_loader):
    def evaluate():
        loop.model.train(style == "only no_grad inside")
        with torch.set_grad_enabled(style != "no_grad around"):
            for batch in loader_of([batch_of(100), batch_of(101), batch_of(102)]):
                with torch.set_grad_enabled(style == "only eval()"):
                    loop.model(batch["x"])
        loop.model.train()

    loop, batches = Loop(), batches_with_outlier(4)
    source = iter(loader_of(batches) if trains_from_loader else batches)
    with automatic(tmp_path, loop), stops() as found:
        for _ in batches:
            evaluate()
            loop.step(next(source))
    if trains_from_loader:
        assert_same(found[0].batches, batches_with_outlier(4)[2:])
    else:  # The loop has changed them in place, ahead of the call.
        assert_same(found[0].batches, [((batch["x"],), {}) for batch in batches[2:]])


@pytest.mark.parametrize("outlier", [3, 5])
def test_a_loader_that_accelerate_reads_ahead_gives_the_steps_own_batch(tmp_path, outlier):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    data = torch.arange(6.0).unsqueeze(1)
    data[outlier] = 1e30
    loader = accelerator.prepare(DataLoader(data))
    type(accelerator.state)._reset_state(reset_partial_state=True)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Recorder(tmp_path, model, optimizer, automatic=True, stop=True), stops() as found:
        for batch in loader:
            model(batch).square().sum().backward()
            optimizer.step()
    assert (found[0].step, found[0].batch_source) == (outlier, "loader")
    assert_same(found[0].batches, [torch.full((1, 1), 1e30)])


def test_batches_that_are_fetched_ahead_of_their_step_replay_with_their_dropout(tmp_path):
    loop = Loop()
    with Recorder(tmp_path, loop.model, loop.optimizer, automatic=True, rewind=1) as recorder:
        for batch in list(loader_of([batch_of(0), batch_of(1)])):
            loop.step(batch)
        recording = recorder.save()
    again = Loop()
    start = resume_point_of(recording, again.model)
    start.restore(again.model, [again.optimizer], [again.scaler])
    for index, batch in enumerate(start.batches):
        start.before_call(index)
        again.step(batch)
    assert_same(again.state(), loop.state())


@pytest.mark.parametrize("n_critic", [1, 3])
@pytest.mark.parametrize("source", ["loader", "forward"])
def test_a_gans_iteration_is_one_step(tmp_path, source, n_critic):
    gan = Gan(n_critic)
    batches = [gan_batch(number, 1e7 if number == 5 else 0.1) for number in range(6)]
    with Recorder(tmp_path, gan.model, gan.optimizers, automatic=True, stop=True), stops() as found:
        for batch in loader_of(batches) if source == "loader" else batches:
            before = gan.state()
            gan.step(batch)
    assert (found[0].step, found[0].batch_source) == (5, source)
    assert len(found[0].batches) == (1 if source == "loader" else 3)
    assert_same(gan_state_in(found[0]), before)


def test_it_can_be_made_in_the_middle_of_the_first_step(tmp_path):
    loop, made = Loop(micro_batches=1), []
    loop.model[4].weight.register_hook(
        lambda _: None if made else made.append(automatic(tmp_path, loop))
    )
    with stops() as found:
        for batch in loader_of(batches_with_outlier(3)):
            loop.step(batch)
    made[0].close()
    assert (found[0].step, found[0].scaler_state["scale"]) == (2, 1024)


def test_training_has_the_same_bits(tmp_path):
    def ending(is_recorded):
        loop = Loop()
        with automatic(tmp_path, loop) if is_recorded else contextlib.nullcontext():
            for batch in loader_of([batch_of(number) for number in range(6)]):
                loop.step(batch)
        return loop.state(), torch.rand(())

    assert_same(ending(True), ending(False))
