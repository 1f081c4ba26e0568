"""Loops in which nothing is wrong, and which come close to one kind of finding or another.

Each function takes autocast's dtype, and gives `(model, step, batches)`.
"""

import copy

import torch
from reported_loops import BF16, classes, perceptron, stepping
from torch import nn
from torch.nn import functional

SOUND = {}


def sound(build):
    SOUND[build.__name__] = build
    return build


def sinusoids(t, count=16):
    angles = t.float()[:, None] * 1e4 ** (-torch.arange(count) / count)
    return torch.cat([angles.sin(), angles.cos()], 1)


class Attention(nn.Module):
    """By hand, with rotary positions in fp32 and a mask of the lowest value."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.layer_scale = nn.Parameter(torch.full((32,), 1e-5))

    def forward(self, x):
        length = x.shape[1]
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        sin, cos = sinusoids(torch.arange(length)).to(q.dtype).repeat_interleave(2, 1).chunk(2, 1)
        q, k = (each * cos + each.flip(-1) * sin for each in (q, k))
        mask = torch.full((length, length), torch.finfo(q.dtype).min / 2, dtype=q.dtype).triu(1)
        return x + self.layer_scale * self.out((q @ k.mT / 32**0.5 + mask).softmax(-1) @ v)


@sound
def transformer(dtype):
    model = nn.Sequential(nn.Embedding(20, 32), Attention(), Attention(), nn.Linear(32, 20))

    def loss_of(ids):
        return functional.cross_entropy(model(ids).mT, (ids + 1) % 20)

    return (
        model,
        stepping(model, loss_of, dtype=dtype),
        [(x,) for x in torch.randint(20, (20, 1, 80))],
    )


@sound
def convolutional(dtype):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    )

    def loss_of(pixels, y):
        return functional.cross_entropy(model(pixels.to(dtype) / 255 - 0.5), y, label_smoothing=0.1)

    batches = [(torch.randint(256, (8, 3, 8, 8)), torch.randint(4, (8,))) for _ in range(20)]
    return model, stepping(model, loss_of, dtype=dtype), batches


@sound
def diffusion(dtype):
    model = perceptron(48, 16).cuda()
    average = copy.deepcopy(model).requires_grad_(False)
    signal = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)

    def loss_of(x, _):
        t, noise = torch.randint(1000, (len(x),)), torch.randn_like(x)
        mixed = signal[t, None].sqrt() * x + (1 - signal[t, None]).sqrt() * noise
        return ((model(torch.cat([mixed, sinusoids(t)], 1)) - noise) ** 2).mean()

    def follow(_):
        for mean, now in zip(average.parameters(), model.parameters(), strict=True):
            mean.sub_(1e-4 * (mean - now))

    return model, stepping(model, loss_of, follow, dtype=dtype), classes()


@sound
def lora(dtype):
    """The adapter's output starts far below the rounding of the frozen layer's."""
    base = nn.Linear(16, 4).to(dtype).requires_grad_(False)
    adapter = nn.Sequential(nn.Linear(16, 2, bias=False), nn.Linear(2, 4, bias=False))
    nn.init.zeros_(adapter[1].weight)
    model = nn.ModuleList([base, adapter])

    def loss_of(x, y):
        out = base(x)
        out += adapter(x) * 2
        return functional.cross_entropy(out, y)

    return model, stepping(model, loss_of, rate=1e-4, dtype=dtype), classes()


@sound
def adversarial(dtype):
    model = nn.ModuleDict({"maker": perceptron(8, 2), "critic": perceptron(2, 1)}).cuda()
    optimizers = [
        torch.optim.Adam(each.parameters(), 1e-2, (0.5, 0.999)) for each in model.values()
    ]
    scaler = torch.amp.GradScaler(init_scale=1024, enabled=dtype != BF16)

    def step(batch):
        for sign, optimizer in zip((-1, 1), optimizers, strict=True):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype):
                gap = model.critic(model.maker(torch.randn(32, 8))) - model.critic(batch[0]).mean()
                loss = functional.softplus(sign * gap).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        scaler.update()
        return loss

    return model, step, [(2 + x,) for x in torch.randn(60, 32, 2)]


@sound
def overfit(dtype):
    """The residual ends at the level of rounding, and the loss near zero."""
    model = perceptron()
    step = stepping(model, lambda x, y: ((model(x) - y) ** 2).mean(), rate=2e-2, dtype=dtype)
    return model, step, [(torch.randn(4, 16), torch.randn(4, 4))] * 200


@sound
def policy_gradient(dtype):
    """Log-probabilities in fp32 on both sides, as logit minus logsumexp, after large logits."""
    model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 64))
    nn.init.constant_(model[1].bias, 10)
    reference = copy.deepcopy(model).cuda().requires_grad_(False)

    def chosen(network, prompt, answer):
        logits = network(prompt).float()
        return logits.gather(-1, answer[..., None])[..., 0] - logits.logsumexp(-1)

    def loss_of(prompt, answer):
        new, old = chosen(model, prompt, answer), chosen(reference, prompt, answer)
        gain = (new - old).exp().clamp(0.8, 1.2) * ((answer % 4 == prompt % 4).float() - 0.25)
        return (0.04 * ((old - new).exp() - (old - new) - 1) - gain).mean()

    batches = [(torch.randint(32, (8, 16)), torch.randint(64, (8, 16))) for _ in range(20)]
    return model, stepping(model, loss_of, rate=1e-4, dtype=dtype), batches


@sound
def quantised(dtype):
    """A straight-through estimator, and a mean over lengths that bf16 cannot all hold."""
    model = nn.ModuleDict({"encode": nn.Linear(16, 8), "decode": nn.Linear(8, 16)})

    def loss_of(x, _):
        z = model.encode(x)
        z = z + ((z * 100).round() / 100 - z).detach()
        lengths = torch.arange(400, 432)[:, None].to(z.dtype).clamp(min=1)
        return functional.mse_loss(model.decode(400 * z / lengths), x)

    return model, stepping(model, loss_of, dtype=dtype), classes()


@sound
def self_distillation(dtype):
    """The student starts as its teacher, and moves away by less than a rounding."""
    model = perceptron().cuda()
    teacher = copy.deepcopy(model).requires_grad_(False)

    def loss_of(x, y):
        out, wanted = model(x), teacher(x)
        apart = functional.mse_loss(out, wanted) + (out - wanted).square().mean()
        return functional.cross_entropy(out, y) + apart

    return model, stepping(model, loss_of, rate=1e-5, dtype=dtype), classes()


@sound
def measurements(dtype):
    """Whole numbers that 16 bits cannot all hold, and that count only by their size."""
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), perceptron())

    def loss_of(x, y):
        return functional.cross_entropy(model((1000 * x).abs().round()), y)

    return model, stepping(model, loss_of, dtype=dtype), classes()


@sound
def subtracted_mask(dtype):
    model = perceptron(16, 8)

    def loss_of(x, y):
        hidden = (torch.arange(8) >= 6).to(dtype)
        return functional.cross_entropy(model(x) / 100 - 65500 * hidden, y)

    return model, stepping(model, loss_of, dtype=dtype), classes()


@sound
def recovered_branch(dtype):
    """Both sides of the difference have the stream's one rounding."""
    model = nn.ModuleList([nn.Linear(16, 16), perceptron()])

    def loss_of(x, y):
        stream = model[0](x).float()
        return functional.cross_entropy(model[1](1000 * ((stream + x / 1000) - stream)), y)

    return model, stepping(model, loss_of, dtype=dtype), classes()


