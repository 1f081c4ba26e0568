"""A fault has the user's line, and `allow` sets it aside."""

import inspect

import pytest
import torch
from loops import Squaring, labelled, mlp, training
from torch import nn

import amp_regress


@pytest.fixture(autouse=True)
def _on_an_a100(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with amp_regress.emulate("a100"):
        torch.manual_seed(0)
        yield


def here():
    return inspect.currentframe().f_back.f_lineno


def test_a_backward_op_has_the_line_of_its_forward_op():
    model = nn.Linear(4, 4).cuda()
    with amp_regress.watch(model) as watch:
        y = model(torch.ones(4)).abs()
        root, line = (0 * y).sqrt(), here()
        (root + y).sum().backward()
    fault = watch.first_fault
    assert (fault.phase, fault.file, fault.line) == ("backward", __file__, line)
    assert fault.code == "root, line = (0 * y).sqrt(), here()"
    assert fault.code in str(fault)
    assert "outside any submodule" not in str(fault)


def gelu_then_overflow(allow):
    from transformers.activations import NewGELUActivation

    model = nn.ModuleDict({"mlp": nn.ModuleDict({"act": NewGELUActivation()})})
    with amp_regress.watch(model, allow=allow) as watch:
        y = model.mlp.act(torch.full((4,), 100.0).half())
        (y * 1000).sum()
    return watch.first_fault


def test_a_fault_in_a_library_also_has_the_users_line():
    fault = gelu_then_overflow(None)
    assert fault.file.endswith("transformers/activations.py")
    assert fault.called_from[0] == __file__
    assert "y = model.mlp.act(" in str(fault)


@pytest.mark.parametrize(
    ("allow", "is_allowed"),
    [
        ("mlp", True),
        (["*.act"], True),
        ("aten::pow", True),
        ("activations.py", True),
        ("act pow", True),
        ({"module": "mlp.act", "op": "pow"}, True),
        ("act aten::mul", False),
        ("op=act", False),
        ("lp.act", False),
        ("vations.py", False),
    ],
)
def test_allow(allow, is_allowed):
    assert gelu_then_overflow(allow).op == ("aten::mul" if is_allowed else "aten::pow")


def test_allow_in_pyproject(tmp_path):
    file = tmp_path / "pyproject.toml"
    file.write_text('[tool.amp_regress]\nallow = [{op = "pow"}]')
    assert gelu_then_overflow(None).op == "aten::mul"
    for text, message in (
        ("alow = []", "has alow"),
        ("allow = [", "Invalid"),
        ("allow = 3", "not 3"),
    ):
        file.write_text(f"[tool.amp_regress]\n{text}")
        with pytest.raises(ValueError, match=f"pyproject.toml: .*{message}"):
            gelu_then_overflow(None)


def test_allow_does_not_make_a_nan_loss_healthy():
    loop = training(Squaring())
    answer = amp_regress.explain(loop.model, loop.step, labelled(), allow="square", search=False)
    assert (answer.outcome, answer.first_fault.module) == ("nonfinite_loss", "square")


def test_an_exception_is_shown_and_is_no_failure_of_fp32():
    loop = training(mlp())

    def step(batch):
        return loop.step(batch) + {}["lable"]

    answer = amp_regress.explain(loop.model, step, labelled())
    assert (answer.cause, answer.error.type, answer.error.file) == (
        "exception",
        "KeyError",
        __file__,
    )
    assert answer.error.code in str(answer)


def test_a_whole_kind_of_module_is_kept_in_fp32():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.wi, self.wo = nn.Linear(8, 8), nn.Linear(8, 8)
            self.wo.weight.data *= 1e5

        def forward(self, x):
            return x + nn.functional.normalize(self.wo(10 * self.wi(x)), dim=-1)

    loop = training(nn.Sequential(Block(), Block(), Block()), init_scale=8.0)
    fixes = amp_regress.explain(loop.model, loop.step, labelled(), steps=3).fixes
    (fix,) = (each for each in fixes if each.kind == "fp32_modules")
    assert fix.modules == ["0.wo", "1.wo", "2.wo"]
    assert fix.change.startswith("Keep every wo in fp32")
    exec(fix.pytorch, {"amp_regress": amp_regress, "model": loop.model})
    assert amp_regress.explain(loop.model, loop.step, labelled(), steps=3).ok
