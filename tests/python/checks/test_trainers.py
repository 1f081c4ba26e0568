"""`explain`, `amp.check` and the callbacks, with the real Transformers, PEFT and Lightning."""

import copy
import math
import multiprocessing
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset
from trainers import hf_trainer, lightning_parts, llama, samples, texts, with_lora

import amp_regress
from amp_regress._checks.gate import CheckFailed, Options
from amp_regress._checks.user_loop import loop_of
from amp_regress._rerun.accelerate_state import keeping_accelerate_state
from amp_regress._rerun.run import Run
from amp_regress._rerun.spelling import respell
from amp_regress.integrations import lightning as for_lightning
from amp_regress.integrations import transformers as for_transformers

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


@pytest.fixture
def a100():
    torch.manual_seed(0)
    with keeping_accelerate_state(), amp_regress.emulate("a100") as emulation:
        yield emulation


def weights_of(model):
    return [each.detach().clone() for each in model.parameters()]


def are_equal(these, those):
    return all(torch.equal(a, b) for a, b in zip(these, those, strict=True))


def loop_for(trainer, module=None, data=None):
    return loop_of(trainer, module, data, recording=None, steps=None, gpu=None, loss_scale=1)


def weights_after_a_rerun(*arguments):
    with loop_for(*arguments) as loop:
        with Run(loop, loop.as_written) as run:
            run.train(loop.steps)
        assert run.exception is None
        return weights_of(loop.model)


def gate_for(emulation, precision):
    options = Options("trainer", "pytest", Path(), False, "cause", True, False)
    return amp_regress.Gate(emulation.gpu, precision, options)


def lines_of(answer):
    return {fix.kind: fix.pytorch for fix in answer.fixes}


def files_in(folder):
    return [each for each in folder.rglob("*") if each.is_file()]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Counting(transformers.Trainer):
    calls = 0

    def compute_loss(self, *args, **kwargs):
        self.calls += 1
        self.log({"calls": self.calls})
        return super().compute_loss(*args, **kwargs) * (self.calls + self.state.global_step) / 8


class Tracker(transformers.TrainerCallback):
    def __init__(self, file):
        self.file = file

    def on_log(self, *args, **kwargs):
        self.file.touch()


