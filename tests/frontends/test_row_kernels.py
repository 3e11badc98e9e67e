"""Generated kernels without products, on small ragged inputs, against the function in float64."""

import itertools
import math

import pytest

from cake.dispatch.loading import run_file
from cake.frontends.candidates import candidates
from cake.frontends.sizes import concrete
from cake.runtime.compiler import compile_program
from cake.runtime.device import present_target
from cake.verify import check

torch = pytest.importorskip("torch")

from cake.frontends.capture import capture  # noqa: E402

F = torch.nn.functional


def half(*shape):
    return torch.randn(shape).bfloat16()


def single(*shape):
    return torch.randn(shape)


def ids(limit, *shape):
    return torch.randint(limit, shape)


def rotate_half(q, cos, sin):
    low, high = q.chunk(2, -1)
    return q * cos + torch.cat([-high, low], -1) * sin


def rotate_pairs(q, angle):
    even, odd = q[..., 0::2], q[..., 1::2]
    return torch.stack([even * angle.cos() - odd * angle.sin(), odd * angle.cos() + even * angle.sin()], -1).flatten(-2)


def rotate_complex(x, angle):
    turns = torch.polar(torch.ones_like(angle), angle)
    return torch.view_as_real(torch.view_as_complex(x) * turns.conj()[None]).flatten(2)


def softmax_losses(x, y, target):
    logs = x.log_softmax(-1)
    divergence = F.kl_div(y.log_softmax(-1), x.softmax(-1), reduction="batchmean")
    return -(logs.exp() * logs).sum(-1), divergence, F.cross_entropy(x, target, label_smoothing=0.1)


def subtract_target(x, target):
    p = x.softmax(-1)
    p[torch.arange(p.shape[0]), target] -= 1
    return p


def step_lists(a, b):
    means = torch._foreach_lerp([a, b], [b[0] + a, a[0, 0] + b], 0.1)
    torch._foreach_mul_(means, [2.0, 3.0])
    return *torch._foreach_addcmul([a, b], means, means, 0.5), *torch._foreach_norm(means)


def quantized_gate(x):
    gate, up = x.float().chunk(2, -1)
    groups = (F.silu(gate) * up).unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scale).flatten(-2).to(torch.float8_e4m3fn), scale.squeeze(-1)


def block_scales(x):
    blocks = x.float().unflatten(1, (-1, 32)).unflatten(0, (-1, 8))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 127
    return (blocks / scale).round().to(torch.int8).view(x.shape), scale


def layer_norm_gradients(upstream, x, gain):
    unit = F.layer_norm(x, x.shape[-1:])
    scaled = upstream * gain
    to_x = scaled - scaled.mean(-1, keepdim=True) - unit * (scaled * unit).mean(-1, keepdim=True)
    return to_x * x.var(-1, correction=0, keepdim=True).rsqrt(), (upstream * unit).sum(0), upstream.sum(0)


def add_rms_norm(x, residual, gain):
    total = x + residual
    return F.rms_norm(total, gain.shape, gain, 1e-6), total


def activations(x):
    smooth = F.mish(x) + F.softplus(x) + F.elu(x) + F.selu(x) + F.gelu(x) + F.gelu(x, approximate="tanh")
    return smooth + F.leaky_relu(x) + F.hardtanh(x) + F.hardswish(x) + F.softsign(x) + F.logsigmoid(x) + F.relu6(x)


def fill_slices(x, y):
    out = x.clone()
    out[:, 3:9] = y
    out[:, 10::2] *= 2
    out[:, 0] = 1
    return out


