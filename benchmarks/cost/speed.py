"""How long an estimate of the library's GEMM takes, hints included. Needs no GPU."""

import time
from statistics import median

from cake.cost import estimate
from cake.kernels.gemm.hopper import matmul


def milliseconds(program, shape):
    began = time.process_time()
    estimate(program, shape)
    return 1e3 * (time.process_time() - began)


if __name__ == "__main__":
    traced = matmul.trace()
    for shape in ({}, {"M": 40960}, {"K": 40960}, {"M": 40960, "N": 40960, "K": 40960}):
        print(f"{median(milliseconds(traced, shape) for _ in range(9)):5.0f} ms of one core  {shape or 'the example'}")
