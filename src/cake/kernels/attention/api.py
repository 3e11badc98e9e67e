"""The attention functions of `cake.kernels`."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from cake.dispatch.functions import autocasting, needs_gradient, operator
from cake.ir.dtypes import e4m3, f32
from cake.kernels.attention import programs
from cake.kernels.attention.arguments import (
    along_keys,
    check,
    check_dense,
    is_lower_right,
    mask_of,
    number,
    offsets_of,
    options_of,
    shapes,
    window_of,
    with_parameters,
)
from cake.kernels.attention.backward.api import dense_backward, packed_backward, wants_determinism
from cake.kernels.attention.op import tiling_of
from cake.kernels.attention.tilings import paged_tiling
from cake.runtime import arrays
from cake.runtime.arrays import Array, aligned


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """`softmax(scale * q @ k.T) @ v` for bf16 or f16 `q` [B, H, T, D], `k` [B, G, S, D] and `v` [B, G, S, DV].

    G divides H, head sizes are multiples of 8 up to 256, and `scale` defaults to `D ** -0.5`. With `causal`, query t
    sees keys 0 to t, as in torch; with `causal="lower_right"`, the last query sees the last key. With `window=w` it
    sees only the last w of those. Scores become `softcap * tanh(score / softcap)`. A query that sees no key gives
    zeros. `return_lse` adds each row's log-sum-exp, in float32 [B, H, T].
    """
    options = bool(causal), number(scale), is_lower_right(causal), window_of(window), number(softcap)
    out, lse = dense_attention(q, k, v, *options, None, bool(return_lse))
    return (out, lse) if return_lse else out


@autocasting("query", "key", "value", "attn_mask")
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """torch's function of this name, for bf16 or f16, with no dropout. Leading axes broadcast."""
    if dropout_p:
        raise ValueError(f"dropout is not supported, and `dropout_p` is {dropout_p}")
    if is_causal and attn_mask is not None:
        raise ValueError("give `attn_mask` or `is_causal`, not both")
    causal, lower_right = bool(is_causal), False
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # torch's `CausalBias`, whose elements mean nothing.
        if (attn_mask.seq_len_q, attn_mask.seq_len_kv) != (query.shape[-2], key.shape[-2]):
            raise ValueError(f"`attn_mask` is for {attn_mask.seq_len_q} queries and {attn_mask.seq_len_kv} keys")
        causal, lower_right, attn_mask = True, attn_mask.variant.name == "LOWER_RIGHT", None
    outer = None
    if not _only_the_mask_broadcasts(query, key, value, attn_mask):
        outer, (query, key, value, attn_mask) = _with_four_axes(query, key, value, attn_mask)
    elif attn_mask is not None:
        attn_mask = attn_mask if attn_mask.ndim == 4 else attn_mask[(None,) * (4 - attn_mask.ndim)]
        attn_mask = arrays.broadcast(attn_mask, (*query.shape[:3], key.shape[2]))
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError(f"{key.shape[1]} key heads for {query.shape[1]} query heads needs `enable_gqa=True`")
    out, _ = dense_attention(query, key, value, causal, number(scale), lower_right, None, None, attn_mask)
    return out if outer is None else out.reshape(*outer, *out.shape[-2:])


def _only_the_mask_broadcasts(query: Array, key: Array, value: Array, mask: Array | None) -> bool:
    """The usual call, which is spared the views of `_with_four_axes`."""
    if not query.ndim == key.ndim == value.ndim == 4 or (mask is not None and mask.ndim > 4):
        return False
    return query.shape[0] == key.shape[0] == value.shape[0] and query.shape[1] >= key.shape[1] == value.shape[1]


def _with_four_axes(query: Array, key: Array, value: Array, mask: Array | None) -> tuple[list[int], list[Array]]:
    """The result's leading axes, and the arguments with theirs broadcast and joined into batches and heads."""
    given = [query, key, value] + ([] if mask is None else [mask])
    if min(each.ndim for each in given[:3]) < 2:
        raise ValueError("`query`, `key` and `value` need at least two axes, [tokens, D]")
    rank = max(each.ndim for each in given)
    given = [each[(None,) * (max(rank, 4) - each.ndim)] for each in given]
    extents = [[each.shape[axis] for each in given] for axis in range(given[0].ndim - 2)]
    outer = [max(sizes) if min(sizes) else 0 for sizes in extents]
    groups = max(given[1].shape[-3], given[2].shape[-3])
    inner = [(outer[-1], *query.shape[-2:]), (groups, *key.shape[-2:]), (groups, *value.shape[-2:])]
    inner.append((outer[-1], query.shape[-2], key.shape[-2]))
    joined = [
        arrays.broadcast(each, (*outer[:-1], *shape)).reshape(math.prod(outer[:-1]), *shape)
        for each, shape in zip(given, inner, strict=False)
    ]
    return outer[len(outer) + 2 - rank :], joined + [None] * (mask is None)


