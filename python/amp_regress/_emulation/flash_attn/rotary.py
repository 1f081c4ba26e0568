"""flash_attn's rotary embedding. Its Triton kernel computes in fp32 and rounds once."""

import torch
from torch import Tensor

from amp_regress._errors import UnsupportedError

__all__ = ["RotaryEmbedding", "apply_rotary", "apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`x` is laid out as for attention. `cos` and `sin` have a row for each position."""
    offsets = torch.as_tensor(seqlen_offsets)
    if cu_seqlens is None:
        positions = torch.arange(x.shape[1]) + offsets.reshape(-1, 1)
    else:
        shifts = (offsets - cu_seqlens[:-1]).repeat_interleave(cu_seqlens.diff().long())
        positions = torch.arange(len(x)) + shifts
    cos, sin = (table[positions].unsqueeze(-2).float() for table in (cos, sin))
    sin = -sin if conjugate else sin
    width, pair_axis = 2 * cos.shape[-1], -1 if interleaved else -2
    pairs = torch.unflatten(x[..., :width].float(), -1, (-1, 2) if interleaved else (2, -1))
    real, imaginary = pairs.unbind(pair_axis)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], pair_axis)
    result = torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], -1)
    return x.copy_(result) if inplace else result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    turned = apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved)
    if not inplace:
        return turned
    # Its kernel writes behind autograd's back, and returns a tensor of its own with the gradient.
    x.data.copy_(turned.detach())
    return turned


apply_rotary_emb_func = apply_rotary_emb


class RotaryEmbedding(torch.nn.Module):
    """Subclasses in other libraries read its tables, so those keep flash_attn's names."""

    inv_freq: Tensor
    _cos_cached: Tensor
    _sin_cached: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise UnsupportedError("emulate() cannot run flash_attn's rotary with a scale_base")
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)

    def _compute_inv_freq(self, device: torch.device | None = None) -> Tensor:
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        return torch.pow(self.base, exponents).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """The angles are fp32, whatever the model has been cast to."""
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)
        angles = positions[:, None] * self._compute_inv_freq(device)
        self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns the queries and keys of a packed `qkv`, or of a query and a packed `kv`."""
        length = qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(length, qkv.device, qkv.dtype)

        def turn(x: Tensor) -> Tensor:
            tables = self._cos_cached, self._sin_cached
            return apply_rotary(x, *tables, seqlen_offset, interleaved=self.interleaved)

        if kv is not None:
            return turn(qkv), torch.stack([turn(kv[:, :, 0]), kv[:, :, 1]], 2)
        return torch.stack([turn(qkv[:, :, 0]), turn(qkv[:, :, 1]), qkv[:, :, 2]], 2)
