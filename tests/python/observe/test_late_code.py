"""Damage in code that first runs between the shadow's steps, or whose cast was never seen."""

import pytest

WAVES = """
import torch
from torch import nn
torch.manual_seed(0)
class Waves(nn.Linear):
    def forward(self, times):
        angles = (times * torch.logspace(0, -1, 16).cuda()).to({dtype})
        return super().forward(angles.sin().float())
waves, first = Waves(16, 16).cuda(), nn.Linear(16, 16).cuda()
bf16 = torch.autocast("cuda", torch.bfloat16)
def evaluate():
    with torch.no_grad(), bf16:
        waves(2000 * torch.rand(32, 1).cuda())
"""
BY_DTYPE = pytest.mark.parametrize(("dtype", "status"), [("torch.bfloat16", 1), ("torch.float", 0)])


def lines_at_fault(project, source, status):
    project.write("run.py", source)
    return [each["line"] for each in project.run("run.py", status).answer["findings"]]


@BY_DTYPE
def test_the_last_stage_of_a_pipeline(project, dtype, status):
    stages = """
with torch.no_grad(), bf16:
    for x in torch.randn(22, 8, 16).cuda():
        first(x)
evaluate()
"""
    assert lines_at_fault(project, WAVES.format(dtype=dtype) + stages, status) == [7] * status


@BY_DTYPE
def test_an_evaluation_on_longer_inputs_than_training_has(project, dtype, status):
    training = """
optimizer = torch.optim.SGD(waves.parameters(), 1e-3)
for times in torch.rand(7, 8, 1).cuda():
    with bf16:
        waves(times).float().square().mean().backward()
    optimizer.step()
for _ in range(5):
    evaluate()
"""
    assert lines_at_fault(project, WAVES.format(dtype=dtype) + training, status) == [7] * status


@pytest.mark.parametrize(("cast", "status"), [("", 1), (".float()", 0)])
def test_a_loss_term_after_its_warm_up(project, cast, status):
    source = f"""
        import torch
        torch.manual_seed(0)
        model = torch.nn.Linear(16, 32).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for step, x in enumerate(torch.randn(30, 64, 16).cuda()):
            with torch.autocast("cuda", torch.bfloat16):
                y = model(x)
            loss = y.float().square().mean()
            if step >= 20:
                z = y{cast} + 8
                loss = loss + 10 * ((z * z).mean(0) - z.mean(0) ** 2 - 1).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        """
    assert lines_at_fault(project, source, status) == [12] * status


@pytest.mark.parametrize(
    ("column", "status"), [("2010 + i % 13", 1), ("2010.3", 0), ("i % 13", 0), ("100 * i", 0)]
)
def test_a_column_that_torch_tensor_has_rounded(project, column, status):
    source = f"""
        import torch
        x = torch.tensor([[{column}, i / 64] for i in range(64)], dtype=torch.bfloat16).cuda()
        model = torch.nn.Linear(2, 4).cuda()
        with torch.no_grad():
            model(x.float())
        """
    assert lines_at_fault(project, source, status) == [6] * status
