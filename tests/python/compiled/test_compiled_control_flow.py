"""The operators that rely on Dynamo run without it."""

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

from amp_regress import emulate, watch


def test_control_flow_passes_gradients_to_what_it_captures():
    with emulate("a100"):
        weight = torch.tensor(3.0, device="cuda", requires_grad=True)
        x = torch.cond(weight > 0, lambda x: x * weight, lambda x: x + 1, (torch.ones(()),))
        count = torch.tensor(0)
        _, x = torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x * weight), (count, x))
        x.backward()
    assert weight.grad == 27


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 4e-3)])
def test_flex_attention_has_both_passes_and_raises_no_alarm(dtype, error):
    torch.manual_seed(0)
    with emulate("a100"):
        leaves = [torch.randn(2, heads, 24, 16, device="cuda").to(dtype) for heads in (4, 2, 2)]
        leaves.append(torch.randn(4, device="cuda"))
        query, key, value, slopes = (leaf.requires_grad_() for leaf in leaves)
        mask = create_block_mask(lambda b, h, i, j: j < i, None, None, 24, 24, BLOCK_SIZE=8)
        with watch(torch.nn.Module()) as seen:
            output, aux = torch.compile(flex_attention)(
                *leaves[:3],
                score_mod=lambda score, b, h, i, j: score + slopes[h] * (i - j) / 24,
                block_mask=mask,
                enable_gqa=True,
                return_aux=AuxRequest(lse=True),
            )
            gradients = torch.autograd.grad(output.float().sin().sum(), leaves)
    assert seen.first_fault is None
    assert output.dtype == dtype

    distance = torch.arange(24)[:, None] - torch.arange(24)
    key, value = (each.double().repeat_interleave(2, 1) for each in (key, value))
    scores = query.double() @ key.mT / 4 + slopes[:, None, None] * distance / 24
    scores = scores.masked_fill(distance <= 0, -torch.inf)[:, :, 1:]
    expected = scores.softmax(-1) @ value
    assert not output[:, :, 0].any()
    assert aux.lse[:, :, 0].isneginf().all()
    pairs = [(output[:, :, 1:], expected), (aux.lse[:, :, 1:], scores.logsumexp(-1))]
    pairs += zip(gradients, torch.autograd.grad(expected.sin().sum(), leaves), strict=True)
    for got, wanted in pairs:
        assert (got - wanted).abs().max() <= error * wanted.abs().max()


def test_flex_attention_visits_only_the_listed_blocks():
    with emulate("a100"):
        counts = torch.ones(1, 1, 2, dtype=torch.int32, device="cuda")
        blocks = torch.tensor([[[[1, 0], [0, 1]]]], dtype=torch.int32, device="cuda")
        mask = BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=4)
        zeros = torch.zeros(1, 1, 8, 16, device="cuda")
        output = flex_attention(zeros, zeros, zeros + torch.arange(8)[:, None], block_mask=mask)
    assert output[0, 0, :, 0].tolist() == [5.5] * 4 + [1.5] * 4
