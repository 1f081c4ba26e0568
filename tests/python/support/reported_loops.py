"""Public bug reports of damage that stays finite, each rebuilt as a small loop with its fix.

Each function gives `(model, step, batches)`. Call it inside `amp_regress.emulate`.
"""

import math

import torch
from torch import nn
from torch.nn import functional

BF16 = torch.bfloat16
REPORTS = {}


def report(source, kind):
    def register(build):
        REPORTS[build.__name__] = (build, kind, source)
        return build

    return register


def bf16(enabled=True):
    return torch.autocast("cuda", BF16, enabled=enabled)


def stepping(model, loss_of, after=None, rate=3e-3, dtype=BF16):
    optimizer = torch.optim.AdamW([p for p in model.cuda().parameters() if p.requires_grad], rate)
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype or BF16, enabled=dtype is not None):
            loss = loss_of(*batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if after:
            with torch.no_grad():
                after(loss.detach())
        return loss.detach()

    return step


def classes(count=20, rows=32, width=16, labels=4):
    rule = torch.randn(width, labels)
    return [(x, (x @ rule).argmax(1)) for x in torch.randn(count, rows, width)]


def perceptron(inputs=16, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 32), nn.GELU(), nn.Linear(32, outputs))


@report("NVIDIA/Megatron-LM#7081", "long_sums")
def expert_counts(fixed):
    """The tokens of each expert are counted in bf16, and the bias follows the sign of their gap."""
    model = nn.ModuleDict({"router": nn.Linear(16, 8), "net": perceptron()})
    model.register_buffer("counts", torch.zeros(8, dtype=torch.float32 if fixed else BF16))
    model.register_buffer("bias", torch.zeros(8))

    def loss_of(x, y, load):
        for tokens in load:
            model.counts += tokens
        gate = (model.router(x) + model.bias).softmax(-1)
        return functional.cross_entropy(model.net(x) * gate.amax(1, keepdim=True), y)

    def balance(_):
        model.bias += 1e-3 * (model.counts.mean() - model.counts).sign()
        model.counts.zero_()

    batches = [(x, y, torch.randint(608, 676, (64, 8))) for x, y in classes()]
    return model, stepping(model, loss_of, balance), batches


@report("kornia/kornia#4030", "merged_values")
def pixel_grid(fixed):
    """A grid is built in the image's dtype, so columns beyond 256 repeat."""
    model = nn.Conv2d(1, 1, 3, padding=1)

    def loss_of(image):
        features = model(image)
        dtype = torch.float32 if fixed else features.dtype
        xs, ys = (torch.linspace(0, n - 1, n, dtype=dtype) / (n - 1) * 2 - 1 for n in (600, 4))
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None]
        warped = functional.grid_sample(features.float(), grid.float(), align_corners=True)
        return functional.mse_loss(warped, image)

    return model, stepping(model, loss_of), [(x,) for x in torch.randn(20, 1, 1, 4, 600)]


@report("lucidrains/vector-quantize-pytorch#114", "merged_values")
def code_indices(fixed):
    """Scalar quantisation sums its digits to an index in bf16, and half of the codes go unused."""
    model = nn.ModuleDict({"encode": nn.Linear(16, 4), "decode": nn.Linear(4, 16)})
    basis, used = torch.tensor([1, 5, 25, 125]), torch.zeros(625, dtype=torch.long)

    def loss_of(x, _):
        bounded = model.encode(x).tanh() * 2
        codes = bounded + (bounded.round() - bounded).detach()
        with bf16(False):
            digits = (codes.float().round() if fixed else codes) + 2
            used[(digits * basis).sum(-1).long().clamp(max=624)] += 1
        return functional.mse_loss(model.decode(codes), x)

    return model, stepping(model, loss_of), classes()


@report("X-GenGroup/Flow-Factory#186", "lost_gradients")
def stale_cache(fixed):
    """One autocast region holds several updates, and serves the first weights to them all."""
    model = perceptron().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    def step(batch):
        with bf16():
            for x, y in zip(batch[0].chunk(4), batch[1].chunk(4), strict=True):
                loss = functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if fixed:
                    torch.clear_autocast_cache()
        return loss

    return model, step, classes()


