"""Multi-head self-attention with grouped keys and values, rotary positions and a cache for decoding."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from imoe.arguments import check_value
from imoe.errors import ConfigError
from imoe.layers.norm import RMSNorm
from imoe.layers.rotary import rotary_angles as rotary_angles
from imoe.layers.rotary import rotate
from imoe.ops.attention import CausalAttention
from imoe.ops.backends import fits_cpu_kernels, is_eager

QKNorm = Literal['head', 'projection']

_QUERY_BLOCK = 128
_GPU_QUERY_BLOCK = 1024
_REGULAR_LENGTH = 128
_WITHOUT_CUDNN = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


class KeyValueCache:
    """One layer's keys and values so far. Room for ``capacity`` positions is taken once, on first use."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._store: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append ``[batch, heads, length, head_size]`` keys and values, and return all that are held."""
        batch, heads, length, head_size = keys.shape
        start, end = self.length, self.length + length
        if end > self.capacity:
            raise ValueError(f'The cache holds {self.capacity} positions, and {end} were given.')
        if self._store is None:
            self._store = keys.new_empty(2, batch, heads, self.capacity, head_size)
        self._store[0, :, :, start:end] = keys
        self._store[1, :, :, start:end] = values
        self.length = end
        return self._store[0, :, :, :end], self._store[1, :, :, :end]

    def select(self, rows: Tensor) -> None:
        """Go on with these rows of the batch, which may repeat, as a beam search does."""
        if self._store is not None:
            self._store = self._store.index_select(1, rows)


class DotProductAttention(nn.Module):
    """The default attention core, on PyTorch's fused kernels.

    Args:
        causal: Whether a query sees no later key. The queries are the last positions of the keys.
        dropout: The share of attention weights that is dropped in training.
        window: If given, a causal query sees only this many keys, the last of which is its own.
    """

    def __init__(self, causal: bool = False, dropout: float = 0.0, window: int | None = None) -> None:
        super().__init__()
        if window is not None and not causal:
            raise ConfigError('window', f'found {window}, but only causal attention has a sliding window.')
        self.causal = causal
        self.dropout = dropout
        self.window = window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend over ``[batch, heads, length, head_size]`` tensors; ``k`` and ``v`` may have fewer heads.

        ``mask`` is True where a query may see a key, and broadcasts to ``[batch, heads, queries, keys]``.
        """
        queries, keys = q.shape[2], k.shape[2]
        if self.window is not None and keys >= queries + self.window:  # No query sees the earlier ones.
            keys = queries + self.window - 1
            k, v = k[:, :, -keys:], v[:, :, -keys:]
            mask = None if mask is None else mask[..., -keys:]
        window = self.window if self.window is not None and self.window < keys else None
        causal = self.causal and queries > 1
        dropout = self.dropout if self.training else 0.0
        needs_mask = causal and (mask is not None or queries != keys or window is not None)
        group = q.shape[1] // k.shape[1]
        if group > 1 and q.is_cuda and (needs_mask or mask is not None or q.dtype == torch.float32):
            # The fused CUDA kernel for masks and for fp32 needs as many key heads as query heads.
            k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
        if needs_mask:
            block_size = _QUERY_BLOCK if q.is_cpu else _GPU_QUERY_BLOCK
            if queries >= 2 * block_size and not dropout:
                return _masked_by_blocks(q, k, v, mask, window, block_size)
            past = _causal_mask(queries, keys, window, q.device)
            mask, causal = past if mask is None else mask & past, False
        if causal and q.is_cpu and not dropout and 2 * _QUERY_BLOCK <= queries <= 8 * _QUERY_BLOCK:
            if k.shape == v.shape and len(k) == len(q) and _fits_native_kernel(q, k, v):
                return CausalAttention.apply(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
            return _causal_by_blocks(q, k, v)
        with _allowed_backends(queries, keys) if q.is_cuda else contextlib.nullcontext():
            return F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=causal, enable_gqa=group > 1
            )


def _allowed_backends(queries: int, keys: int) -> contextlib.AbstractContextManager[object]:
    """Keeps lengths that are likely to vary from cuDNN, unless the user has switched a backend off.

    torch prefers cuDNN on Hopper and Blackwell, and cuDNN builds a plan for each new shape. The rule reads
    the lengths alone, and not what came before, so a resumed run uses the same kernels.
    """
    is_regular = queries % _REGULAR_LENGTH == 0 and keys % _REGULAR_LENGTH == 0
    all_enabled = (
        torch._C._get_cudnn_sdp_enabled()
        and torch._C._get_flash_sdp_enabled()
        and torch._C._get_mem_efficient_sdp_enabled()
        and torch._C._get_math_sdp_enabled()
    )
    return sdpa_kernel(_WITHOUT_CUDNN) if all_enabled and not is_regular else contextlib.nullcontext()


def _fits_native_kernel(*tensors: Tensor) -> bool:
    if not is_eager() or torch.is_autocast_enabled('cpu'):
        return False
    # That switch holds for the CPU too, and is how users get a second derivative.
    return torch.backends.cuda.flash_sdp_enabled() and fits_cpu_kernels(*tensors)


def _causal_by_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """torch's CPU kernel skips future keys only 512 at a time, so on short rows it does twice the work."""
    length = q.shape[2]
    outputs = []
    past = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_()
    for start, block in zip(range(0, length, _QUERY_BLOCK), q.split(_QUERY_BLOCK, 2), strict=True):
        end = start + block.shape[2]
        seen = k[:, :, :end], v[:, :, :end], past[start:end, :end]
        outputs.append(F.scaled_dot_product_attention(block, *seen, enable_gqa=True).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)  # Laid out as the output projection reads it.


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """``[queries, keys]``, for queries that are the last positions of the keys."""
    past = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return past if window is None else past.triu(keys - queries - window + 1)