def bf16_weights(apply):
    """Adam's direction at a fine-tuning rate, with moments in bf16. `apply` makes the update."""
    model = perceptron().cuda().to(BF16)

    class Adam(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                state = self.state[p]
                if not state:
                    state.update({key: torch.zeros_like(p) for key in ("m", "v", "rest")})
                    state["master"] = p.float()
                state["m"].lerp_(p.grad, 0.1)
                state["v"].mul_(0.99).addcmul_(p.grad, p.grad, value=0.01)
                apply(p, -2e-5 * state["m"] / (state["v"].sqrt() + 1e-8), state)

    optimizer = Adam(model.parameters(), {})

    def step(batch):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(batch[0].to(BF16)).float(), batch[1])
        loss.backward()
        optimizer.step()
        return loss

    return model, step, classes()


def by_random_bits(p, update, _):
    bits = (p.float() + update).view(torch.int32)
    p.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32))


def by_added_noise(p, update, _):
    exact = p.float() + update
    spacing = 2 ** (exact.abs().log2().floor() - 7)
    p.copy_(exact + spacing * (torch.rand_like(exact) - 0.5))


def by_kahan_in_place(p, update, state):
    state["rest"].add_(update)
    before = p.clone()
    p.add_(state["rest"])
    state["rest"].add_(before.sub_(p))


def by_kahan_out_of_place(p, update, state):
    wanted = update - state["rest"]
    total = p + wanted
    state["rest"] = (total - p) - wanted
    p.copy_(total)


def by_error_feedback(p, update, state):
    exact = p.float() + state["rest"] + update
    p.copy_(exact)
    state["rest"].copy_(exact - p.float())


def by_master_weights(p, update, state):
    p.copy_(state["master"].add_(update))


CURES = [
    by_random_bits,
    by_added_noise,
    by_kahan_in_place,
    by_kahan_out_of_place,
    by_error_feedback,
    by_master_weights,
]
