import contextlib
import copy
import gc
import pickle
import random
import resource
import signal
import warnings
import weakref

import numpy as np
import pytest
import torch
from recorded_loop import OUTLIER, Loop, assert_same, batch_of, state_in
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import amp_regress
from amp_regress import Recorder, Recording, TrainingStopped

pytestmark = pytest.mark.filterwarnings("error:amp_regress")


def recorded(loop, folder, **options):
    loop.recorder = Recorder(folder, loop.model, loop.optimizer, loop.scaler, **options)
    return loop


def only_recording(recorder):
    (path,) = recorder.recordings
    assert list(recorder.folder.iterdir()) == [path]
    return Recording(path)


class Root(nn.Module):
    """At 0 the value is finite and the slope is not."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return (self.weight * x).abs().sqrt().sum()


def train_on(recorder, model, optimizer, scaler, batches):
    for batch in batches:
        recorder.batch(batch)
        loss = model(batch)
        recorder.loss(loss)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_nonfinite_loss_saves_the_state_from_before_the_step(tmp_path, scaled, fused):
    loop = recorded(Loop(scaled=scaled, fused=fused), tmp_path, first_step=40_000)
    loop.train(9)
    before = loop.state()
    with pytest.warns(RuntimeWarning, match="a non-finite loss at step 40009; saved in"):
        loop.train(1, outlier=True)
    assert not loop.module[1].running_mean.isfinite().all()

    recording = only_recording(loop.recorder)
    assert (recording.trigger, recording.step, recording.gpu) == ("nonfinite_loss", 40_009, None)
    assert_same(state_in(recording), before)
    assert_same(recording.batches, [batch_of(18), batch_of(19, OUTLIER)])
    assert [step["step"] for step in recording.trace] == list(range(40_000, 40_010))


def test_an_emulated_gpu_is_named_as_emulated(tmp_path):
    with amp_regress.emulate("t4"):
        loop = recorded(Loop("cuda"), tmp_path, stop=True)
        loop.train(2)
        before = loop.state()
        with pytest.raises(TrainingStopped):
            loop.train(1, outlier=True)
    recording = only_recording(loop.recorder)
    assert (recording.gpu, recording.emulated) == ("Tesla T4", True)
    assert_same(state_in(recording), before)


@pytest.mark.parametrize("fused", [False, True])
def test_nonfinite_gradients_stop_the_run_ahead_of_the_update(tmp_path, fused):
    model, scaler = Root(), torch.amp.GradScaler("cpu", enabled=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    recorder = Recorder(tmp_path, model, optimizer, scaler, stop=True)
    with pytest.raises(TrainingStopped, match="about to be applied at step 1") as stopped:
        train_on(recorder, model, optimizer, scaler, [torch.ones(3), torch.zeros(3)])
    recording = only_recording(recorder)
    assert (recording.trigger, recording.path) == ("nonfinite_grads", stopped.value.recording)
    assert model.weight.isfinite().all()
    assert_same(recording.parameters["weight"], model.weight)


def test_gradients_that_go_bad_after_the_scalers_check_trigger(tmp_path):
    model, scaler = Root(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    recorder = Recorder(tmp_path, model, optimizer, scaler, stop=True)
    recorder.batch(torch.ones(3))
    scaler.scale(0 * model(torch.ones(3))).backward()
    scaler.unscale_(optimizer)
    model.weight.grad /= model.weight.grad.norm()
    with pytest.raises(TrainingStopped, match="gradients about to be applied"):
        scaler.step(optimizer)


def test_finite_gradients_whose_norm_overflows_do_not_trigger(tmp_path):
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu", enabled=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    recorder = Recorder(tmp_path, model, optimizer, stop=True)
    train_on(recorder, model, optimizer, scaler, [torch.full((3,), 1e30)])
    assert model.weight.grad.norm().isinf()
    assert (recorder.step, recorder.recordings) == (1, [])


@pytest.mark.parametrize("fused", [False, True])
def test_a_scale_that_falls_to_one_is_a_collapse(tmp_path, fused):
    model, scaler = Root(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    recorder = Recorder(tmp_path, model, optimizer, scaler, stop=True)
    with pytest.raises(TrainingStopped, match="a collapsing loss scale at step 17"):
        train_on(recorder, model, optimizer, scaler, [torch.ones(3)] + [torch.zeros(3)] * 30)
    recording = only_recording(recorder)
    assert [(step["loss_scale"], step["skipped"]) for step in recording.trace] == [
        (2.0**16, False),
        *((2.0**power, True) for power in range(16, -1, -1)),
    ]
    # A fused optimiser is handed scaled gradients.
    assert recording.trace[0]["grad_norm"] == pytest.approx(0.75**0.5)
    assert recording.trace[0]["module_norms"] == {"weight": pytest.approx(0.75**0.5)}


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_can_go_on_after_it_was_stopped(tmp_path, fused):
    model, scaler = Root(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, fused=fused)
    recorder = Recorder(tmp_path, model, optimizer, scaler, stop=True)
    with pytest.raises(TrainingStopped):
        train_on(recorder, model, optimizer, scaler, [torch.full((3,), 1e30).square()])
    scaler.update()
    train_on(recorder, model, optimizer, scaler, [torch.ones(3)])
    assert model.weight.tolist() == [0.5] * 3


def test_a_scaler_that_skips_without_backing_off_is_a_collapse(tmp_path):
    model, scaler = Root(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    recorder = Recorder(tmp_path, model, optimizer, scaler, stop=True)
    for _ in range(31):
        train_on(recorder, model, optimizer, scaler, [torch.zeros(3)])
        scaler.update(2.0**16)
    with pytest.raises(TrainingStopped, match="collapsing"):
        train_on(recorder, model, optimizer, scaler, [torch.zeros(3)])


@pytest.mark.parametrize("fused", [False, True])
def test_routine_skips_do_not_trigger(tmp_path, fused):
    loop = Loop(fused=fused)
    loop.scaler = torch.amp.GradScaler("cpu", 2.0**60, growth_interval=2)
    recorded(loop, tmp_path / "unused", stop=True).train(80)
    taken = int(loop.optimizer.state[loop.module[0].weight]["step"])
    assert 10 < taken < 36
    assert loop.recorder.step == 80
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("fused", [False, True])
def test_training_has_the_same_bits_with_a_recorder_that_saves(tmp_path, device, fused):
    def ending(is_recorded):
        loop = Loop(device, fused=fused)
        if is_recorded:
            recorded(loop, tmp_path, rewind=4)
        loop.train(10)
        loop.train(1, outlier=True)
        loop.train(10)
        return loop.state(), torch.rand(()), random.random(), np.random.rand()

    with amp_regress.emulate("a100") if device == "cuda" else contextlib.nullcontext():
        plain = ending(False)
        with pytest.warns(RuntimeWarning, match="saved in"):
            assert_same(ending(True), plain)


def test_a_full_disk_is_a_warning_and_leaves_nothing(tmp_path):
    loop = recorded(Loop(), tmp_path)
    loop.train(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.warns(RuntimeWarning, match="could not be saved in .*too large"):  # noqa: PT031
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            loop.train(1, outlier=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == []

    loop.train(1)
    with pytest.warns(RuntimeWarning, match="step 3; saved in"):
        loop.train(1, outlier=True)


def test_a_folder_that_cannot_be_made_is_told_at_once_and_never_raises(tmp_path, caplog):
    (tmp_path / "file").touch()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loop = recorded(Loop(), tmp_path / "file/recordings")
        assert "is not a writable folder" in caplog.text
        loop.train(1, outlier=True)
    assert "could not be saved" in caplog.text


def test_recordings_are_bounded_also_across_restarts(tmp_path):
    def run():
        loop = recorded(Loop(), tmp_path, max_recordings=3)
        for _ in range(2):
            loop.train(1)
            loop.train(2, outlier=True)

    with pytest.warns(RuntimeWarning) as heard:  # noqa: PT031
        run()
        run()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_1", "step_1.2", "step_4"]
    assert len(heard) == 4
    assert "max_recordings=3 is reached" in str(heard[-1].message)


@pytest.mark.parametrize("rewind", [0, 5])
def test_memory_does_not_grow_with_the_steps(tmp_path, rewind):
    def tensor_count():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    loop = recorded(Loop(), tmp_path, trace_steps=8, rewind=rewind, stop=True)
    loop.train(10)
    count = tensor_count()
    loop.train(50)
    assert tensor_count() <= count
    with pytest.raises(TrainingStopped):
        loop.train(1, outlier=True)
    assert [step["step"] for step in only_recording(loop.recorder).trace] == list(range(53, 61))


def test_a_sound_step_neither_reads_nor_copies_a_weight(tmp_path):
    class OpsOnWeights(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            for leaf in torch.utils._pytree.tree_leaves(args):
                self.count += isinstance(leaf, torch.Tensor) and leaf.data_ptr() in weights
            return func(*args, **(kwargs or {}))

    counts = []
    for loop in Loop(), recorded(Loop(), tmp_path):
        weights = {parameter.data_ptr() for parameter in loop.model.parameters()}
        with OpsOnWeights() as mode:
            loop.train(2)
        counts.append(mode.count)
    assert counts[0] == counts[1] > 0


def test_only_the_update_waits_for_the_device(tmp_path, monkeypatch):
    loop = recorded(Loop(micro_batches=4), tmp_path)
    reads = []
    for name in ("item", "tolist", "__bool__", "__float__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda self, f=original: reads.append(loop.calls) or f(self)
        )
    loop.train(2)
    assert set(reads) == {4, 8}


def test_a_loop_that_continues_at_a_nonfinite_loss_is_recorded(tmp_path):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    recorder = Recorder(tmp_path, model, optimizer)
    with pytest.warns(RuntimeWarning, match="a non-finite loss at step 1"):  # noqa: PT031
        for size in (1.0, 1e30, 1.0):
            recorder.batch(torch.full((3,), size))
            loss = model(torch.full((3,), size)).square()
            recorder.loss(loss)
            if not loss.isfinite():
                continue
            loss.backward()
            optimizer.step()
    assert_same(only_recording(recorder).batches, [torch.full((3,), 1e30)])
    assert recorder.step == 3


def test_a_loop_that_returns_at_a_nonfinite_loss_is_recorded_and_frees_its_model(tmp_path):
    def train():
        model = nn.Linear(3, 1)
        recorder = Recorder(tmp_path, model, torch.optim.SGD(model.parameters()))
        recorder.batch(torch.full((3,), 1e30))
        recorder.loss(model(torch.full((3,), 1e30)).square().item())
        return weakref.ref(model)

    with pytest.warns(RuntimeWarning, match="a non-finite loss at step 0"):  # noqa: PT031
        model = train()
        gc.collect()
    assert model() is None
    assert Recording(tmp_path / "step_0").trigger == "nonfinite_loss"


def test_an_optimiser_with_a_closure_is_checked_after_the_closure(tmp_path):
    model = Root()
    optimizer = torch.optim.LBFGS(model.parameters())
    recorder = Recorder(tmp_path, model, optimizer, stop=True)
    recorder.batch(torch.zeros(3))

    def closure():
        loss = model(torch.zeros(3))
        loss.backward()
        return loss

    with pytest.raises(TrainingStopped, match="gradients"):
        optimizer.step(closure)


def test_sparse_gradients_are_checked(tmp_path):
    model = nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    recorder = Recorder(tmp_path, model, optimizer, stop=True)

    def step(factor):
        recorder.batch(factor)
        optimizer.zero_grad()
        (model(torch.tensor([1, 1])) * factor).abs().sqrt().sum().backward()
        optimizer.step()

    step(1.0)
    with pytest.raises(TrainingStopped, match="gradients"):
        step(0.0)
    momentum = only_recording(recorder).optimizer_state["weight"]["momentum_buffer"]
    assert_same(momentum, optimizer.state[model.weight]["momentum_buffer"].coalesce())


def test_buffers_of_every_kind_are_saved_as_the_step_found_them(tmp_path):
    model = Root()
    model.register_buffer("assigned", torch.zeros(2))
    model.register_buffer("through_data", torch.zeros(2, 3).t(), persistent=False)
    model.register_buffer("tied", model.assigned)
    model.register_buffer("only_integer", torch.tensor(0))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.register_buffer("unset", None)
    before = copy.deepcopy(dict(model.named_buffers()))
    optimizer = torch.optim.SGD(model.parameters())
    recorder = Recorder(tmp_path, model, optimizer, stop=True)
    recorder.batch(None)
    model.assigned = model.assigned + 1
    model.through_data.data += 1
    model.only_integer += 1
    model.sparse.mul_(2)
    model(torch.zeros(3)).backward()
    with pytest.raises(TrainingStopped):
        optimizer.step()
    assert_same(only_recording(recorder).buffers, before)


def test_validation_is_not_part_of_a_step(tmp_path):
    loop = recorded(Loop(), tmp_path, stop=True)
    with torch.no_grad():
        loop.model.eval()
        loop.recorder.batch(batch_of(99))
        loop.model.train()
    with pytest.raises(TrainingStopped):
        loop.train(1, outlier=True)
    assert len(only_recording(loop.recorder).batches) == 2


def test_a_forgotten_batch_call_is_told_in_the_first_step(tmp_path):
    loop = Loop()
    with Recorder(tmp_path, loop.model, loop.optimizer, loop.scaler):  # noqa: SIM117
        with pytest.warns(RuntimeWarning, match=r"recorder.batch\(\) was not called") as heard:
            loop.train(3)
    assert len(heard) == 1


def test_the_users_objects_still_copy_and_pickle_and_closing_leaves_nothing(tmp_path):
    loop = recorded(Loop(), tmp_path)
    loop.train(1)
    objects = loop.model, loop.optimizer, loop.scaler
    assert b"amp_regress" not in pickle.dumps(objects)
    for *_, scaler in copy.deepcopy(objects), pickle.loads(pickle.dumps(objects)):
        assert scaler.step.__self__ is scaler
    loop.recorder.close()
    assert "step" not in vars(loop.scaler)
    loop.train(1, outlier=True)
    assert list(tmp_path.iterdir()) == []


def test_two_recorders_share_a_scaler(tmp_path):
    models, scaler = [Root(), Root()], torch.amp.GradScaler("cpu", 1.0)
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    recorders = [
        Recorder(tmp_path / str(index), models[index], optimizers[index], scaler, stop=True)
        for index in range(2)
    ]
    train_on(recorders[0], models[0], optimizers[0], scaler, [torch.ones(3)])
    recorders[0].close()
    with pytest.raises(TrainingStopped, match="collapsing loss scale at step 0"):
        train_on(recorders[1], models[1], optimizers[1], scaler, [torch.zeros(3)])


def test_accelerates_wrapped_optimiser_is_followed(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = Root()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    recorder = Recorder(tmp_path, model, optimizer, accelerator.scaler, stop=True)
    recorder.batch(torch.zeros(3))
    accelerator.backward(model(torch.zeros(3)))
    with pytest.raises(TrainingStopped, match="gradients"):
        optimizer.step()
    type(accelerator.state)._reset_state(reset_partial_state=True)


def test_wrong_arguments_are_refused_at_once(tmp_path):
    loop = Loop()
    with pytest.raises(
        TypeError, match="optimizer must be a torch optimiser or a sequence of them, not GradScaler"
    ):
        Recorder(tmp_path, loop.model, [loop.optimizer, loop.scaler])
    with pytest.raises(ValueError, match="on_spike must be"):
        Recorder(tmp_path, loop.model, loop.optimizer, on_spike=True)
    with pytest.raises(ValueError, match="rewind must be an integer of at least 0, not -1"):
        Recorder(tmp_path, loop.model, loop.optimizer, rewind=-1)
    with pytest.raises(ValueError, match=r"4 parameters that the model lacks, .* shape \[8\]"):
        Recorder(tmp_path, loop.model[0], loop.optimizer)


def test_a_scaler_that_steps_the_optimiser_is_adopted(tmp_path):
    loop = Loop()
    loop.recorder = Recorder(tmp_path, loop.model, loop.optimizer, stop=True)
    loop.train(3)
    before = loop.state()
    with pytest.raises(TrainingStopped):
        loop.train(1, outlier=True)
    assert_same(state_in(only_recording(loop.recorder)), before)


def test_calls_that_would_miss_a_failure_get_a_warning(tmp_path):
    loop = Loop(micro_batches=1)
    with Recorder(tmp_path, loop.model, loop.optimizer, loop.scaler) as recorder:
        recorder.batch(batch_of(0))
        with pytest.warns(RuntimeWarning, match=r"recorder.loss\(\) was not called"):
            loop.step(batch_of(0))


def test_sharded_state_is_refused(tmp_path, monkeypatch):
    from torch import distributed
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def refuses(kind, model, optimizer=None):
        with pytest.raises(ValueError, match=f"cannot save sharded state, and found a {kind}"):
            Recorder(tmp_path, model, optimizer or torch.optim.SGD(model.parameters()))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.Linear(4, 4)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        refuses("ZeroRedundancyOptimizer", model, zero)
        wrapper = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        refuses("FullyShardedDataParallel", wrapper)
        mesh = distributed.init_device_mesh("cpu", (1,))
        refuses("DTensor", fully_shard(nn.Linear(4, 4), mesh=mesh))
    finally:
        distributed.destroy_process_group()
