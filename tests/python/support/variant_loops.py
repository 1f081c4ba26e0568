"""Other spellings of each kind of finding. Each function takes the dtype of the part at fault."""

import copy

import torch
from reported_loops import BF16, bf16, classes, perceptron, stepping
from torch import nn
from torch.nn import functional

VARIANTS = {}


def variant(kind):
    def register(build):
        VARIANTS[build.__name__] = (build, kind)
        return build

    return register


def classifying(prepare=lambda x, _: x, after=None, rows=32, inputs=16):
    model = perceptron(inputs)

    def loss_of(x, y):
        return functional.cross_entropy(model(prepare(x, y)), y)

    return model, stepping(model, loss_of, after and (lambda _: after(model))), classes(5, rows)


def regressing(loss_of):
    model = perceptron(16, 4)
    return model, stepping(model, lambda x, _: loss_of(model(x), x[:, :4])), classes(5)


@variant("lost_updates")
def average_whose_two_roundings_cancel(dtype):
    kept = []

    def follow(model):
        kept[:] = kept or [model[0].weight.to(dtype, copy=True)]
        kept[0].mul_(0.99).add_(model[0].weight.to(dtype), alpha=0.01)

    return classifying(after=follow)


@variant("lost_updates")
def mean_that_a_hook_keeps_by_its_count(dtype):
    model, step, batches = classifying()
    kept = {"mean": torch.randn(32).to(dtype), "count": 900}

    def collect(module, inputs):
        news = inputs[0].detach().mean(0).to(dtype)
        kept["mean"] = (kept["mean"] * kept["count"] + news) / (kept["count"] + 1)
        kept["count"] += 1

    model[2].register_forward_pre_hook(collect)
    return model, step, batches


@variant("lost_updates")
def counts_by_index(dtype):
    counts = torch.full((4,), 5000.0, dtype=dtype)

    def count(x, y):
        counts[y] += 1
        return x

    return classifying(count)


@variant("lost_updates")
def counts_by_index_add(dtype):
    counts = torch.full((4,), 5000.0, dtype=dtype)
    return classifying(lambda x, y: (counts.index_add_(0, y, counts.new_ones(32)), x)[1])


@variant("lost_updates")
def small_random_steps(dtype):
    weights = torch.randn(64, dtype=dtype)
    return classifying(after=lambda _: weights.add_(torch.randn_like(weights), alpha=1e-6))


@variant("merged_values")
def stored_ramp(dtype):
    bias = (torch.arange(1024.0) / 2).to(dtype)
    return classifying(lambda x, _: x + ((x @ x.T) + bias).softmax(-1) @ x, rows=1024)


@variant("merged_values")
def ids_that_are_compared(dtype):
    return classifying(lambda x, _: x * (torch.randint(50_000, (32, 1)).to(dtype) % 2))


@variant("merged_values")
def latitudes(dtype):
    place = torch.tensor([37.7, -122.4])
    return classifying(lambda x, _: (place + 0.1 * x[:, :2]).to(dtype).float() - place, inputs=2)


@variant("cancellation")
def pressures(dtype):
    return regressing(lambda out, x: functional.mse_loss(out.to(dtype) + 1013, x + 1013))


@variant("cancellation")
def log_of_a_complement(dtype):
    return regressing(lambda out, x: (1 - (out + 8 * x).to(dtype).sigmoid() + 1e-7).log().mean())


def scoring(network, prompt, answer, dtype=torch.float32, autocasts=True):
    with bf16(autocasts):
        logits = 4 * network(prompt)
    return logits.to(dtype).log_softmax(-1).gather(-1, answer[..., None])[..., 0]


def language_model():
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 64)).cuda()
    return model, [tuple(each) for each in torch.randint(32, (5, 3, 4, 64))]


@variant("cancellation")
def preferences(dtype):
    """The policy starts as its reference, so the summed log-probabilities differ by exactly 0."""
    model, batches = language_model()
    reference = copy.deepcopy(model).requires_grad_(False)

    def loss_of(prompt, *answers):
        chosen, rejected = (
            scoring(model, prompt, each, dtype).sum(1)
            - scoring(reference, prompt, each, dtype).sum(1)
            for each in answers
        )
        return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    return model, stepping(model, loss_of, rate=1e-5, dtype=None), batches


@variant("disagreement")
def stored_rollouts(dtype):
    """The rollouts were scored in fp32. With fp32 as the dtype, they were scored as training is."""
    model, batches = language_model()
    with torch.no_grad():
        batches = [(p, a, scoring(model, p, a, autocasts=dtype != BF16)) for p, a, _ in batches]

    def loss_of(prompt, answer, old):
        return -((scoring(model, prompt, answer) - old).exp() * (answer % 2 - 0.5)).mean()

    return model, stepping(model, loss_of, rate=1e-4, dtype=None), batches


@variant("long_sums")
def discounted_return(dtype):
    def loss_of(out, x):
        total = torch.zeros(4, dtype=dtype)
        for _ in range(300):
            total = 1 + 0.997 * total
        return functional.mse_loss(out.float(), x * total / 200)

    return regressing(loss_of)


@variant("lost_constants")
def discount(dtype):
    return regressing(
        lambda out, x: functional.mse_loss(out.float(), (x.to(dtype) * 0.999).float())
    )


@variant("lost_constants")
def stored_schedule(dtype):
    signal = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0).to(dtype)
    return classifying(lambda x, _: x * (1 - signal[torch.randint(1000, (32, 1))]).sqrt())
