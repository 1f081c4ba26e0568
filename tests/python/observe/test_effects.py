"""Every finding says how much it matters, and a line that does not matter is no finding."""

import pytest
import torch
from reported_loops import BF16, REPORTS, classes, perceptron, stepping
from torch.nn import functional
from variant_loops import VARIANTS

import amp_regress


@pytest.fixture(autouse=True)
def _on_an_a100():
    torch.manual_seed(0)
    with amp_regress.emulate("a100"):
        yield


def findings_of(model, step, batches, steps=5):
    with amp_regress.watch(model) as watch:
        for batch in batches[:steps]:
            step(batch)
    return watch.findings


@pytest.mark.parametrize("name", [*REPORTS, *VARIANTS])
def test_a_finding_has_less_error_without_its_line(name):
    loop = REPORTS[name][0](False) if name in REPORTS else VARIANTS[name][0](BF16)
    findings = findings_of(*loop)
    assert findings
    for finding in findings:
        assert 0 <= finding.effect.without < 0.95 * finding.effect.error
        assert "; with" in str(finding)


def test_the_error_of_lost_updates_is_that_of_the_real_change():
    weights = torch.nn.Parameter(torch.linspace(0.01, 1, 200).to(BF16))
    optimizer = torch.optim.SGD([weights], 2**-12)
    start = weights.detach().double()

    def step(_):
        weights.sum().backward()
        optimizer.step()

    (finding,) = findings_of(torch.nn.ParameterList([weights]), step, [None])
    error = (weights.double() - (start - 2**-12)).square().mean().sqrt().item() / 2**-12
    assert finding.effect.on == "state"
    assert finding.effect.error == pytest.approx(error)
    assert finding.effect.without < 1e-3


def weighted_by(weights_of):
    model = perceptron()

    def loss_of(x, y):
        losses = functional.cross_entropy(model(x), y, reduction="none")
        return (losses * weights_of(losses)).mean()

    return model, stepping(model, loss_of), classes(5, rows=512)


def positions():
    return (torch.arange(512) + 1000).to(BF16).float()


@pytest.mark.parametrize(
    ("weights_of", "expected"),
    [
        (lambda _: 1 + positions() / 1e4, []),
        (lambda _: 1 + positions().sin(), ["merged_values"]),
    ],
    ids=["a ramp", "a phase"],
)
def test_merged_positions_count_by_what_depends_on_them(weights_of, expected):
    assert [each.kind for each in findings_of(*weighted_by(weights_of))] == expected


@pytest.mark.parametrize(("weight", "expected"), [(1e-6, []), (1e-2, ["long_sums"])])
def test_a_long_sum_counts_by_what_depends_on_it(weight, expected):
    loop = weighted_by(lambda _: 1 + weight * sum(torch.rand(700, 1).to(BF16)).float())
    assert [each.kind for each in findings_of(*loop)] == expected


def on_the_side(values):
    return 1 + values.float() / 1e6


def padding_masked(_):
    ids = torch.tensor([50256, 17] * 256).to(BF16)
    return on_the_side(ids) * (ids.float() != 50256)


def equal_times_paired(_):
    times = (torch.arange(512.0) + 1000).to(BF16)
    return on_the_side(times) * (times[:, None] == times).float().sum(1)


def future_masked(_):
    times = (torch.arange(512.0) + 1000).to(BF16)
    return on_the_side(times) * (times[:, None] >= times).float().mean(1)


def divided_by_a_number(_):
    count = sum(torch.rand(700, 1).to(BF16))
    return on_the_side(count) / count.item()


def parities_in_python(_):
    times = (torch.arange(512.0, device="cuda") + 1000).to(BF16)
    return on_the_side(times) * torch.tensor([1 + each % 2 for each in times.tolist()]).cuda()


@pytest.mark.parametrize(
    "weights_of",
    [padding_masked, equal_times_paired, future_masked, divided_by_a_number, parities_in_python],
)
def test_a_harmless_use_does_not_clear_a_line_whose_other_use_is_not_followed(weights_of):
    (finding, *_) = findings_of(*weighted_by(weights_of))
    assert finding.code.endswith(("to(BF16)", "to(BF16))"))
    assert finding.effect.error > 0.1
    assert "aten::" not in str(finding)