@autocasting("q", "k", "v")
def dense_attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    lower_right: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    return_lse: bool = False,
) -> tuple[Array, Array]:
    """The operator, which is asked for the log-sum-exp if a backward pass will need it."""
    if bias is not None and needs_gradient((bias,)):
        raise ValueError("attention gives no gradient for its mask: detach `attn_mask`")
    with_lse = return_lse or needs_gradient((q, k, v))
    return _dense(q, k, v, causal, scale, lower_right, window, softcap, bias, with_lse)


def _dense_results(
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    scale: float | None,
    lower_right: bool,
    window: int | None,
    softcap: float | None,
    bias: Array | None,
    return_lse: bool,
) -> tuple[Array, Array]:
    arrays.check(q=q, k=k, v=v, attn_mask=bias)
    batches, heads, t, width = check_dense(q, k, v, causal, window, scale, softcap)
    if bias is not None and arrays.dtype_of(bias) not in programs.Bias.options:
        raise TypeError(f"`attn_mask` must be boolean, bf16, f16 or float32, not {bias.dtype}")
    out = arrays.empty(q, (batches, heads, t, width))
    return out, arrays.empty(q, (batches, heads, t), f32) if return_lse else None


def _gradients(
    forward: Callable[..., tuple[Array, Array]],
    backward: Callable[..., tuple[Array, Array, Array]],
    upstream: tuple[Array | None, Array | None],
    results: tuple[Array, Array],
    return_lse: bool,
    **given: Any,
) -> dict[str, Array]:
    """The autograd formula. Only a direct call of the torch operator can have left the log-sum-exp out."""
    out, lse = results if return_lse else forward(**given, return_lse=True)
    dout, dlse = out.new_zeros(out.shape) if upstream[0] is None else upstream[0], upstream[1] if return_lse else None
    found = backward(dout, out=out, lse=lse, dlse=dlse, deterministic=wants_determinism(), **given)
    return dict(zip("qkv", found, strict=True))


def _dense_gradients(*saved: Any, **given: Any) -> dict[str, Array]:
    return _gradients(_dense, dense_backward, *saved, **given)


@operator(_dense_results, backward=_dense_gradients, materialize_grads=False, name="attention")
def _dense(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    lower_right: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    return_lse: bool = False,
) -> tuple[Array, Array]:
    """The result, and the log-sum-exp or None."""
    out, lse = _dense_results(q, k, v, causal, scale, lower_right, window, softcap, bias, return_lse)
    (batches, heads, t, d), (_, groups, s, width) = q.shape, v.shape
    if batches and heads and t:
        mask = mask_of(causal, lower_right, q, k)
        shape = {"B": batches, "H": heads, "G": groups, "T": t, "S": s, "D": d, "DV": width}
        tiling = tiling_of(arrays.target(q), shape, mask, bias is not None)
        factor, options = options_of(d, scale, window, softcap)
        schedule = with_parameters(programs.dense, causal=mask, tiling=tiling, **options)
        schedule(aligned(q), aligned(k), aligned(v), along_keys(bias), out, lse, factor)
    return out, lse


@autocasting("q", "k", "v")
def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """`attention` within packed sequences: `q` is [tokens, H, D], and `k` and `v` are [keys, G, D].

    Sequence n has the rows from `cu_seqlens[n]` to `cu_seqlens[n + 1]`; both start at 0, and are int32 or int64. A
    causal mask is lower right. Rows after the last sequence give zeros. The log-sum-exp is [H, tokens].
    """
    is_lower_right(causal)
    with_lse = bool(return_lse) or needs_gradient((q, k, v))
    options = bool(causal), number(scale), window_of(window), number(softcap)
    out, lse = packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, *options, with_lse)
    return (out, lse) if return_lse else out