FUNCTIONS = {
    "residual and norm": (add_rms_norm, lambda: (half(5, 776), half(5, 776), half(776))),
    "modulated norm": (lambda x, a: F.layer_norm(x, (96,)) * (1 + a), lambda: (half(2, 5, 96), half(2, 1, 96))),
    "long softmax": (lambda x: torch.softmax(x / 0.7, -1), lambda: (half(2, 16408),)),
    "odd softmax": (lambda x: torch.log_softmax(x, -1), lambda: (half(5, 1027),)),
    "long odd softmax": (lambda x, b: torch.softmax(x + b, -1), lambda: (single(2, 8199), single(8199))),
    "short odd softmax": (lambda x: torch.softmax(x, -1), lambda: (half(2, 3, 77),)),
    "causal softmax": (
        lambda x: x.masked_fill(torch.ones_like(x[0], dtype=torch.bool).triu(1), -torch.inf).softmax(-1),
        lambda: (half(3, 40, 40),),
    ),
    "softmax down columns": (lambda x: torch.softmax(x, 1), lambda: (single(2, 37, 24),)),
    "softmax over the batch": (lambda x: torch.softmax(x, 0), lambda: (half(19, 40),)),
    "logsumexp": (lambda x: torch.logsumexp(x, -1), lambda: (single(3, 300),)),
    "cross entropy": (lambda x, t: F.cross_entropy(x, t, reduction="none"), lambda: (single(9, 1001), ids(1001, 9))),
    "mean cross entropy": (
        lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1, ignore_index=3),
        lambda: (single(9, 40), torch.arange(9)),
    ),
    "group norm": (lambda x, g, b: F.silu(F.group_norm(x, 4, g, b)), lambda: (half(2, 12, 4, 8), half(12), half(12))),
    "odd group norm": (lambda x, g: F.group_norm(x, 2, g), lambda: (single(3, 6, 7, 7), single(6))),
    "instance norm": (F.instance_norm, lambda: (single(2, 3, 10, 10),)),
    "batch statistics": (lambda x: F.batch_norm(x, None, None, training=True), lambda: (single(3, 2, 24, 24) + 50,)),
    "running statistics": (
        lambda x, mean, var: F.batch_norm(x, mean, var.abs()),
        lambda: (half(3, 5, 6, 8), half(5), half(5)),
    ),
    "channel norm": (lambda x: F.normalize(x, dim=1), lambda: (half(2, 20, 5, 8),)),
    "rotary halves": (rotate_half, lambda: (half(3, 5, 64), half(3, 1, 64), half(3, 1, 64))),
    "rotary pairs": (rotate_pairs, lambda: (single(3, 5, 32), single(3, 1, 16))),
    "fp8 groups": (quantized_gate, lambda: (half(3, 768),)),
    "int8 blocks": (block_scales, lambda: (single(16, 96),)),
    "from fp8": (lambda x, s: x.to(s.dtype) * s, lambda: (single(5, 64).to(torch.float8_e4m3fn), half(5, 1))),
    "row and column sums": (layer_norm_gradients, lambda: (single(13, 264), single(13, 264), single(264))),
    "tall column sums": (lambda x: (x.sum(0), x.amax(0)), lambda: (single(2100, 12),)),
    "odd middle axis": (lambda x: (x.mean(1), x.argmax(1), x.min(1)[0]), lambda: (single(2, 50, 35),)),
    "tall column statistics": (lambda x: (x.var(0), x.softmax(0)), lambda: (single(2100, 8) + 3,)),
    "one long row": (lambda x: (x.var(), x.logsumexp(0), (x > 0).sum(), (x > 9).any()), lambda: (single(270001),)),
    "mean square error": (F.mse_loss, lambda: (single(40, 1000), single(40, 1000))),
    "vector sum": (lambda x: (x * x).sum(), lambda: (single(40003),)),
    "frobenius": (lambda x: x / x.norm(), lambda: (single(7, 5, 9),)),
    "divergence": (
        lambda p, q: F.kl_div(p.log_softmax(-1), q.softmax(-1), reduction="batchmean"),
        lambda: (single(5, 600), single(5, 600)),
    ),
    "triplet loss": (F.triplet_margin_loss, lambda: (single(6, 50), single(6, 50), single(6, 50))),
    "extremes": (lambda x: (*x.max(-1), x.argmin(), x.std(-1), x.prod(-1)), lambda: (single(5, 33),)),
    "truth": (lambda x: ((x > 2).any(-1), (x > -2).all(-1), (x > 0).sum(-1), x > 0), lambda: (single(7, 48),)),
    "activations": (activations, lambda: (single(3, 333) * 3,)),
    "16-bit activations": (activations, lambda: (half(3, 64) * 3,)),
    "odd vector": (lambda x: x.relu() ** 1.5, lambda: (single(1003),)),
    "narrow rows": (lambda x, b, s: x * s + b, lambda: (single(50, 3), single(3), torch.tensor(2.0))),
    "outer sum": (lambda a, b: a[:, None] + b, lambda: (single(7), single(45))),
    "integers": (
        lambda a, b: (a // b, a % b, a.div(b, rounding_mode="trunc"), a & b),
        lambda: (ids(99, 40) - 50, ids(9, 40) + 1),
    ),
    "float64": (lambda x: x.softmax(-1) + x.tanh(), lambda: (single(3, 50).double(),)),
    "transpose": (lambda x: x.T.contiguous() * 2, lambda: (half(72, 40),)),
    "heads first": (lambda x: x.view(2, 5, 3, 16).transpose(1, 2) + 1, lambda: (half(2, 5, 48),)),
    "copies": (lambda x: (x, x.view(-1), x[1:, 2:], x.flip(1), x.roll(3, 1), x.repeat(2, 3)), lambda: (half(4, 10),)),
    "cat and pad": (lambda a, b: F.pad(torch.cat([a, b], 1), (1, 2, 0, 1)).exp(), lambda: (single(3, 8), single(3, 5))),
    "norm of a cat": (lambda a, b: F.layer_norm(torch.cat([a, b], 1), (56,)), lambda: (half(3, 32), half(3, 24))),
    "slice assignment": (fill_slices, lambda: (single(3, 16), single(3, 6))),
    "embedding": (lambda t, w: F.layer_norm(F.embedding(t, w), (48,)), lambda: (ids(11, 2, 5), half(11, 48))),
    "gathers": (
        lambda x, i: (x.gather(1, i), x[:, -i[0]], x.index_select(1, i[1])),
        lambda: (single(4, 20), ids(20, 4, 9)),
    ),
    "gather by argmax": (lambda x, y: y.gather(1, x.argmax(1, True)), lambda: (single(5, 40), single(5, 40))),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + 1, lambda: (single(2, 3, 10, 9),)),
    "pools of odd images": (
        lambda x, y: (F.max_pool2d(x, 3, 2), F.avg_pool2d(y, 3, 1, 1) - y),
        lambda: (half(2, 3, 9, 71), half(2, 3, 5, 35)),
    ),
    "odd rows with a gain": (lambda x, gain: F.layer_norm(x, gain.shape, gain), lambda: (half(5, 131), half(131))),
    "a wide pool": (lambda x: F.avg_pool2d(x, 7, 5), lambda: (half(2, 3, 12, 33),)),
    "a padded pool of odd volumes": (lambda x: F.max_pool3d(x, 3, 2, 1), lambda: (single(2, 2, 5, 5, 69),)),
    "average pools": (
        lambda x: (F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), F.avg_pool1d(x[0], 4, 3, 2)),
        lambda: (single(2, 3, 8, 11),),
    ),
    "scans": (lambda x: (x.cumsum(1), x.flip(1).cumsum(1).flip(1), x.cumprod(0)), lambda: (single(5, 1100),)),
    "long scans": (lambda x: (x.cumsum(1) * x, (x > 0).cumsum(1)), lambda: (single(2, 8301) + 1,)),
    "tall scans": (lambda x: (x.cumsum(1), (1 + x / 99).cumprod(1)), lambda: (single(2, 150, 12) + 1,)),
    "long argmax": (lambda x: (x.argmax(), (x * 9).long().argmin()), lambda: (single(270001).round(),)),
    "padded windows": (
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
        lambda: (half(2, 2, 6, 16),),
    ),
    "shifts and shuffles": (
        lambda x: (x - x.roll(1, -1), F.pixel_shuffle(x, 2), x[..., ::4]),
        lambda: (half(2, 4, 3, 32),),
    ),
    "nearest, enlarged": (lambda x: F.interpolate(x, scale_factor=(3, 2)), lambda: (half(2, 2, 3, 16),)),
    "linear, by three": (lambda x: F.interpolate(x, size=48, mode="linear"), lambda: (single(2, 3, 16),)),
    "trilinear": (
        lambda x: F.interpolate(x, scale_factor=(1, 4, 2), mode="trilinear"),
        lambda: (single(2, 2, 2, 1, 16),),
    ),
    "resized": (lambda x: F.interpolate(x, size=(5, 36), mode="bilinear"), lambda: (single(2, 2, 7, 20),)),
    "all pairs": (lambda a, b: (a[:, None, :2] - b[:, 2:]).abs().sum(-1), lambda: (single(3, 4), single(1030, 4))),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), lambda: (single(2, 2, 4, 8),)),
    "short odd rows": (lambda x, s: (x.mean(-1), (x * s).softmax(-1)), lambda: (half(1403, 49), half(1403, 1))),
    "pooled rows of a table": (lambda t, w: F.embedding(t, w).sum(1), lambda: (ids(11, 5, 9), half(11, 48))),
    "entropy and smoothing": (softmax_losses, lambda: (single(3, 8200) * 3, single(3, 8200), ids(8200, 3))),
    "channels last": (
        lambda x: F.group_norm(x.permute(0, 3, 1, 2), 4).permute(0, 2, 3, 1),
        lambda: (single(2, 12, 12, 16) + 9,),
    ),
    "pairwise": (lambda a, b: (a[:, None] - b).square().sum(-1) + a.sum(1, True), lambda: (single(7, 3), single(2, 3))),
    "inverse hyperbolics": (
        lambda x, n: (x.asinh(), (2 + x.abs()).acosh(), x.signbit(), torch.ldexp(x, n)),
        lambda: (single(4, 40) ** 7, ids(5, 4, 40)),
    ),
    "distances": (lambda a, b: torch.cdist(a, b, p=1) + torch.cdist(a, b), lambda: (single(5, 24), single(8, 24))),
    "one element a row": (subtract_target, lambda: (single(5, 40), ids(80, 5) - 40)),
    "lists of tensors": (step_lists, lambda: (single(4, 40), single(24))),
    "sums past f16": (lambda x: x.mean(1, True) * x.var(1).mean(), lambda: (single(3, 4000).half() + 30,)),
    "complex rotary": (rotate_complex, lambda: (single(3, 5, 16, 2), single(5, 16))),
}
QUICK = {
    *("odd softmax", "softmax down columns", "mean cross entropy", "group norm", "rotary halves", "fp8 groups"),
    *("row and column sums", "mean square error", "extremes", "16-bit activations", "copies", "gathers", "scans"),
    *("padded windows", "tall scans", "pools of odd images"),
}
TOLERANCES = {1: 7e-2, 2: 6e-3, 4: 2e-5, 8: 1e-12}
"""By the size of a float, relative to the result and its typical size."""


