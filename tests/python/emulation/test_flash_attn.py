"""Code that imports flash_attn runs on the emulated flash kernel."""

import importlib.metadata
import importlib.util
import itertools

import pytest
import torch

from amp_regress import emulate


def exact(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    ahead = torch.arange(k.shape[2]) - torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    before, after = (size if size >= 0 else 10**6 for size in window_size)
    hidden = (ahead < -before) | (ahead > (0 if causal else after))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(1, 2)


def draw(*shape):
    return torch.randn(*shape).half().requires_grad_()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window_size": (9, 3)},
        {"softcap": 2.0},
        {"causal": True, "alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0625])},
    ],
)
def test_each_option_is_near_fp64(options):
    torch.manual_seed(0)
    inputs = draw(2, 20, 4, 16), draw(2, 140, 2, 16), draw(2, 140, 2, 16)
    above = draw(2, 20, 4, 16).detach()
    with emulate("a100"):
        from flash_attn import flash_attn_func

        output = flash_attn_func(*inputs, **options)
        results = output, *torch.autograd.grad(output, inputs, above)
    wide = [x.double() for x in inputs]
    output = exact(*wide, **options)
    for result, expected in zip(
        results, (output, *torch.autograd.grad(output, wide, above.double())), strict=True
    ):
        assert (result - expected).norm() < 2e-3 * expected.norm()


def test_packed_sequences_give_the_bits_of_each_alone():
    qkv, starts = draw(30, 3, 2, 8), torch.tensor([0, 7, 7, 30], dtype=torch.int32)
    with emulate("a100"):
        from flash_attn import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func

        packed = flash_attn_varlen_qkvpacked_func(qkv, starts, 23, causal=True)
        pairs = itertools.pairwise(starts.tolist())
        alone = torch.cat(
            [flash_attn_qkvpacked_func(qkv[None, a:b], causal=True)[0] for a, b in pairs]
        )
        assert torch.equal(packed, alone)
        assert torch.equal(
            *(torch.autograd.grad(x.square().sum(), qkv)[0] for x in (packed, alone))
        )
        with pytest.raises(ValueError, match="23 tokens"):
            flash_attn_varlen_qkvpacked_func(qkv, starts, 22)
        with pytest.raises(RuntimeError, match="fp16 and bf16"):
            flash_attn_qkvpacked_func(qkv[None].float())
        with emulate("t4"), pytest.raises(RuntimeError, match="Ampere"):
            flash_attn_qkvpacked_func(qkv[None])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_multiplies_pairs_by_a_phase(interleaved):
    x = torch.randn(2, 5, 3, 1, 6)
    with emulate("a100"):
        from flash_attn.layers.rotary import RotaryEmbedding

        turned = RotaryEmbedding(4, 100, interleaved)(x, seqlen_offset=3)
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    angles = torch.arange(3, 8)[:, None, None, None] * torch.tensor([1, 0.1])
    before, after = (
        torch.complex(y[:, :, :2, :, real], y[:, :, :2, :, imaginary]) for y in (x, turned)
    )
    torch.testing.assert_close(after, before * (1j * angles).exp())
    assert torch.equal(turned[:, :, 2], x[:, :, 2])
    assert torch.equal(turned[..., 4:], x[..., 4:])


def test_it_is_installed_only_while_a_card_that_runs_it_is_emulated():
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("the real flash_attn is installed")
    with emulate("a100"):
        assert importlib.import_module("flash_attn").__version__ == importlib.metadata.version(
            "flash-attn"
        )
    assert importlib.util.find_spec("flash_attn") is None
    with emulate("t4"):
        assert importlib.util.find_spec("flash_attn") is None


def test_transformers_trains_a_padded_batch_with_flash_attention_2():
    transformers = pytest.importorskip("transformers")
    transformers.utils.is_flash_attn_2_available()  # It remembers this answer.
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1}
    tokens = torch.arange(24).view(2, 12)
    mask = (tokens < 20).long()
    gradients = []
    with emulate("a100"):
        for name in "flash_attention_2", "eager":
            torch.manual_seed(0)
            config = transformers.MistralConfig(
                **sizes, num_attention_heads=4, num_key_value_heads=2, sliding_window=5
            )
            model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation=name, dtype=torch.half
            ).cuda()
            model(tokens, mask, labels=tokens.where(mask == 1, -100)).loss.mul(1024).backward()
            gradients.append(model.model.layers[0].self_attn.q_proj.weight.grad.float())
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()