def _packed_results(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    return_lse: bool,
) -> tuple[Array, Array]:
    arrays.check(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    queries, keys, values, offsets = q.shape, k.shape, v.shape, cu_seqlens_q.shape
    if not len(queries) == len(keys) == len(values) == 3 or keys[0] != values[0] or keys[1] != values[1]:
        raise ValueError(f"varlen_attention takes q [T, H, D], k [S, G, D] and v [S, G, DV], not {shapes(q, k, v)}")
    if len(offsets) != 1 or offsets != cu_seqlens_k.shape or offsets[0] < 1:
        raise ValueError(f"both `cu_seqlens` must be [N + 1], not {shapes(cu_seqlens_q, cu_seqlens_k)}")
    (t, heads, size), (_, groups, width) = queries, values
    check(q, k, v, heads, groups, (size, keys[2], width), causal, window, scale, softcap)
    lse = arrays.empty(q, (heads, t), f32) if return_lse else None
    return arrays.empty(q, (t, heads, width)), lse


def _packed_gradients(*saved: Any, **given: Any) -> dict[str, Array]:
    return _gradients(packed_attention, packed_backward, *saved, **given)


@operator(_packed_results, backward=_packed_gradients, materialize_grads=False, name="varlen_attention")
def packed_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> tuple[Array, Array]:
    """The result, and the log-sum-exp or None."""
    out, lse = _packed_results(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale, window, softcap, return_lse)
    for name, offsets, packed in (("cu_seqlens_q", cu_seqlens_q, q), ("cu_seqlens_k", cu_seqlens_k, k)):
        if not arrays.on_gpu(offsets):
            bounds, rows = arrays.to_numpy(offsets).tolist(), packed.shape[0]
            if bounds[0] != 0 or bounds != sorted(bounds) or bounds[-1] > rows:
                raise ValueError(f"`{name}` must start at 0, never fall, and end at {rows} or before")
    if 0 not in (queries := q.shape):
        factor, options = options_of(queries[2], scale, window, softcap)
        schedule = with_parameters(programs.varlen, causal=causal, **options)
        schedule(
            aligned(q), aligned(k), aligned(v), offsets_of(cu_seqlens_q), offsets_of(cu_seqlens_k), out, lse, factor
        )
    return out, lse


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    lengths: Array,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
) -> Array:
    """Causal attention of `q` [B, T, H, D] over caches [pages, page, G, D], which are of its type or e4m3.

    Sequence b has `lengths[b]` keys, the T new ones included, in the pages `block_table[b]`. The caches' values are
    multiplied by `k_scale` and `v_scale`: positive numbers, or float32 arrays of one element. A page number outside the
    cache reads as zeros, and a length is cut to what the table holds.
    """
    (k_array, k_factor), (v_array, v_factor) = _array_and_number(k_scale), _array_and_number(v_scale)
    options = number(scale), window_of(window), number(softcap)
    return attention_over_pages(
        q, k_cache, v_cache, block_table, lengths, *options, k_array, v_array, v_factor, k_factor
    )


def _array_and_number(scale: float | Array | None) -> tuple[Array | None, float]:
    return (None, float(scale)) if scale is not None and isinstance(scale, Real) else (scale, 1.0)


def _paged_results(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    lengths: Array,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    k_scale: Array | None,
    v_scale: Array | None,
    v_factor: float,
    k_factor: float,
) -> Array:
    arrays.check(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        lengths=lengths,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    queries, keys, values, table = q.shape, tuple(k_cache.shape), tuple(v_cache.shape), block_table.shape
    if not len(queries) == len(keys) == len(values) == 4 or keys[:3] != values[:3] or not keys[1]:
        raise ValueError(
            f"paged_attention takes q [B, T, H, D] and caches [pages, page, G, D], not {shapes(q, k_cache, v_cache)}"
        )
    (batches, tokens, heads, size), key_size, width = queries, keys[3], values[3]
    if len(table) != 2 or table[0] != batches or tuple(lengths.shape) != (batches,):
        raise ValueError(f"`block_table` must be [B, pages] and `lengths` [B], not {shapes(block_table, lengths)}")
    for name, given in (("k_scale", k_scale), ("v_scale", v_scale)):
        if given is not None and math.prod(given.shape) != 1:
            raise ValueError(f"`{name}` must have one element, not shape {tuple(given.shape)}")
    for name, given in (("k_scale", k_factor), ("v_scale", v_factor)):
        if not math.isfinite(given):
            raise ValueError(f"`{name}` must be finite, not {given}")
    in_fp8 = arrays.dtype_of(k_cache) is arrays.dtype_of(v_cache) is e4m3
    if in_fp8 and (key_size % 16 or width % 16):
        raise ValueError("the head sizes of an e4m3 cache must be multiples of 16")
    check(q, k_cache, v_cache, heads, keys[2], (size, key_size, width), True, window, scale, softcap, in_fp8)
    return arrays.empty(q, (batches, tokens, heads, width))


@operator(_paged_results, name="paged_attention")
def attention_over_pages(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    lengths: Array,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    v_factor: float = 1.0,
    k_factor: float = 1.0,
) -> Array:
    """The factors multiply the caches, as the arrays `k_scale` and `v_scale` do."""
    out = _paged_results(
        q, k_cache, v_cache, block_table, lengths, scale, window, softcap, k_scale, v_scale, v_factor, k_factor
    )
    (batches, tokens, heads, size), (_, page, groups, width) = q.shape, v_cache.shape
    if batches and tokens and heads:
        factor, options = options_of(size, k_factor * (size**-0.5 if scale is None else scale), window, softcap)
        shape = {
            "B": batches,
            "H": heads,
            "G": groups,
            "T": tokens,
            "S": block_table.shape[1] * page,
            "D": size,
            "DV": width,
        }
        tiling = paged_tiling(arrays.target(q), shape, page, window, arrays.dtype_of(k_cache) is e4m3)
        program, factors = (programs.paged, [factor]) if v_factor == 1 else (programs.scaled_paged, [factor, v_factor])
        schedule = with_parameters(program, tiling=tiling, **options)
        table = block_table if arrays.strides(block_table)[1] == 1 else arrays.copy(block_table)
        scales = [None if each is None else each.reshape(1) for each in (k_scale, v_scale)]
        schedule(
            aligned(q), aligned(k_cache), aligned(v_cache), table, arrays.contiguous(lengths), *scales, out, *factors
        )
    return out