@pytest.fixture
def programs(tmp_path):
    """Gives a function's graph, and its candidates by title."""
    paths = (tmp_path / f"candidate{number}.py" for number in itertools.count())

    def generate(function, inputs, target="sm_90a"):
        graph, found = capture(function, inputs), {}
        for candidate, path in zip(candidates(graph, target), paths, strict=False):
            path.write_text(candidate.source)
            found[candidate.title] = getattr(run_file(path), graph.name)
        return graph, found

    return generate


def run(program, graph, inputs):
    sizes = {
        str(name): n
        for each, x in zip(graph.arguments, inputs, strict=False)
        for name, n in zip(each.shape, x.shape, strict=True)
    }
    tensors, outputs = [*inputs], []
    for each in graph.arguments[len(inputs) :]:
        if each.kind == "constant":
            tensors.append(graph.constants[each.origin].to(inputs[0].device))
        else:
            shape, dtype = [concrete(size, sizes) for size in each.shape], getattr(torch, each.dtype.storage.name)
            outputs.append(torch.full(shape, 77, device=inputs[0].device).to(dtype))
    pairs = zip(graph.arguments, [*tensors, *outputs], strict=True)
    program(*(tensor.view([concrete(size, sizes) for size in each.declared]) for each, tensor in pairs))
    return outputs


