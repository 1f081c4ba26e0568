"""The Recorder and its replay, on a real GPU."""

import pytest
import torch
from recorded_loop import OUTLIER, Loop, assert_same, batch_of, state_in

from amp_regress import Recorder, Recording, TrainingStopped
from amp_regress._recording.replay import resume_point_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_the_state_from_before_the_step_is_saved(tmp_path, scaled, fused):
    plain = Loop("cuda", scaled, fused=fused)
    plain.train(9)
    loop = Loop("cuda", scaled, fused=fused)
    loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, loop.scaler, stop=True)
    loop.train(9)
    assert_same(loop.state(), plain.state())
    with pytest.raises(TrainingStopped, match="a non-finite loss at step 9") as stopped:
        loop.train(1, outlier=True)

    recording = Recording(stopped.value.recording)
    assert (recording.gpu, recording.emulated) == (torch.cuda.get_device_name(), False)
    assert_same(state_in(recording), plain.state(), check_device=False)
    assert_same(recording.batches, [batch_of(18), batch_of(19, OUTLIER)])


def test_a_replay_draws_the_same_dropout_masks(tmp_path):
    loop = Loop("cuda", fused=True)
    loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, loop.scaler, stop=True, rewind=9)
    loop.train(4)
    expected = loop.state()
    with pytest.raises(TrainingStopped) as stopped:
        loop.train(1, outlier=True)

    again = Loop("cuda", fused=True)
    torch.manual_seed(1)
    start = resume_point_of(stopped.value.recording, again.model)
    start.restore(again.model, [again.optimizer], [again.scaler])
    for index in range(8):
        start.before_call(index)
        again.step(start.batches[index])
    assert_same(again.state(), expected)
    assert list(start.notes) == []


def test_keeping_a_micro_batch_does_not_wait_for_the_gpu(tmp_path, recwarn):
    loop = Loop("cuda")
    recorder = Recorder(tmp_path, loop.model, loop.optimizer, loop.scaler, stop=True)
    x = torch.randn(16, 4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            recorder.batch(x)
            loss = loop.model(x).sum()
            recorder.loss(loss)
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not [each for each in recwarn if "amp_regress" in str(each.message)]