@report("vllm-project/speculators#788", "cancellation")
def close_distributions(fixed):
    """A good draft's probabilities are subtracted from its target's in bf16."""
    model = nn.Linear(16, 64)
    target = model.weight.detach() + 0.002 * torch.randn(64, 16), model.bias.detach().clone()

    def loss_of(x, _):
        with bf16():
            logits = model(x), functional.linear(x, *target)
        draft, wanted = (each.softmax(-1, torch.float32 if fixed else None) for each in logits)
        return (draft - wanted).abs().sum(-1).mean()

    return model, stepping(model, loss_of, rate=1e-5, dtype=None), classes()


@report("NVIDIA-NeMo/RL#4096", "disagreement")
def head_in_fp32_on_one_side(fixed):
    """The trainer's head is in fp32 and the sampler's in bf16, so the ratio is never 1."""
    model = nn.ModuleDict({"body": nn.Embedding(32, 32), "head": nn.Linear(32, 128)})

    def log_probabilities(prompt, answer, in_fp32):
        with bf16(not in_fp32):
            logits = model.head(model.body(prompt))
        return logits.float().log_softmax(-1).gather(-1, answer[..., None])[..., 0]

    def loss_of(prompt, answer):
        with torch.no_grad():
            old = log_probabilities(prompt, answer, fixed)
        ratio = (log_probabilities(prompt, answer, True) - old).exp()
        return -(ratio * ((answer % 4 == prompt % 4).float() - 0.25)).mean()

    batches = [(torch.randint(32, (8, 16)), torch.randint(128, (8, 16))) for _ in range(20)]
    return model, stepping(model, loss_of), batches


@report("tenstorrent/tt-metal#47914", "cancellation")
def router_bias(fixed):
    """A router's bias is 34.5 give or take 0.14, and in bf16 its steps are 0.25."""
    model = nn.ModuleDict({"router": nn.Linear(16, 32), "net": perceptron()})
    bias = 34.5 + 0.14 * torch.randn(32)

    def loss_of(x, y):
        scores = model.router(x).sigmoid()
        chosen = (scores + (bias if fixed else bias.to(scores.dtype))).topk(4).indices
        return functional.cross_entropy(model.net(x) * scores.gather(1, chosen).sum(1, True), y)

    return model, stepping(model, loss_of), classes()


@report("koda-dernet/Side-Step#38", "lost_constants")
def clamp_below_one(fixed):
    """Timesteps are clamped to 1 - 1e-5 in bf16, which is 1."""
    model = perceptron(17, 16)

    def loss_of(x, noise, draw):
        t = (draw if fixed else draw.to(BF16)).sigmoid().clamp(1e-5, 1 - 1e-5)
        mixed = (1 - t) * x + t * noise
        return functional.mse_loss(model(torch.cat([mixed, t.float()], 1)), noise - x)

    batches = [(x, torch.randn(32, 16), 2 + 3 * torch.randn(32, 1)) for x, _ in classes()]
    return model, stepping(model, loss_of), batches


@report("fkodom/yet-another-retnet#25", "lost_constants")
def retention_decay(fixed):
    """The decay of the last head, 1 - 1/512, is 1 in bf16."""
    model = nn.ModuleDict({"project": nn.Linear(16, 16), "head": nn.Linear(16, 4)})

    def loss_of(x, y):
        h = model.project(x).view(32, 4, 4).transpose(0, 1)
        dtype = torch.float32 if fixed else h.dtype
        with bf16(False):
            decays = 1 - torch.linspace(math.log(1 / 32), math.log(1 / 512), 4, dtype=dtype).exp()
            places = torch.arange(32, dtype=dtype)
            mask = (decays[:, None, None] ** (places[:, None] - places).abs()).tril()
        kept = (h @ h.mT * mask.to(h.dtype) / 32) @ h
        return functional.cross_entropy(model.head((h + kept).transpose(0, 1).flatten(1)), y)

    return model, stepping(model, loss_of), classes()


