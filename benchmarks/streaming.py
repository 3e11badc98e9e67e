"""k-means and kNN on streamed host data, beside the rate of a copy from pinned memory.

    python benchmarks/streaming.py [--mib 8192] [--pinned]

Needs torch. Without a GPU, `--mib 0.1` only tries the script in the simulator.
"""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from cake.kernels import kmeans, kmeans_assign, knn
from cake.kernels.kmeans.reference import nearest_centroid
from cake.runtime import transfer

D, K, ITERATIONS = 256, 64, 3


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def points(size: int, pinned: bool) -> np.ndarray:
    block = np.random.default_rng(0).standard_normal((min(1 << 15, size // (4 * D)), D), np.float32)
    shape = (size // block.nbytes, *block.shape)
    x = torch.empty(shape, pin_memory=True).numpy() if pinned else np.empty(shape, np.float32)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda at: np.add(block, at / 64, out=x[at]), range(len(x))))
    return x.reshape(-1, D)


def link_rate() -> float:
    if not torch.cuda.is_available():
        return np.nan
    pinned = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    return pinned.nbytes / min(seconds(partial(pinned.cuda().copy_, pinned)) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=float, default=8192, help="the data's size; half as much of the card is used")
    parser.add_argument("--pinned", action="store_true", help="hold the data in pinned memory")
    options = parser.parse_args()
    os.environ["CAKE_STREAM_MIB"] = str(options.mib / 2)
    x, link = points(int(options.mib * 2**20), options.pinned), link_rate()
    print(f"a copy from pinned memory runs at {link / 1e9:.1f} GB/s")
    chosen, sample = np.linspace(0, len(x) - 1, K).astype(int), slice(None, None, len(x) // 2000 + 1)
    start = x[chosen]

    def are_nearest(labels: np.ndarray, centroids: np.ndarray) -> bool:
        wanted = nearest_centroid(x[sample].astype(float)[None], centroids.astype(float)[None])[0]
        return (labels[sample] == wanted).mean() > 0.999

    fit = partial(kmeans, x, K, init=start, max_iter=ITERATIONS, tol=0)
    for name, call, is_right in (
        ("kmeans", fit, lambda found: are_nearest(*found[:2])),
        ("kmeans_assign", partial(kmeans_assign, x, start), lambda found: are_nearest(found, start)),
        ("knn", partial(knn, start, x, 10), lambda found: (found[1][:, 0] == chosen).all()),
    ):
        with patch.object(transfer, "start_upload", wraps=transfer.start_upload) as uploads:
            assert is_right(call()), f"{name} is wrong"
        sent = sum(upload.args[-1] for upload in uploads.call_args_list)  # A fit keeps some pieces on the card.
        rate = sent / min(seconds(call) for _ in range(2 if link > 0 else 1))
        print(f"{name}: {sent / 1e9:.1f} GB at {rate / 1e9:.1f} GB/s, {rate / link:.0%} of the pinned rate", flush=True)


if __name__ == "__main__":
    main()
