"""A bug that is written in another way is still the same bug, and its fix is still silent.

Each function draws its sizes and spellings from `draw`, and takes the dtype of the part at fault.
"""

import copy
import random

import pytest
import torch
from reported_loops import BF16, classes, perceptron, stepping
from torch import nn
from torch.nn import functional

import amp_regress

CASTS = [
    lambda x, dtype: x.to(dtype),  # At fault.
    lambda x, dtype: x.type_as(torch.zeros(1, dtype=dtype)),  # At fault.
    lambda x, dtype: torch.empty(x.shape, dtype=dtype).copy_(x),  # At fault.
]
DIFFERENCES = [torch.sub, lambda a, b: a + -b, lambda a, b: a.clone().sub_(b)]


class Holding(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs)


def training(draw, loss_of, batches, *layers, rate=3e-3):
    """The loss is computed inside a module, or outside all."""
    model = Holding(loss_of, *layers)
    return model, stepping(model, draw.choice([model, loss_of]), rate=rate, dtype=None), batches


def summed_log_probabilities(draw, dtype):
    cast, minus = draw.choice(CASTS), draw.choice(DIFFERENCES)
    policy = nn.Embedding(32, 32)
    reference = copy.deepcopy(policy).requires_grad_(False)

    def loss_of(tokens):
        ours, theirs = (
            cast(each.weight.log_softmax(1)[tokens, tokens.roll(1, -1)].sum(-1), dtype)
            for each in (policy, reference)
        )
        margins = minus(ours, theirs).float()
        return functional.softplus(0.3 * (margins[1] - margins[0])).mean()

    batches = [(x,) for x in torch.randint(32, (5, 2, 16, draw.choice([400, 1500, 4000])))]
    return training(draw, loss_of, batches, policy, rate=2e-2)


def biased_router(draw, dtype):
    cast, experts, level = draw.choice(CASTS), draw.choice([8, 16, 64]), draw.uniform(16, 60)
    pick = draw.choice(
        [
            lambda scores: scores.argmax(1),
            lambda scores: scores.max(1).indices,
            lambda scores: scores.topk(2).indices[:, 0],
            lambda scores: scores.neg().sort().indices[:, 0],
            lambda scores: scores.T.argmax(0),
        ]
    )
    router, table = nn.Linear(16, experts), nn.Embedding(experts, 4)

    def loss_of(x, y):
        chosen = pick(cast(router(x).sigmoid() + level, dtype))
        return functional.cross_entropy(table(chosen), y)

    return training(draw, loss_of, classes(5, rows=128), router, table)


def running_count(draw, dtype):
    terms, width = draw.choice([700, 1200]), draw.choice([1, 4])
    add = draw.choice(
        [
            lambda total, row: total.add_(row[0]),  # At fault.
            lambda total, row: total + row[0],  # At fault.
            lambda total, row: total.addcmul_(row[0], row[0]),  # At fault.
            lambda total, row: total.addmv_(row.T, row[0, :1]),  # At fault.
        ]
    )
    net = perceptron()

    def loss_of(x, y):
        total, row = torch.zeros(width, dtype=dtype), torch.ones(1, width, dtype=dtype)
        for _ in range(terms):
            total = add(total, row)
        return functional.cross_entropy(net(x), y) * total.float().mean() / terms

    return training(draw, loss_of, classes(2), net)


def late_positions(draw, dtype):
    cast, start = draw.choice(CASTS), draw.choice([1000, 4000, 30_000])
    wave = draw.choice([torch.sin, torch.cos, lambda t: torch.polar(torch.ones_like(t), t).real])
    net = perceptron()

    def loss_of(x, y):
        times = cast(start + 100 * torch.rand(len(x), 1), dtype)
        return functional.cross_entropy(net(x * wave(times.float())), y)

    return training(draw, loss_of, classes(5), net)


def forecast_at_a_high_level(draw, dtype):
    cast, level = draw.choice(CASTS), draw.choice([300, 1e4, 1e6])
    net = perceptron(16, draw.choice([8, 48])).cuda()
    model = Holding(lambda x: cast(level * (1 + net(x) / 300), dtype), net)
    return model, torch.no_grad()(lambda batch: model(batch[0])), classes(2)


def adapter_merged_and_taken_out(draw, dtype):
    base, net = nn.Linear(16, 16).to(dtype).requires_grad_(False), perceptron()
    merge = draw.choice(
        [
            lambda delta: base.weight.add_(delta).sub_(delta),  # At fault.
            lambda delta: base.weight.data.add_(delta).add_(delta, alpha=-1),  # At fault.
        ]
    )
    size = draw.choice([0.01, 0.1])

    def loss_of(x, y):
        merge((size * torch.randn(16, 16)).to(dtype))
        return functional.cross_entropy(net(base(x.to(dtype)).float()), y)

    return training(draw, loss_of, classes(5), base, net)


def ranking_after_the_model(draw, dtype):
    cast, net = draw.choice(CASTS), perceptron(16, draw.choice([16, 50])).cuda()
    model = Holding(lambda x: cast((9 + 4 * net(x)).sigmoid(), dtype), net)
    pick = draw.choice([lambda x: x.argmax(1), lambda x: x.argsort(1, descending=True)])
    return model, torch.no_grad()(lambda batch: pick(model(batch[0]))), classes(2)


def neighbours_far_from_the_origin(draw, dtype):
    cast, minus, shift = draw.choice(CASTS), draw.choice(DIFFERENCES), draw.choice([300, 5000])
    model = perceptron(16, 1).cuda()

    @torch.no_grad()
    def step(batch):
        places = cast(shift * (1 + model(batch[0]) / 10), dtype).expand(-1, len(batch[0]))
        return minus(places, places.T).abs() < shift / 1000

    return model, step, classes(2)


def units_restored_after_the_model(draw, dtype):
    cast, level, model = draw.choice(CASTS), draw.choice([300, 1e5]), perceptron(16, 24).cuda()
    step = lambda batch: cast(level * (1 + model(batch[0]) / 300), dtype).float()  # noqa: E731
    return model, torch.no_grad()(step), classes(2)


def positions_in_buckets(draw, dtype):
    cast, side = draw.choice(CASTS), draw.choice([70, 90, 150])
    find = draw.choice([torch.bucketize, lambda x, ends, **how: torch.searchsorted(ends, x, **how)])
    table = nn.Embedding(side + 1, 4)

    def loss_of(x, y):
        places = torch.arange(side) / side
        ids = find(cast(places, dtype).float(), places, right=True)
        return functional.cross_entropy(table(ids)[: len(y)] + x[:, :4], y)

    return training(draw, loss_of, classes(2), table)


def findings_in(bug, seed, dtype):
    torch.manual_seed(seed)
    with amp_regress.emulate("a100"):
        model, step, batches = bug(random.Random(seed), dtype)
        with amp_regress.watch(model) as watch:
            for batch in batches:
                step(batch)
    return watch.findings


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "bug",
    [
        summed_log_probabilities,
        biased_router,
        running_count,
        late_positions,
        forecast_at_a_high_level,
        adapter_merged_and_taken_out,
        ranking_after_the_model,
        units_restored_after_the_model,
        positions_in_buckets,
        neighbours_far_from_the_origin,
    ],
)
def test_a_rewrite_keeps_the_verdict(bug, seed):
    findings = findings_in(bug, seed, BF16)
    at_fault = [each for each in findings if each.code.endswith("# At fault.")]
    assert at_fault, findings
    assert at_fault[0].effect.without < at_fault[0].effect.error / 2
    assert not findings_in(bug, seed, torch.float32)
