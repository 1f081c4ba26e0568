"""Programs whose compiled results are known from Inductor's CPU backend.

Each is a function, and a list of its arguments' makers. One that `differs` gives other non-finite
values, or a far-off result, in eager mode.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


@dataclasses.dataclass
class Program:
    function: Callable
    makers: tuple
    differs: bool
    options: dict | None

    def results(self, function, device):
        """The outputs, the arguments as it leaves them, and the gradients."""
        generator = torch.Generator().manual_seed(0)
        arguments = [make(generator, device) for make in self.makers]
        outputs = function(*arguments)
        outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        outputs = [each for each in outputs if each is not None]
        if leaves := [each for each in arguments if each.requires_grad]:
            weights = torch.randn(outputs[0].shape, generator=generator, device="cpu")
            outputs += torch.autograd.grad(outputs[0], leaves, weights.to(outputs[0]))
        return [each.detach().cpu() for each in (*outputs, *arguments)]


PROGRAMS = {}


def program(*makers, differs=False, options=None):
    def register(function):
        PROGRAMS[function.__name__] = Program(function, makers, differs, options)
        return function

    return register


def normal(dtype, *shape, scale=1.0, mean=0.0, grad=False):
    def make(generator, device):
        values = torch.randn(shape or (8, 32), generator=generator, device="cpu") * scale + mean
        return values.to(device, dtype).requires_grad_(grad)

    return make


def whole(limit, *shape):
    return lambda generator, device: torch.randint(
        limit, shape, generator=generator, device="cpu"
    ).to(device)


LARGE = normal(HALF, scale=300)
LARGE_LEAF = normal(HALF, scale=300, grad=True)
ONES = normal(BF16, scale=0, mean=1)
SMALL = normal(BF16, scale=1e-4, mean=1e-3)
WEIGHT = normal(HALF, 32, 32, scale=0.1)
HEADS = normal(HALF, 2, 2, 8, 16, scale=150)
TOKENS = normal(HALF, 2, 8, 2, 16, scale=150)
VALUES = normal(HALF, 2, 2, 8, 16)
MASK = normal(HALF, 2, 1, 8, 8)


# Overflows that fusion removes.


@program(LARGE, differs=True)
def rms_norm_squared_in_half(x):
    return x * torch.rsqrt((x * x).float().mean(-1, keepdim=True))


@program(LARGE, differs=True)
def rms_norm_all_in_half(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@program(LARGE, differs=True)
def layer_norm_by_hand(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()


@program(LARGE, differs=True)
def scaled_up_and_down(x):
    return x * 1024 / 2048


@program(normal(FP32, scale=1e5), differs=True)
def cast_down_and_up(x):
    return x.half().float() * 0.5


@program(normal(HALF, scale=8), differs=True)
def softplus_by_hand(x):
    return torch.log1p(x.exp())


@program(LARGE, LARGE, differs=True)
def hypotenuse(x, y):
    return (x * x + y * y).sqrt()


@program(LARGE, differs=True)
def through_views(x):
    return (x * x).t()[::2].unsqueeze(0).sqrt()


@program(LARGE, whole(8, 5), differs=True)
def through_indexing(x, rows):
    return (x * x)[rows].sqrt()


@program(LARGE, differs=True)
def through_padding(x):
    return F.pad(x * x, (1, 1)).flip(0).sqrt()


@program(LARGE, differs=True)
def through_a_choice(x):
    return torch.where(x > 0, x * x, -x).sqrt()


@program(LARGE, LARGE, differs=True)
def in_place_on_a_temporary(x, y):
    return (x * y).abs_().sqrt_()


@program(LARGE, differs=True)
def into_layer_norm(x):
    return F.layer_norm(x * x, (32,))


@program(LARGE, LARGE, differs=True)
def into_a_loss(x, y):
    return F.mse_loss(x * 1024, y * 1024).float()


@program(LARGE, WEIGHT, differs=True)
def after_a_product(x, w):
    return (x @ w).square().float().mean()


@program(normal(HALF, scale=1e-5), differs=True)
def underflow_in_a_square(x):
    return x / (x * x + 1e-12).sqrt()


@program(LARGE, differs=True)
def comparison(x):
    return (x * x > x * x * 0.5).float()


# Overflows that stay, because the value goes through memory.


@program(LARGE)
def returned(x):
    return x * x


@program(LARGE)
def returned_in_a_container(x):
    squares = {"of x": (x * x).t()}
    return squares["of x"], x + 1


@program(LARGE, WEIGHT)
def into_a_product(x, w):
    return ((x * x) @ w).float() / 1024


@program(LARGE, normal(HALF, 32, 32, scale=100))
def out_of_a_product(x, w):
    return (x @ w).float() / 1024


@program(normal(HALF, 1, 4, 6, 6, scale=300), normal(HALF, 4, 4, 1, 1, scale=0.1))
def into_a_convolution(x, w):
    return F.conv2d(x * x, w).float()


@program(LARGE)
def written_to_an_argument(x):
    x.mul_(x)


@program(LARGE)
def across_a_graph_break(x):
    squares = x * x
    torch._dynamo.graph_break()
    return squares.sqrt()


@program(LARGE)
def across_a_print(x):
    squares = x * x
    print(end="")
    return squares.sqrt()


@program(LARGE)
def across_a_branch_on_a_value(x):
    squares = x * x
    return squares.sqrt() if x.float().abs().sum() > 0 else squares


@torch.compiler.disable
def _disabled_norm(x):
    return (x * x).sqrt()


@program(LARGE, differs=True)
def around_a_disabled_function(x):
    return _disabled_norm(x), (x * x).sqrt()


@program(LARGE)
def through_a_sum_in_half(x):
    return x / (x * x).sum(-1, keepdim=True).sqrt()


@program(LARGE)
def through_its_bits(x):
    return (x * x).view(torch.int16).float()


@program(LARGE, options={"emulate_precision_casts": True})
def with_the_casts_kept(x):
    return (x * x).sqrt()


@program(normal(HALF, scale=1e3, mean=14000), normal(HALF, 32, 32, scale=1e-4, mean=1))
def long_residual_stream(x, w):
    for _ in range(8):
        x = (
            x
            + (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True)) * 500).half() @ w
        )
    return x.float()


# Roundings that fusion removes.


@program(ONES, normal(BF16, scale=0), SMALL, differs=True)
def kahan_update(p, carry, update):
    carry.add_(update)
    before = p.clone()
    p.add_(carry)
    carry.add_(before - p)
    return carry + 1e-3


@program(ONES, normal(BF16, scale=0), SMALL, options={"emulate_precision_casts": True})
def kahan_update_with_the_casts_kept(p, carry, update):
    carry.add_(update)
    before = p.clone()
    p.add_(carry)
    carry.add_(before - p)


@program(normal(FP32), differs=True)
def split_into_two_bf16(x):
    high = x.bfloat16()
    return x - high.float()


@program(ONES, SMALL, differs=True)
def small_difference(x, y):
    return (x + y) - x


@program(normal(BF16, 16, scale=0.3), differs=True)
def positions_in_bf16(frequencies):
    positions = torch.arange(1000, 1064, device=frequencies.device).to(BF16)
    return (positions[:, None] * frequencies).cos()


@program(ONES, SMALL, SMALL, differs=True)
def lists_of_tensors(x, y, z):
    sums = torch._foreach_add([x, x], [y, z])
    return torch._foreach_sub(sums, [x, x])


@program(normal(BF16), normal(BF16, scale=0.1), normal(BF16, scale=0.1), normal(BF16, scale=0))
def adam_update(p, grad, mean, square):
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    p.addcdiv_(mean, square.sqrt() + 1e-3, value=-1e-2)


@program(normal(BF16, 4, 16, 8), normal(BF16, 4, 8))
def part_of_a_cache(cache, new):
    cache[:, 3] = new * 2
    return cache.float().sum(1)


@program(normal(FP32, scale=30))
def through_fp8(x):
    return (x * 2).to(torch.float8_e4m3fn).to(BF16) + 1


@program(normal(BF16, 16, 8), normal(BF16, 16, 8))
def newton_schulz_step(x, _):
    x = x / (x.norm() + 1e-6)
    gram = x.mT @ x
    return 3.4 * x + x @ (-4.7 * gram + 2.0 * gram @ gram)


# Attention by hand.


@program(HEADS, HEADS, VALUES, differs=True)
def attention_divided(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(16)).softmax(-1) @ v


@program(HEADS, HEADS, VALUES, differs=True)
def attention_multiplied(q, k, v):
    return (q @ k.transpose(-2, -1) * 0.25).softmax(-1) @ v


@program(HEADS, HEADS, VALUES, MASK, differs=True)
def attention_with_a_mask(q, k, v, mask):
    return torch.softmax(q @ k.transpose(-2, -1) / 4.0 + mask, dim=-1) @ v


@program(TOKENS, TOKENS, normal(HALF, 2, 8, 2, 16), differs=True)
def attention_by_head(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v


@program(HEADS, HEADS, VALUES, differs=True)
def attention_with_softmax_in_fp32(q, k, v):
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-1, dtype=FP32).half() @ v


@program(HEADS, HEADS, VALUES)
def attention_with_a_causal_fill(q, k, v):
    is_ahead = torch.ones(8, 8, dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.transpose(-2, -1) * 0.25).masked_fill(is_ahead, -math.inf).softmax(-1) @ v


@program(HEADS, HEADS)
def attention_weights_alone(q, k):
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-1)


@program(HEADS, HEADS, VALUES, options={"pattern_matcher": False})
def attention_without_patterns(q, k, v):
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v


@program(HEADS, HEADS, VALUES)
def attention_with_a_soft_cap(q, k, v):
    return ((q @ k.transpose(-2, -1) / 65536).tanh() * 30).softmax(-1) @ v


# With a backward pass.


@program(LARGE_LEAF, differs=True)
def gradient_of_rms_norm(x):
    return x * torch.rsqrt((x * x).float().mean(-1, keepdim=True))


@program(LARGE_LEAF, differs=True)
def gradient_through_a_checkpoint(x):
    return checkpoint(lambda x: (x * x + 1).sqrt(), x, use_reentrant=False)


@program(normal(HALF, grad=True), differs=True)
def gradient_that_is_scaled_up_and_down(x):
    return (x / 65536 / 4).float() * 65536 * 4


@program(normal(HALF, grad=True), normal(HALF, 32, 32, scale=1e-3, grad=True))
def gradient_that_overflows_into_a_product(x, w):
    return (x @ w).float() * 1e5


@program(normal(BF16, grad=True), *[normal(BF16, 32, 32, scale=0.2, grad=True)] * 3)
def gated_mlp(x, gate, up, down):
    return x + (F.silu(x @ gate) * (x @ up)) @ down


@program(normal(BF16, grad=True), normal(BF16, 16, 32, scale=0.3, grad=True), whole(16, 8))
def capped_cross_entropy(x, w, labels):
    logits = F.linear(F.rms_norm(x, (32,)), w)
    return F.cross_entropy(15 * torch.tanh(logits.float() / 15), labels)


@program(normal(BF16, 16, 32, grad=True), whole(16, 24), normal(BF16, 32, grad=True))
def embedding_and_layer_norm(table, tokens, weight):
    return F.gelu(F.layer_norm(F.embedding(tokens, table), (32,), weight))


@program(
    normal(FP32, grad=True), normal(FP32, 32, 32, scale=0.2, grad=True), normal(FP32, 32, grad=True)
)
def under_autocast(x, w, bias):
    with torch.autocast(x.device.type, dtype=BF16):
        return F.linear(F.relu(F.linear(x, w, bias)).square(), w)


@program(*[normal(BF16, 2, 2, 8, 16, grad=True)] * 3)
def gradient_of_attention(q, k, v):
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v


@program(normal(BF16, 2, 2, 8, 16, grad=True), normal(BF16, 8, 8))
def rotary_attention(x, angles):
    first, second = x.chunk(2, -1)
    q = torch.cat(
        [
            first * angles.cos() + second * angles.sin(),
            second * angles.cos() - first * angles.sin(),
        ],
        -1,
    )
    return F.scaled_dot_product_attention(q, q, x, is_causal=True)


def disagreement(got, wanted):
    """What keeps two runs' results from being the same but for roundings of their outputs."""
    is_bf16 = any(each.dtype == BF16 for each in wanted)
    for number, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return (
                f"result {number} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
            )
        ours, theirs = ours.double(), theirs.double()
        for is_special in (torch.isnan, torch.isposinf, torch.isneginf):
            if not torch.equal(is_special(ours), is_special(theirs)):
                counts = int(is_special(ours).sum()), int(is_special(theirs).sum())
                return f"result {number}: {is_special.__name__} in {counts[0]}, not {counts[1]}"
        ours, theirs = (each[each.isfinite()] for each in (ours, theirs))
        # Two units in the last place.
        limit = 2 * torch.finfo(BF16 if is_bf16 else HALF).eps
        if (error := (ours - theirs).norm()) > limit * theirs.norm() + 1e-6:
            return f"result {number} is {error / theirs.norm():.2g} off"
    return None
