"""One bug gets one place and one cause, as a cell, a step function, a script or a trainer."""

import json
from pathlib import Path

import lightning
import pytest
import same_bugs
import torch
import transformers
from same_bugs import BATCH, STEPS
from trainers import lightning_parts

import amp_regress
from amp_regress._rerun.accelerate_state import keeping_accelerate_state
from amp_regress._torch.tf32 import tf32

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:Detected call of")

SOURCE = Path(same_bugs.__file__).read_text()
BUGS = {
    "ScoreOverflow": (
        "attention_score_overflow/emu_a100/fp16/none/dynamic",
        ("result_too_large", "forward", "attention", "aten::bmm"),
        "torch.bmm(keys, keys.mT)",
    ),
    "EarlyClipping": (
        "clip_before_unscale/emu_a100/fp16/none/dynamic",
        ("changed_while_scaled", "update", "fc1", "aten::mul_"),
        "each.grad.mul_(1 / norm)",
    ),
    "Registration": (
        "tf32_coordinates/emu_a100/tf32/none/off",
        ("lost_precision", "forward", "rotation", "aten::mm"),
        "torch.mm(points, self.matrix)",
    ),
    "EagerSchedule": (
        "scheduler_on_skipped_steps/emu_a100/fp16/none/dynamic",
        ("advanced_on_skipped_step", None, None, None),
        None,
    ),
}


def cause_and_place(answer):
    fault = answer["first_fault"] or {}
    return answer["cause"], fault.get("phase"), fault.get("module"), fault.get("op")


def expect(answer, bug):
    _, expected, code = BUGS[bug]
    assert cause_and_place(answer) == expected
    assert code is None or code in answer["first_fault"]["code"]
    assert answer["status"] == 1


def step_function(kind, folder):
    return same_bugs.training(kind)


def hf_trainer(kind, folder):
    class Trainer(transformers.Trainer):
        def training_step(self, *arguments):
            loss = super().training_step(*arguments)
            self.model.after_backward()
            return loss

    model = kind()
    data = model.dataset()
    arguments = transformers.TrainingArguments(
        folder,
        fp16=kind.is_fp16,
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        max_grad_norm=0,
    )
    optimizers = model.cuda().optimizers_of_its_own()
    return (Trainer(model, arguments, train_dataset=data, optimizers=optimizers),)


def lightning_trainer(kind, folder):
    class Module(kind, lightning.LightningModule):
        on_after_backward = kind.after_backward

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            optimizer, scheduler = self.optimizers_of_its_own()
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    module = Module()
    trainer = lightning_parts().trainer(folder, precision="16-mixed" if kind.is_fp16 else "32-true")
    return trainer, module, torch.utils.data.DataLoader(module.dataset(), BATCH)


@pytest.mark.parametrize("bug", BUGS)
def test_a_cell(amp, bug):
    cell, expected, _ = BUGS[bug]
    amp(f"explain {cell} --out out")
    assert cause_and_place(json.loads((amp.folder / "out/explain.json").read_text())) == expected


@pytest.mark.parametrize("way", [step_function, hf_trainer, lightning_trainer])
@pytest.mark.parametrize("bug", BUGS)
def test_in_this_process(tmp_path, bug, way):
    torch.manual_seed(0)
    with keeping_accelerate_state(), amp_regress.emulate("a100"), tf32(True):
        arguments = way(getattr(same_bugs, bug), tmp_path)
        answer = amp_regress.explain(*arguments, steps=STEPS, search=False)
    if (bug, way) == ("EagerSchedule", hf_trainer):  # It holds its schedule on a skipped step.
        assert answer.ok
    else:
        expect(json.loads(answer.to_json()), bug)


@pytest.mark.parametrize("bug", BUGS)
def test_a_script(project, bug):
    project.write("train.py", SOURCE)
    answer = project.run(f"--explain train.py {bug}", 1).answer
    expect(answer, bug)
    assert answer["fixes"]
