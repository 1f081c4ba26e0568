"""torchao's float8 training, unmodified, by each way in."""

import pytest
import torch
from fp8_loops import labelled, mlp, training, with_torchao
from torch import nn

import amp_regress

pytest.importorskip("torchao")

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("gpu", ["ada", "h100", "b200"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_trains_close_to_bf16(gpu, recipe):
    def losses(convert):
        torch.manual_seed(0)
        loop = training(convert(mlp(layer=nn.Linear).cuda()))
        return [loop.step(batch).item() for batch in labelled(12)]

    with amp_regress.emulate(gpu) as emulation:
        in_fp8, in_bf16 = losses(lambda x: with_torchao(x, recipe)), losses(lambda x: x)
    assert in_fp8 != in_bf16
    assert in_fp8 == pytest.approx(in_bf16, rel=0.02)
    assert not emulation.unemulated_ops


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_sound_run_is_explained_as_sound(recipe):
    with amp_regress.emulate("h100"):
        loop = training(with_torchao(mlp(layer=nn.Linear).cuda(), recipe))
        answer = amp_regress.explain(loop.model, loop.step, labelled(20))
    assert answer.ok, answer
    assert "in fp8 on" in str(answer)
    assert answer.headroom.bits > 100


def with_outlier(inputs, step):
    inputs[0] *= 1e7
    return inputs


def test_finer_scales_cure_an_outlier():
    batches = labelled(4, change=with_outlier)
    for _, labels in batches:
        labels[0] = -100
    with amp_regress.emulate("h100"):
        answers = {}
        for recipe in ("tensorwise", "rowwise_with_gw_hp"):
            loop = training(with_torchao(mlp(layer=nn.Linear).cuda(), recipe))
            answers[recipe] = amp_regress.explain(loop.model, loop.step, batches, steps=4)
    finding = answers["tensorwise"].findings[0]
    assert (finding.kind, finding.cause) == ("flushed_values", "fp8_outliers")
    assert set(finding.modules) == {"0", "2"}
    # A weight's gradient sums over the tokens, so there every row holds the outlier.
    cures = [fix.remedy for fix in answers["tensorwise"].fixes]
    assert cures == ["row_scales_and_bf16_weight_gradients"]
    assert answers["rowwise_with_gw_hp"].ok, answers["rowwise_with_gw_hp"]


SCRIPT = """\
import sys, torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 16)).cuda()
convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(sys.argv[1]))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(4):
    x = torch.randn(64, 32, device="cuda")
    x[0] *= float(sys.argv[2])
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(x), x[:, :16].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def test_a_script_is_checked_and_cured(project):
    project.write("train.py", SCRIPT)
    assert "in fp8 on" in project.run("--emulate h100 train.py rowwise 1", status=0).stderr
    answer = project.run("--emulate h100 --explain train.py tensorwise 1e7", status=1).answer
    assert (answer["findings"][0]["kind"], answer["findings"][0]["module"]) == (
        "flushed_values",
        "0",
    )
    assert [(fix["kind"], fix.get("modules")) for fix in answer["fixes"]][-1] == (
        "bf16_modules",
        ["0"],
    )
