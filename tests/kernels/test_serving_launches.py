"""Attention and the serving kernels on the stand-in driver: real sizes, scratch, and how many kernels they compile."""

import math
import mmap
from functools import partial
from types import SimpleNamespace

import pytest
from stand_in_driver import forget_plans

import cake
from cake import kernels
from cake.codegen.lower import lower
from cake.kernels.attention.backward.api import packed_backward
from cake.runtime import ahead, executable, kinds
from cake.runtime.compiler import compile_source

torch = pytest.importorskip("torch")
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
INDEX, FP8, FLOAT = torch.int32, torch.float8_e4m3fn, torch.float32
MAP_NORESERVE = 0x4000


def untouched(*shape, dtype=torch.bfloat16):
    """A tensor of any size that takes no memory."""
    memory = mmap.mmap(-1, max(math.prod(shape), 1) * dtype.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=dtype)[: math.prod(shape)].view(shape)


@pytest.fixture
def card(fake, torch_on_fake, monkeypatch):
    """It lists the programs that are compiled and the bytes of scratch, and spends no time in NVRTC."""
    fake.compiled, fake.scratch = [], [0]
    cubin = compile_source('extern "C" __global__ void idle() {}', "sm_90a").cubin

    def lower_only(program, **options):
        fake.compiled.append(program.name)
        return SimpleNamespace(lowered=lower(program), cubin=cubin)

    streams = kinds.TorchKind().streams(0)._replace(allocate=lambda size, _: fake.scratch.append(size) or 1 << 20)
    monkeypatch.setattr(kinds.TorchKind, "streams", lambda self, index: streams)
    monkeypatch.setattr(
        kinds.TorchKind, "empty", lambda self, like, shape, dtype: untouched(*shape, dtype=self.type_of(dtype))
    )
    for module in (executable, ahead):
        monkeypatch.setattr(module, "compile_program", lower_only)
    forget_plans()
    yield fake
    forget_plans()


def dense(batches, tokens, keys):
    k = untouched(batches, 8, keys, 128)
    kernels.attention(untouched(batches, 32, tokens, 128), k, k, causal="lower_right")


def dense_backward(batches, tokens):
    q, k = untouched(batches, 32, tokens, 128), untouched(batches, 8, tokens, 128)
    kernels.attention_backward(q, q, k, k, q, untouched(*q.shape[:3], dtype=FLOAT), causal=True)


def packed(sequences, tokens):
    q, k, offsets = untouched(tokens, 32, 128), untouched(tokens, 8, 128), untouched(sequences + 1, dtype=INDEX)
    out, lse = kernels.varlen_attention(q, k, k, offsets, offsets, causal=True, return_lse=True)
    packed_backward(q, q, k, k, out, lse, offsets, offsets, True)


def pages(batches, width):
    return untouched(batches, width, dtype=INDEX), untouched(batches, dtype=INDEX)


def paged(batches, tokens, width, dtype=torch.bfloat16, **options):
    cache = untouched(1 << 18, 16, 8, 128, dtype=dtype)
    kernels.paged_attention(untouched(batches, tokens, 32, 128), cache, cache, *pages(batches, width), **options)


def sparse(batches, tokens, keys):
    k, blocks = untouched(batches, 4, keys, 128), untouched(batches, 4, tokens, 16, dtype=INDEX)
    kernels.sparse_attention(untouched(batches, 64, tokens, 128), k, k, blocks)


def latent(batches, tokens):
    q, cache = untouched(batches, tokens, 128, 576), untouched(1 << 17, 64, 576)
    kernels.mla_decode(q, cache, *pages(batches, 64), scale=0.1)


def logits(tokens, keys):
    q, k, bounds = (
        untouched(tokens, 64, 128, dtype=FP8),
        untouched(keys, 128, dtype=FP8),
        untouched(tokens, dtype=INDEX),
    )
    kernels.mqa_logits(q, k, untouched(keys, dtype=FLOAT), untouched(tokens, 64, dtype=FLOAT), bounds, bounds)


def experts(tokens):
    routes = untouched(tokens, 2, dtype=INDEX), untouched(tokens, 2, dtype=FLOAT)
    kernels.fused_moe(
        untouched(tokens, 4096), untouched(8, 28672, 4096), None, untouched(8, 4096, 14336), None, *routes
    )


@pytest.mark.parametrize(
    ("call", "sizes", "scratch_gib"),
    [
        exhaustive(dense, (8, 1 << 17, 1 << 17), 0),
        exhaustive(dense, (128, 1, 32768), 0.01),
        exhaustive(dense_backward, (8, 1 << 17), 16.3),
        exhaustive(dense_backward, (70000, 16), 2.2),
        exhaustive(packed, (64, 1 << 20), 16.4),
        (packed, (4096, 1 << 16), 0.15),
        exhaustive(paged, (4096, 1, 8192), 0.1),
        exhaustive(paged, (4, 1 << 17, 8192), 0),
        exhaustive(sparse, (1, 1 << 19, 1 << 19), 1),
        exhaustive(sparse, (256, 1, 1 << 20), 0.1),
        exhaustive(latent, (40000, 1), 0.1),
        (latent, (4, 8192), 0),
        exhaustive(logits, (32768, 1 << 17), 0),
        exhaustive(experts, (1 << 17,), 9.1),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_large_calls_launch_with_modest_scratch(call, sizes, scratch_gib, card):
    """Most have a tensor of 2^31 elements or more. The driver refuses what is outside CUDA's limits."""
    call(*sizes)
    assert card.launches and max(card.scratch) <= scratch_gib * 2**30


def test_each_layers_scales_share_one_kernel(card):
    for layer in range(4):
        paged(2, 1, 64, FP8, k_scale=0.5 + layer, v_scale=0.25 + layer)
    assert len(card.compiled) == 1 and len(card.launches) == 8


@pytest.mark.parametrize(
    ("call", "most"),
    [
        pytest.param(lambda size: paged(1 + size % 40, 1, 1 + size // 16), 3, id="paged decode"),
        exhaustive(lambda size: paged(2, size, 1 + size // 8), 8, id="paged prefill"),
        exhaustive(lambda size: dense(2, 1, size), 3, id="decode"),
        exhaustive(lambda size: dense(2, size, size), 8, id="prefill"),
    ],
)
def test_growing_lengths_need_few_kernels_and_compile_ahead(call, most, card, monkeypatch):
    sizes = [*range(1, 70), *range(70, 9000, 61)]
    assert 0 < cake.compile_ahead(call, sizes) <= most and not card.launches
    for step in ("compile_program", "Loaded"):
        monkeypatch.setattr(executable, step, lambda *_, **__: pytest.fail("it was not ready"))
    for size in sizes:
        call(size)
    assert len(card.launches) >= len(sizes)


@pytest.mark.exhaustive
def test_a_backward_pass_compiles_ahead_on_the_callers_thread(card):
    def step(tokens):
        assert not torch.autograd.is_multithreading_enabled()
        q = untouched(1, 2, tokens, 64).requires_grad_()
        kernels.attention(q, q, q, causal=True).backward(untouched(*q.shape))

    assert cake.compile_ahead(step, [128]) == 2 and not card.launches
    assert card.compiled == ["attention_dense", "attention_backward_dense"]