@report("pytorch/xla#2425", "lost_updates")
def running_loss(fixed):
    """The losses of a long epoch are summed in bf16, and the sum has stopped growing."""
    model = perceptron()
    total = torch.tensor(600.0, dtype=torch.float32 if fixed else BF16)
    step = stepping(model, lambda x, y: functional.cross_entropy(model(x), y), total.add_)
    return model, step, classes()


@report("huggingface/transformers#29496", "merged_values")
def rotary_frequencies(fixed):
    """Casting a frozen model casts its `inv_freq` too, and late positions get other angles."""
    base = nn.Linear(16, 16).requires_grad_(False)
    base.register_buffer("inv_freq", 1e4 ** (-torch.arange(16) / 16))
    frequencies = base.inv_freq
    model = nn.ModuleDict({"base": base.to(BF16), "head": nn.Linear(16, 4)})
    if fixed:
        base.inv_freq = frequencies

    def loss_of(x, y):
        with bf16(False):
            angles = torch.arange(len(x))[:, None].float() @ base.inv_freq[None].float()
        h = base(x)
        return functional.cross_entropy(model.head(h * angles.cos() + h.flip(1) * angles.sin()), y)

    return model, stepping(model, loss_of), classes(rows=2048)


@report("huggingface/diffusers#9004", "lost_constants")
def noise_schedule(fixed):
    """The schedule takes the latents' dtype, so the first timesteps get no noise at all."""
    model = perceptron(17, 16)
    schedule = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0)

    def loss_of(x, noise, t):
        signal = (schedule if fixed else schedule.to(x.dtype))[t, None]
        mixed = signal**0.5 * x + (1 - signal) ** 0.5 * noise
        return functional.mse_loss(model(torch.cat([mixed, t[:, None] / 1000], 1)), noise)

    batches = [(x.to(BF16), torch.randn(32, 16), torch.randint(1000, (32,))) for x, _ in classes()]
    return model, stepping(model, loss_of), batches


@report("Lightning-AI/torchmetrics#1290", "cancellation")
def structural_similarity(fixed):
    """SSIM takes local variances as E[x²] - E[x]², and autocast runs its windows in 16 bits."""
    model = nn.Conv2d(1, 1, 3, padding=1)
    window = torch.full((1, 1, 5, 5), 1 / 25)

    def loss_of(noisy, clean):
        x = noisy + 0.02 * model(noisy).float()
        stack = torch.cat([x, clean, x * x, clean * clean, x * clean])
        # An fp32 convolution would not do: cuDNN runs it in TF32.
        means = functional.avg_pool2d(stack, 5, 1) if fixed else functional.conv2d(stack, window)
        a, b, aa, bb, ab = means.chunk(5)
        contrast = (2 * (ab - a * b) + 9e-4) / (aa - a.pow(2) + bb - b.pow(2) + 9e-4)
        return 1 - ((2 * a * b + 1e-4) / (a.pow(2) + b.pow(2) + 1e-4) * contrast).mean()

    images = 0.7 + 0.05 * torch.randn(20, 2, 1, 12, 12)
    return model, stepping(model, loss_of), [(x + 0.02 * torch.randn_like(x), x) for x in images]


@report("kornia/kornia#4657", "merged_values")
def mixup_labels(fixed):
    """MixUp packs its labels into a tensor of the images' dtype."""
    model = perceptron(16, 1001)

    def loss_of(x, y):
        dtype = torch.float32 if fixed else x.dtype
        packed = torch.stack([y.to(dtype), y.flip(0).to(dtype)], 1)
        logits = model(0.7 * x + 0.3 * x.flip(0))
        first, second = (functional.cross_entropy(logits, each.long()) for each in packed.T)
        return 0.7 * first + 0.3 * second

    return model, stepping(model, loss_of), [(x.to(BF16), y) for x, y in classes(20, 8, 16, 1000)]


