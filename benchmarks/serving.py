"""The fp8, grouped, latent-attention and indexer kernels, beside their peers in torch. Needs an H100.

python benchmarks/serving.py [fp8] [grouped] [mla] [logits]
"""

import argparse
from functools import partial

import torch

from cake import kernels
from cake.dispatch import catalog
from cake.kernels.fp8_linear.reference import scaled_product
from cake.kernels.mla.reference import attend_latent
from cake.measure.compare import relative_error
from cake.measure.timing import measure

FP8 = [(4096, 7168, 4096), (4096, 4096, 7168), (128, 7168, 4096), (64, 2048, 7168)]
GROUPED = [(32, 128, 4096, 7168), (8, 2048, 4096, 7168), (128, 256, 1536, 2048)]
"""Groups, the rows of each, N and K."""


def draw(name, **changes):
    contract = catalog.workload_named(name)
    return contract.draw(next(iter(contract.inputs)), {**contract.shape, **changes}, 0, "cuda")


def report(label, ours, operations, moved, peer=None):
    """`moved` is the bytes that must be read and written."""
    times = measure({"cake": ours, **({"peer": peer} if peer else {})})
    us = times["cake"].gpu_us
    line = f"{label}: {us:.1f} us, {operations / us / 1e6:.0f} TFLOP/s, {moved / us / 1e6:.2f} TB/s"
    if peer:
        torch.testing.assert_close(found := ours(), peer(), rtol=2**-6, atol=float(found.abs().max()) * 2**-7)
        line += f"; torch {times['peer'].gpu_us:.1f} us, {times['peer'].gpu_us / us:.2f}x"
    print(f"{line} ({times['cake'].card})", flush=True)


def fp8():
    for m, n, k in FP8:
        x, x_scale, weight, weight_scale = given = draw("fp8-linear", M=m, N=n, K=k).values()
        by_column = x_scale.T.contiguous().T
        cublas = partial(torch._scaled_mm, x, weight.T, by_column, weight_scale.T, out_dtype=torch.bfloat16)
        ours = partial(kernels.fp8_linear, *given)
        report(f"fp8_linear {m}x{n}x{k}", ours, 2 * m * n * k, (m + n) * k + 2 * m * n, cublas)


def grouped():
    for groups, rows, n, k in GROUPED:
        m, equal = groups * rows, torch.full((groups,), rows, dtype=torch.int32, device="cuda")
        x, weight, ragged = draw("grouped-linear", M=m, N=n, K=k, E=groups).values()
        ragged[-1] += m - ragged.sum()
        for label, sizes in (("", equal), (", ragged", ragged)):
            peer = partial(torch._grouped_mm, x, weight.mT, sizes.cumsum(0).int())
            ours, moved = partial(kernels.grouped_linear, x, weight, sizes), x.nbytes + weight.nbytes + 2 * m * n
            report(f"grouped_linear bf16 {groups} of {rows}x{n}x{k}{label}", ours, 2 * m * n * k, moved, peer)

    for layout, groups, rows, n, k in [("contiguous", 8, 2048, 4096, 7168), ("masked", 256, 128, 4096, 7168)]:
        m, sizes = groups * rows, torch.full((groups,), rows, dtype=torch.int32, device="cuda")
        x, one_weight, _, x_scale, one_scale = draw("grouped-linear-fp8", M=m, N=n, K=k, E=1).values()
        weight, weight_scale = one_weight.repeat(groups, 1, 1), one_scale.repeat(groups, 1, 1)
        if layout == "masked":
            x, x_scale = x.view(groups, rows, k), x_scale.view(groups, rows, -1)
        ours = partial(kernels.grouped_linear, x, weight, sizes, x_scale, weight_scale)
        last_x, last_scale = (each.flatten(0, -2)[-rows:] for each in (x, x_scale))
        wanted = scaled_product(*(each.double() for each in (last_x, last_scale, one_weight[0], one_scale[0])))
        assert relative_error({}, {"out": wanted}, {"out": ours().flatten(0, -2)[-rows:].double()}) < 2**-7
        moved = x.nbytes + weight.nbytes + 2 * m * n
        report(f"grouped_linear fp8 {layout} {groups} of {rows}x{n}x{k}", ours, 2 * m * n * k, moved)


def mla():
    for name, heads, keys in [("mla-decode", 128, 4096), ("mla-decode", 16, 4096), ("mla-sparse", 128, 2048)]:
        given = draw(name, H=heads)
        batch, full = len(given["q"]), given["lengths"]
        lengths = {"equal": full}
        if name == "mla-decode":
            lengths["ragged"] = (torch.rand(batch, device=full.device) * full).int() + 1
            lengths["one long"] = torch.cat([full[:1], full[1:] // 16])
        for label, each in lengths.items():
            given["lengths"], seen = each, int(each.clamp(max=keys).sum())
            ours = partial(kernels.mla_decode, **given, scale=576**-0.5)
            wide = {key: array.double() if array.is_floating_point() else array for key, array in given.items()}
            assert relative_error({}, {"out": attend_latent(**wide, scale=576**-0.5)}, {"out": ours().double()}) < 2**-6
            moved = 2 * (seen * 576 + batch * heads * (576 + 512))
            report(f"{name} B{batch} H{heads}, {label}, up to {keys} keys", ours, 2 * heads * seen * (576 + 512), moved)


def logits():
    for name, function in [("mqa-logits", kernels.mqa_logits), ("paged-mqa-logits", kernels.paged_mqa_logits)]:
        contract, given = catalog.workload_named(name), draw(name)
        (q, k, k_scale, *_), out = given.values(), function(**given)
        assert contract.error_of(given, contract.expected(given, contract.shape), {"out": out}) < contract.tolerance
        operations, moved = 2 * out.numel() * q.shape[-2] * q.shape[-1], k.nbytes + k_scale.nbytes + out.nbytes
        report(f"{name} {tuple(out.shape)}", partial(function, **given), operations, moved)


def main():
    parts = {part.__name__: part for part in (fp8, grouped, mla, logits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts])
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
