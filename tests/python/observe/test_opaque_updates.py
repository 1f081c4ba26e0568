"""An optimiser whose kernel is not PyTorch's is judged by the weights before and after."""

import pytest
import torch

from amp_regress import emulate, watch


@torch.library.custom_op("amp_regress_test::sign_step", mutates_args=["weight"])
def sign_step(weight: torch.Tensor, gradient: torch.Tensor, rate: float) -> None:
    weight.copy_(weight.float() - rate * gradient.sign().float())


class SignDescent(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            sign_step(weight, weight.grad, self.param_groups[0]["lr"])


@pytest.mark.parametrize(("rate", "kinds"), [(1e-6, ["lost_updates"]), (1e-3, [])])
def test_updates_that_are_too_small_are_found(rate, kinds):
    torch.manual_seed(0)
    with emulate("a100"):
        model = torch.nn.Linear(256, 64, bias=False).to("cuda", torch.bfloat16)
        optimizer = SignDescent(model.parameters(), {"lr": rate})
        with watch(model) as seen:
            for _ in range(3):
                model(torch.randn(8, 256).to(model.weight)).float().square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert [finding.kind for finding in seen.findings] == kinds