def _masked_by_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int | None, block_size: int
) -> Tensor:
    """Causal attention in which a block of queries gets only the keys that it can see.

    Given a mask, torch's kernels would compute every score, those of future keys too.
    """
    queries, keys = q.shape[2], k.shape[2]
    outputs = []
    for start, block in zip(range(0, queries, block_size), q.split(block_size, 2), strict=True):
        rows = block.shape[2]
        end = keys - queries + start + rows
        first = 0 if window is None else max(0, end - rows - window + 1)
        visible = _causal_mask(rows, end - first, window, q.device)
        if mask is not None:
            whole = mask.expand(*mask.shape[:-2], queries, keys)
            visible = visible & whole[..., start : start + rows, first:end]
            if q.is_cpu and is_eager():  # Skips the earlier documents. On a GPU it would be a host sync.
                unseen = int(visible.flatten(0, -2).any(0).byte().argmax())
                first, visible = first + unseen, visible[..., unseen:]
        seen = k[:, :, first:end], v[:, :, first:end], visible
        with _allowed_backends(rows, end - first) if q.is_cuda else contextlib.nullcontext():
            output = F.scaled_dot_product_attention(block, *seen, enable_gqa=q.shape[1] > k.shape[1])
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)


class Attention(nn.Module):
    """The four projections of self-attention, around a core that can be replaced.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: Query heads.
        num_kv_heads: Key and value heads; by default one for each query head.
        head_size: By default ``hidden_size / num_heads``.
        bias: Whether the projections have biases.
        core: A module called like ``DotProductAttention``, which is the default.
        o_bias: Whether the output projection has a bias, if that differs from ``bias``.
        qk_norm: Normalizes queries and keys before RoPE: each ``'head'`` on its own, with one weight
            for all heads, or the whole ``'projection'``.
        norm: Builds ``q_norm`` and ``k_norm`` from their sizes.
        clip_qkv: Clamps queries, keys and values to plus or minus this, after that norm.
        scale: The factor on the scores; by default ``head_size ** -0.5``.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        *,
        head_size: int | None = None,
        bias: bool = False,
        core: nn.Module | None = None,
        o_bias: bool | None = None,
        qk_norm: QKNorm | None = None,
        norm: Callable[[int], nn.Module] = functools.partial(RMSNorm, eps=1e-5),  # noqa: B008
        clip_qkv: float | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        check_value(qk_norm, QKNorm | None, 'qk_norm')
        num_kv_heads = num_kv_heads or num_heads
        if head_size is None and hidden_size % num_heads:
            raise ConfigError(
                'num_heads', f'found {num_heads}, expected a divisor of hidden_size ({hidden_size}).'
            )
        if num_heads % num_kv_heads:
            raise ConfigError(
                'num_kv_heads', f'found {num_kv_heads}, expected a divisor of num_heads ({num_heads}).'
            )
        self.head_size = head_size or hidden_size // num_heads
        self.q = nn.Linear(hidden_size, num_heads * self.head_size, bias)
        self.k = nn.Linear(hidden_size, num_kv_heads * self.head_size, bias)
        self.v = nn.Linear(hidden_size, num_kv_heads * self.head_size, bias)
        self.core = DotProductAttention() if core is None else core
        self.o = nn.Linear(num_heads * self.head_size, hidden_size, bias if o_bias is None else o_bias)
        self.qk_norm = qk_norm
        self.q_norm = self.k_norm = None
        if qk_norm is not None:
            self.q_norm = norm(self.head_size if qk_norm == 'head' else self.q.out_features)
            self.k_norm = norm(self.head_size if qk_norm == 'head' else self.k.out_features)
        self.clip_qkv = clip_qkv
        self.scale = scale

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        rotary: tuple[Tensor, Tensor] | None = None,
        cache: KeyValueCache | None = None,
        prompt: Tensor | None = None,
    ) -> Tensor:
        """Attend over ``x``, which is ``[batch, length, hidden_size]``.

        Args:
            x: The input.
            attention_mask: True for what may be seen: ``[batch, keys]`` or ``[batch, queries, keys]``.
            rotary: What ``rotary_angles`` gives for the positions of ``x``.
            cache: The keys and values of earlier calls, which this call extends.
            prompt: ``[1, vectors, hidden_size]``, which give further keys and values that every query sees.
                A cache keeps them, so only its first call takes a prompt.
        """
        extra = None if prompt is None else (self.k(prompt), self.v(prompt))
        return self.o(self.attend(self.q(x), self.k(x), self.v(x), attention_mask, rotary, cache, extra))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None = None,
        rotary: tuple[Tensor, Tensor] | None = None,
        cache: KeyValueCache | None = None,
        extra: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """All that lies between the projections, on ``[batch, length, heads * head_size]`` tensors."""
        q, k = self._normalize(q, self.q_norm), self._normalize(k, self.k_norm)
        q, k, v = self._clip(q), self._clip(k), self._clip(v)
        if self.scale is not None:  # The core multiplies by head_size ** -0.5.
            q = q * (self.scale * self.head_size**0.5)
        # The number of heads is left open, since tensor parallelism gives each rank only some.
        q, k, v = (x.unflatten(-1, (-1, self.head_size)) for x in (q, k, v))
        if rotary is not None:
            q, k = rotate(q, *rotary), rotate(k, *rotary)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # [batch, heads, length, head_size]
        if extra is not None:
            extra = self._clip(self._normalize(extra[0], self.k_norm)), self._clip(extra[1])
            keys, values = (x.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for x in extra)
            k = torch.cat([keys.expand(len(k), -1, -1, -1), k], 2)
            v = torch.cat([values.expand(len(v), -1, -1, -1), v], 2)
            if attention_mask is not None:
                attention_mask = F.pad(attention_mask, (keys.shape[2], 0), value=True)
        if cache is not None:
            k, v = cache.extend(k, v)
        if attention_mask is not None:
            attention_mask = attention_mask.reshape(len(q), 1, -1, attention_mask.shape[-1])
        return self.core(q, k, v, attention_mask).transpose(1, 2).flatten(2)

    def _normalize(self, x: Tensor, norm: Any) -> Tensor:
        if self.qk_norm is None:  # A subclass may have norms of these names, and apply them itself.
            return x
        parts = x.unflatten(-1, (-1, self.head_size)) if self.qk_norm == 'head' else x
        # Under autocast the projection is narrower than the weight, which the fused kernel does not take.
        return norm(parts.to(norm.weight.dtype)).to(x.dtype).view_as(x)

    def _clip(self, x: Tensor) -> Tensor:
        return x if self.clip_qkv is None else x.clamp(-self.clip_qkv, self.clip_qkv)
