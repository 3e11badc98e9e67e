"""`cake.kernels.matmul`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from cake.kernels.gemm import blackwell, hopper, warp_mma
from cake.runtime import arrays
from cake.targets import Target


@arrays.replayed
def matmul(a: Any, b: Any) -> Any:
    """`a @ b` for bf16 or f16 operands of shapes [..., M, K] and [K, N], summed in float32.

    `b` may be a transposed view. An operand whose rows are not 16-byte aligned is copied first.
    """
    arrays.check(a=a, b=b)
    if a.ndim < 1 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"matmul takes shapes [..., M, K] and [K, N], not {tuple(a.shape)} and {tuple(b.shape)}")
    hopper.matmul.signature.choose_dtypes({"a": arrays.dtype_of(a), "b": arrays.dtype_of(b)})
    (k, n), m, shape = b.shape, math.prod(a.shape[:-1]), (*a.shape[:-1], b.shape[1])
    if 0 in (m, n, k):
        return arrays.zeros(a, shape)
    out = arrays.empty(a, (m, n))
    left = arrays.aligned(a if a.ndim == 2 else a.reshape(m, k))
    plain, transposed = _routes(arrays.target(a), n)
    if not arrays.is_aligned(b) and arrays.is_aligned(b.T):
        transposed(left, b.T, out)
    else:
        plain(left, arrays.aligned(b), out)
    return out if a.ndim == 2 else out.reshape(shape)


def _routes(target: Target, n: int) -> list[Callable[..., None]]:
    """The schedules for `a @ b` and for `a @ b.T`, with the target's own tensor instructions."""
    if "wgmma" in target.features:
        return [partial(schedule, staged=n % 8 == 0) for schedule in (hopper.matmul, hopper.matmul_nt)]
    module = blackwell if "tcgen05" in target.features else warp_mma
    return [module.matmul, module.matmul_nt]
