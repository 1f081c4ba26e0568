"""Where CUDA differs from the CPU at the edges, and where that changed between releases."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend

from amp_regress import emulate

pytestmark = pytest.mark.filterwarnings("ignore::amp_regress.UnemulatedOpWarning")


def since(release):
    return torch.__version__ >= release


@pytest.mark.parametrize(
    ("gpu", "shape", "dropout", "first", "last"),
    [
        ("h100", (2, 4, 16, 64), 0.125, "2.11", "3"),
        ("h100", (2, 4, 16, 64), 0.1, "2.11", "2.12"),
        ("h100", (65536, 1, 2, 8), 0, "2.11", "2.13"),
        ("h100", (1, 1, 2, 160), 0, "2.11", "2.14"),
        ("b200", (1, 1, 2, 256), 0, "2.14", "3"),
    ],
)
def test_the_releases_in_which_cudnn_trains_attention(gpu, shape, dropout, first, last):
    with emulate(gpu):
        q = torch.empty(shape, device="cuda", dtype=torch.half, requires_grad=True)
        chosen = SDPBackend(torch._fused_sdp_choice(q, q, q, None, dropout))
    is_cudnn = since(first) and not since(last)
    assert chosen == (SDPBackend.CUDNN_ATTENTION if is_cudnn else SDPBackend.FLASH_ATTENTION)


@pytest.mark.parametrize(
    ("op", "dtype"), [(torch.angle, torch.bfloat16), (torch.fft.rfft, torch.complex64)]
)
def test_ops_that_take_bf16_from_pytorch_2_14(op, dtype):
    with emulate("a100"):
        x = torch.ones(4, device="cuda", dtype=torch.bfloat16)
        if since("2.14"):
            assert op(x).dtype == dtype
        else:
            with pytest.raises(RuntimeError, match="BFloat16"):
                op(x)


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, value: torch.where(x > 0, x, value),
        lambda x, value: x.new_full((), value),
        lambda x, value: x.fill_(value),
    ],
)
def test_a_single_number_that_fp16_cannot_hold_is_refused(fill):
    with emulate("a100"):
        x = torch.zeros(1, device="cuda", dtype=torch.half)
        with pytest.raises(RuntimeError, match="without overflow"):
            fill(x, -1e9)
        assert fill(x, -torch.inf).item() == -torch.inf


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_masked_encoders_take_their_fused_path_in_inference():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 4, 16)
    padding = torch.tensor([[True] * 4, [False] * 4])
    with emulate("a100") as emulation, torch.no_grad():
        layer.cuda(), encoder.cuda()
        assert layer(x.cuda()).isfinite().all()
        with torch.autocast("cuda"):
            assert layer(x.cuda(), src_key_padding_mask=padding.cuda()).isfinite().all()
        assert emulation.unemulated_ops == []
        assert layer(x.cuda(), None, padding.cuda()).isnan().any(2).tolist() == padding.tolist()
        assert "aten::_transformer_encoder_layer_fwd" in emulation.unemulated_ops
        padding[0, 0] = False
        assert not encoder(x.cuda(), src_key_padding_mask=padding.cuda())[0, 1:].any()


def test_rotary_embedding_in_place_changes_its_input_and_keeps_the_gradient():
    with emulate("a100"):
        from flash_attn.layers.rotary import apply_rotary_emb

        weights, table = torch.randn(1, 4, 2, 8, requires_grad=True), torch.randn(4, 4)
        expected, x = apply_rotary_emb(weights, table, table), weights * 1
        turned = apply_rotary_emb(x, table, table, inplace=True)
        assert torch.equal(x, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), weights)[0] for y in (turned, expected)))