@pytest.mark.parametrize(
    ("adapt", "wrap", "arguments"),
    [
        (lambda model: model, list, {"fp16": True, "max_grad_norm": 0.1, "warmup_steps": 2}),
        (with_lora, list, {"bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 5}),
        # Transformers 5.17 leaves a stream's short last step to the next epoch, and 5.27 takes it.
        (lambda model: model, lambda data: Stream(data[:8]), {"fp16": True, "max_grad_norm": 0}),
    ],
    ids=["fp16", "lora", "stream"],
)
def test_a_rerun_is_the_trainers_own_training(a100, tmp_path, adapt, wrap, arguments):
    def build():
        torch.manual_seed(0)
        options = {"gradient_accumulation_steps": 2, "save_steps": 2, **arguments}
        tracker = Tracker(tmp_path / "tracked")
        return hf_trainer(tmp_path, adapt(llama()), wrap(texts()), Counting, [tracker], **options)

    trainer = build()
    before, attributes = weights_of(trainer.model), dict(vars(trainer.model))
    rerun = weights_after_a_rerun(trainer)
    assert not files_in(tmp_path)
    assert are_equal(weights_of(trainer.model), before)
    assert vars(trainer.model).keys() == attributes.keys()
    assert (trainer.optimizer, trainer.calls, trainer.state.log_history) == (None, 0, [])

    trainer.train()
    undisturbed = build()
    undisturbed.train()
    assert not are_equal(rerun, before)
    assert are_equal(rerun, weights_of(undisturbed.model))
    assert are_equal(weights_of(trainer.model), weights_of(undisturbed.model))
    assert (tmp_path / "tracked").exists()


def test_the_fix_for_a_trainer_is_its_argument(a100, tmp_path):
    model, data = with_lora(llama(overflows=True)), texts(4, rare_at=0)
    trainer = hf_trainer(tmp_path, model, data, fp16=True, max_steps=2)
    trainer.add_callback(Tracker(tmp_path / "tracked"))
    answer = amp_regress.explain(trainer)
    assert answer.outcome == "nonfinite_loss"
    assert answer.first_fault.module.endswith("layers.0.mlp")
    assert lines_of(answer)["bf16"] == "bf16=True, fp16=False  # in TrainingArguments"
    assert "Tracker" in answer.notes[-1]
    gate = gate_for(a100, None)
    with pytest.raises(CheckFailed, match="mlp"):
        gate.check(trainer)
    gate.check(hf_trainer(tmp_path, model, data, bf16=True, fp16=False, max_steps=2))


@pytest.mark.parametrize("rewind", [0, 8])
def test_the_trainers_callback_records_what_explain_replays(a100, tmp_path, capsys, rewind):
    def build(*callbacks):
        torch.manual_seed(0)
        model, data = llama(overflows=True), texts(rare_at=13)
        options = {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}
        return hf_trainer(tmp_path, model, data, callbacks=list(callbacks), fp16=True, **options)

    callback = for_transformers.AmpRegressCallback(tmp_path / "recordings", rewind=rewind)
    with pytest.warns(RuntimeWarning, match="at step 3"):
        build(callback).train()
    assert (callback.watch.steps, callback.watch.first_fault.step) == (6, 3)
    verdict = capsys.readouterr().err
    assert "a fault in 6 steps on an emulated NVIDIA A100" in verdict
    assert f"recorded {callback.recordings[0]}" in verdict

    answer = amp_regress.explain(build(callback), recording=callback.recordings[0], search=False)
    assert answer.reproduced
    fault = answer.first_fault
    assert (fault.step, fault.module) == (3, callback.watch.first_fault.module)
    assert len(list((tmp_path / "recordings").iterdir())) == 1


def test_the_trainers_callback_lets_go_when_training_raises(a100, tmp_path, capsys):
    callback = for_transformers.AmpRegressCallback(tmp_path / "recordings", stop=True)
    trainer = hf_trainer(tmp_path, llama(overflows=True), texts(2, 0), fp16=True)
    trainer.add_callback(callback)
    backward = torch.autograd.backward.__code__
    with pytest.raises(amp_regress.TrainingStopped):
        trainer.train()
    assert torch.autograd.backward.__code__ is backward
    assert "a fault in" in capsys.readouterr().err

    unlabelled = [{"input_ids": each["input_ids"]} for each in texts()]
    with pytest.raises(ValueError, match="did not return a loss"):
        hf_trainer(tmp_path, llama(), unlabelled, callbacks=[callback], fp16=True).train()
    assert torch.autograd.backward.__code__ is backward
    assert "there is no verdict" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("package", "kind", "options"),
    [
        ("lightning.pytorch", "Squaring", {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
        ("pytorch_lightning", "Squaring", {"precision": "bf16-true", "limit_train_batches": 3}),
        ("lightning.pytorch", "Gan", {"precision": "bf16-mixed"}),
    ],
    ids=["fp16", "true_bf16", "gan"],
)
def test_a_rerun_is_lightnings_own_training(a100, tmp_path, package, kind, options):
    parts = lightning_parts(package)

    def build():
        torch.manual_seed(0)
        return parts.trainer(tmp_path, **options), getattr(parts, kind)(), samples(shuffle=True)

    trainer, module, loader = build()
    before, callbacks = weights_of(module), list(trainer.callbacks)
    rerun = weights_after_a_rerun(trainer, module, loader)
    assert not files_in(tmp_path)
    assert are_equal(weights_of(module), before)
    assert (trainer.global_step, trainer.optimizers, trainer.callbacks) == (0, [], callbacks)
    assert not trainer.callback_metrics

    trainer.fit(module, loader)
    other_trainer, undisturbed, loader = build()
    other_trainer.fit(undisturbed, loader)
    assert are_equal(rerun, weights_of(undisturbed))
    assert are_equal(weights_of(module), weights_of(undisturbed))
    assert files_in(tmp_path)


def test_the_fix_for_lightning_is_its_precision(a100, tmp_path):
    parts = lightning_parts()

    class Data(parts.lightning.LightningDataModule):
        def setup(self, stage):
            self.loader = samples(8, huge_at=0)

        def train_dataloader(self):
            return self.loader

    module, data = parts.Squaring(), Data()
    answer = amp_regress.explain(parts.trainer(tmp_path), module, data)
    assert (answer.outcome, answer.first_fault.op) == ("nonfinite_loss", "aten::mul")
    assert lines_of(answer)["bf16"] == 'precision="bf16-mixed"  # in Trainer'
    assert not hasattr(data, "loader")
    in_fp32 = parts.trainer(tmp_path, precision="32-true")
    gate_for(a100, "bf16").check(in_fp32, module, data)
    with pytest.raises(CheckFailed, match="aten::mul"):
        gate_for(a100, "fp16").check(in_fp32, module, data)


def test_the_lines_for_a_fixed_scale_work_as_they_are_typed(a100, tmp_path):
    """In two steps, a dynamic scaler does not get down to what such a large loss needs."""
    parts = lightning_parts()

    class Steep(parts.Squaring):
        def training_step(self, batch, batch_idx):
            return 1000 * super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    class SteepTrainer(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 1000 * super().compute_loss(*args, **kwargs)

    def outcome(*arguments):
        return amp_regress.explain(*arguments, search=False).outcome

    def lines(*arguments):
        fix = SimpleNamespace(
            kind="fixed_scale",
            remedy="",
            change="",
            is_intercepted=True,
            loss_scales=[1.0, 4.0, 16.0],
        )
        with loop_for(*arguments) as loop:
            respell(SimpleNamespace(fixes=[fix]), loop.spellings)
        assert "init_scale=4," in fix.pytorch
        return fix.pytorch

    arguments = parts.trainer(tmp_path), Steep(), samples(4)
    assert outcome(*arguments) == "stalled"
    exec(lines(*arguments), names := {"torch": torch})
    trainer = parts.trainer(tmp_path, precision=None, plugins=names["plugins"])
    assert outcome(trainer, *arguments[1:]) == "healthy"

    trainer = hf_trainer(tmp_path, llama(), texts(), SteepTrainer, fp16=True, max_steps=2)
    assert outcome(trainer) == "stalled"
    exec(lines(trainer), {"torch": torch, "trainer": trainer})
    assert outcome(trainer) == "healthy"


def test_lightnings_workers_end_with_explain(a100, tmp_path):
    parts, others = lightning_parts(), multiprocessing.active_children()
    loader = samples(num_workers=1, persistent_workers=True)
    trainer = parts.trainer(tmp_path, precision="bf16-mixed")
    assert amp_regress.explain(trainer, parts.Squaring(), loader, steps=2).outcome == "healthy"
    assert multiprocessing.active_children() == others


@pytest.mark.parametrize(
    ("package", "is_stream"), [("lightning.pytorch", False), ("pytorch_lightning", True)]
)
def test_lightnings_callback_records_what_explain_replays(a100, tmp_path, package, is_stream):
    parts, loader = lightning_parts(package), samples(huge_at=21)
    if is_stream:
        loader = DataLoader(Stream(loader.dataset), 4)
    callback = for_lightning.AmpRegressCallback(tmp_path / "recordings", stop=True)
    trainer = parts.trainer(tmp_path, accumulate_grad_batches=2, callbacks=[callback])
    with pytest.raises(amp_regress.TrainingStopped) as stopped:
        trainer.fit(parts.Squaring(), loader)
    assert callback.recordings == [stopped.value.recording]
    assert copy.copy(callback).watch is None  # It takes the state that pickling would.

    trainer = parts.trainer(tmp_path, accumulate_grad_batches=2)
    recording = stopped.value.recording
    answer = amp_regress.explain(trainer, parts.Squaring(), recording=recording, search=False)
    assert answer.reproduced
    assert answer.first_fault.step == callback.watch.first_fault.step == 2
    assert str(answer.first_fault) == str(callback.watch.first_fault)


def test_a_callback_changes_no_result_and_sets_aside_what_is_allowed(a100, tmp_path, capsys):
    parts = lightning_parts()

    class Clamping(parts.Squaring):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            x = batch[0].half()
            return (x * 60000).tanh().float(), batch[1]

    def fit(*callbacks):
        torch.manual_seed(0)
        module = Clamping()
        parts.trainer(tmp_path, callbacks=list(callbacks), max_epochs=1).fit(module, samples())
        return weights_of(module)

    strict = for_lightning.AmpRegressCallback(tmp_path / "recordings")
    assert are_equal(fit(strict), fit())
    assert strict.watch.first_fault.op == "aten::mul"
    capsys.readouterr()
    lenient = for_lightning.AmpRegressCallback(allow="aten::mul")
    fit(lenient)
    assert "amp_regress: no fault in 7 steps on an emulated" in capsys.readouterr().err
    assert math.isfinite(lenient.watch.headroom.bits)


def test_a_trainer_that_was_built_for_the_cpu_is_refused(tmp_path):
    parts = lightning_parts()
    with keeping_accelerate_state():
        on_cpu = hf_trainer(tmp_path, llama(), texts(), use_cpu=True)
        for arguments in [(on_cpu,), (parts.trainer(tmp_path, accelerator="cpu"), parts.Gan())]:
            with pytest.raises(ValueError, match=r"inside `with amp_regress\.emulate"):
                amp_regress.explain(*arguments)


def test_bad_calls_name_the_cause(a100, tmp_path):
    parts = lightning_parts()
    for arguments, message in [
        ((hf_trainer(tmp_path, llama(), texts()), print), "pass it alone"),
        ((parts.trainer(tmp_path),), "comes its lightning.pytorch.LightningModule"),
        ((parts.trainer(tmp_path), parts.Gan()), "Gan has no train_dataloader"),
        ((llama(),), "step must be a function"),
    ]:
        with pytest.raises(TypeError, match=message):
            amp_regress.explain(*arguments)
    with pytest.raises(amp_regress.UnsupportedError, match="devices=1"):
        amp_regress.explain(parts.trainer(tmp_path, strategy="ddp"), parts.Gan(), samples())
    with pytest.raises(TypeError, match="pass a folder"):
        for_lightning.AmpRegressCallback(stop=True)
    with pytest.raises(TypeError, match="stopp"):
        for_lightning.AmpRegressCallback(tmp_path, stopp=True)


def test_the_frameworks_stay_optional():
    program = """
import sys, amp_regress, amp_regress.integrations
amp_regress.explain, amp_regress.Gate
frameworks = {"transformers", "accelerate", "lightning", "pytorch_lightning"}
sys.exit(", ".join(frameworks & sys.modules.keys()) or 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