def assert_right(program, graph, function, inputs):
    wanted = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    for found, expected in zip(
        run(program, graph, inputs), wanted if isinstance(wanted, tuple) else [wanted], strict=True
    ):
        scale = float(expected.double().nan_to_num(0, 0, 0).square().mean().sqrt())
        tolerance = TOLERANCES[found.element_size()] * found.is_floating_point()
        torch.testing.assert_close(
            found.double(), expected.double(), rtol=2 * tolerance, atol=tolerance * scale, equal_nan=True
        )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive) for name in FUNCTIONS]
)
@pytest.mark.sweep(every=2)
def test_every_candidate_is_right_and_proved(name, programs):
    function, make = FUNCTIONS[name]
    torch.manual_seed(0)
    inputs = make()
    graph, found = programs(function, inputs)
    for program in found.values():
        assert_right(program, graph, function, inputs)
    assert check(next(iter(found.values())).trace()).verdict == "proved"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_choice_is_right_without_clusters_and_compiles(name, programs):
    function, make = FUNCTIONS[name]
    torch.manual_seed(0)
    inputs = make()
    graph, found = programs(function, inputs, "sm_89")
    first = next(iter(found.values()))
    compile_program(first.trace())
    for key, choices in first.signature.tunable.items():
        for choice in choices[1:]:
            assert_right(first.with_parameters(**{key: choice}), graph, function, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_a_gpu(name, programs):
    function, make = FUNCTIONS[name]
    torch.manual_seed(0)
    inputs = [x.cuda() for x in make()]
    graph, found = programs(function, inputs, present_target())
    for program in found.values():
        assert_right(program, graph, function, inputs)


@pytest.mark.parametrize("name", ["odd softmax", "row and column sums"])
def test_other_leading_sizes(name, programs):
    function, make = FUNCTIONS[name]
    example = make()
    graph, found = programs(function, example)
    for rows in (1, 18):
        inputs = [torch.randn(rows, x.shape[1]).to(x.dtype) if x.ndim == 2 else x for x in example]
        assert_right(next(iter(found.values())), graph, function, inputs)


def test_infinities_nans_ties_and_large_means(programs):
    def statistics(x):
        return x.softmax(-1), x.logsumexp(-1), x.amax(-1), x.argmax(-1), x.relu()

    x = single(6, 300)
    x[0, :290], x[1], x[2, 7], x[3, [40, 200]], x[4, [9, 100]], x[5] = -math.inf, -math.inf, math.inf, math.nan, 9, 3e4
    graph, found = programs(statistics, [x])
    for program in found.values():
        assert_right(program, graph, statistics, [x])
    x = single(2, 300) + 1000
    graph, found = programs(lambda x: x.var(-1), [x])
    for program in found.values():
        torch.testing.assert_close(run(program, graph, [x])[0], x.double().var(-1).float(), rtol=1e-3, atol=0)


def test_masked_logits_in_one_pass(programs):
    def divergence(x, y):
        return F.kl_div(y.log_softmax(-1), x.softmax(-1), reduction="none").sum(-1), y.logsumexp(-1)

    x, y = single(2, 8192), single(2, 8192)
    x[0, :8000], y[1] = -math.inf, torch.finfo(y.dtype).min
    graph, found = programs(divergence, [x, y])
    first = next(title for title in found if "one pass" in title)
    torch.testing.assert_close(run(found[first], graph, [x, y])[0][0], divergence(x, y)[0][0], rtol=1e-4, atol=0)
    torch.testing.assert_close(run(found[first], graph, [x, y])[1], divergence(x, y)[1])


def test_small_arguments_keep_their_digits_in_16_bits(programs):
    def near_zero(x):
        return x.expm1(), x.log1p()

    sizes = torch.logspace(-4.2, -0.01, 252)
    x = torch.cat([sizes, -sizes, torch.tensor([0, -1, -2, 11, 6e4, math.inf, -math.inf, math.nan])]).half()
    graph, found = programs(near_zero, [x])
    for ours, wanted in zip(run(found["elementwise"], graph, [x]), near_zero(x.double()), strict=True):
        torch.testing.assert_close(ours, wanted.half(), rtol=2**-10, atol=0, equal_nan=True)


def test_rounding_that_the_user_wrote_is_kept(programs):
    def split(x):
        high = x.bfloat16()
        return x - high.float(), (x * 0 + 49) / 49 == 1

    x = single(2, 16)
    graph, found = programs(split, [x])
    assert all(map(torch.equal, run(found["elementwise"], graph, [x]), split(x)))


def test_structures_at_full_size(programs):
    def launches(function, *shapes, target="sm_90a"):
        inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
        return programs(function, inputs, target)[1]

    long_rows = launches(lambda x: x.softmax(-1), (2048, 128256))
    assert any("cluster" in title for title in long_rows) and any("2 passes" in title for title in long_rows)
    assert not any("cluster" in title for title in launches(lambda x: x.softmax(-1), (2048, 128256), target="sm_80"))
    fused = next(iter(launches(layer_norm_gradients, (8192, 4096), (8192, 4096), (4096,)).values()))
    assert len(fused.trace().kernels) == 2
    pooled = launches(lambda x, keep: F.normalize((x * keep).sum(1)), (64, 512, 1024), (64, 512, 1))
    assert len(next(iter(pooled.values())).trace().kernels) == 2
    assert "stretch" in next(iter(launches(lambda x: x.cumsum(1), (4, 1 << 22))))
    odd = next(iter(launches(lambda x: x.logsumexp(-1), (4096, 50257)).values()))
    assert "v4.b32" in compile_program(odd.trace()).ptx