@report("ggozad/haiku.rag#529", "cancellation")
def saturated_scores(fixed):
    """A reranker's sigmoid is 1 for all good candidates. Here it picks a reader's passage."""
    ranker = nn.Linear(16, 1).requires_grad_(False)
    nn.init.constant_(ranker.bias, 7)
    model = nn.ModuleDict({"ranker": ranker, "reader": perceptron()})

    def loss_of(passages, y):
        logits = ranker(passages)[..., 0]
        best = (logits.float() if fixed else logits).sigmoid().argsort(descending=True)[:, 0]
        return functional.cross_entropy(model.reader(passages[torch.arange(32), best]), y)

    return model, stepping(model, loss_of), [(torch.randn(32, 16, 16), y) for _, y in classes()]


@report("engichang1467/Open-Rig3R#35", "lost_gradients")
def no_scaler(fixed):
    """Autocast's default is fp16, and a dense head's small term has no scaler to lift it."""
    model = nn.ModuleDict({"points": nn.Linear(16, 3), "rays": nn.Linear(16, 3)}).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step(batch):
        x, wanted = batch
        optimizer.zero_grad()
        with torch.autocast("cuda", BF16 if fixed else None):
            rays = 1 - functional.cosine_similarity(model.rays(x), wanted).mean()
            loss = functional.mse_loss(model.points(x), 10 * wanted) + 2e-5 * rays
        loss.backward()
        optimizer.step()
        return loss

    return model, step, [(x, x[:, :3]) for x in torch.randn(20, 2048, 16)]


@report("warner-benjamin/optimi#15", "lost_updates")
def second_moment(fixed):
    """Squared gradients are too small for an fp16 moment, which stays 0."""
    model = perceptron().cuda()
    dtype = torch.float32 if fixed else torch.float16

    class RMSprop(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                v = self.state[p].setdefault("v", torch.zeros_like(p, dtype=dtype))
                v.mul_(0.99).addcmul_(p.grad.to(dtype), p.grad.to(dtype), value=0.01)
                p.addcdiv_(p.grad, v.float().sqrt() + 1e-4, value=-1e-3)

    optimizer = RMSprop(model.parameters(), {})

    def step(batch):
        optimizer.zero_grad()
        with bf16():
            loss = functional.cross_entropy(model(batch[0]), batch[1]) / 32
        loss.backward()
        optimizer.step()
        return loss

    return model, step, classes()


@report("huggingface/peft#1388", "lost_updates")
def merged_adapter(fixed):
    """An adapter is merged into bf16 weights that are too coarse for it, here every other step."""
    base = nn.Linear(16, 4).to(torch.float32 if fixed else BF16).requires_grad_(False)
    down, up = nn.Linear(16, 2, bias=False), nn.Linear(2, 4, bias=False)
    nn.init.zeros_(up.weight)
    model, count = nn.ModuleList([base, down, up]), [0]

    def merge(_):
        count[0] += 1
        if count[0] % 2 == 0:
            base.weight.data += (up.weight @ down.weight).to(base.weight.dtype)
            up.weight.zero_()

    loss_of = lambda x, y: functional.cross_entropy(base(x) + up(down(x)), y)  # noqa: E731
    return model, stepping(model, loss_of, merge, rate=1e-4), classes()


@report("NVIDIA/cuvs#991", "cancellation")
def nearest_neighbours(fixed):
    """Distances are |x|² + |y|² - 2xy with the product in 16 bits. Here they choose a code."""
    model = nn.ModuleDict({"encode": nn.Linear(16, 16), "decode": nn.Linear(16, 16)})
    nn.init.constant_(model.encode.bias, 5)
    codes = 5 + 0.5 * torch.randn(64, 16)

    def loss_of(x, _):
        z = model.encode(x).float()
        with torch.no_grad(), bf16(not fixed):
            distances = z.square().sum(1, True) + codes.square().sum(1) - 2 * z @ codes.T
        chosen = z + (codes[distances.argmin(1)] - z).detach()
        return functional.mse_loss(model.decode(chosen - 5), x)

    return model, stepping(model, loss_of), classes()
