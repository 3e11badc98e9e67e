"""Functions with matrix products, each with the shapes of small, ragged inputs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Weight:
    """Scaled so that its products stay near 1."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Integers:
    limit: int
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.int64


def weight(*shape):
    return Weight(shape)


def inputs_for(shapes, dtype, device="cpu"):
    def one(given):
        if isinstance(given, Integers):
            return torch.randint(given.limit, given.shape, dtype=given.dtype, device=device)
        if isinstance(given, Weight):
            return (torch.randn(given.shape, device=device) * given.shape[-1] ** -0.5).to(given.dtype or dtype)
        return torch.randn(given, device=device).to(dtype)

    return [one(given) for given in shapes]


def interleaved_gate(x, w, bias):
    both = F.linear(x, w, bias)
    return both[..., ::2].sigmoid() * both[..., 1::2]


CASES = {
    "interleaved_gate": (interleaved_gate, [(70, 72), (272, 72), (272,)], torch.bfloat16),
}


def case(*shapes, dtype=torch.bfloat16):
    def register(function):
        CASES[function.__name__] = (function, shapes, dtype)
        return function

    return register


@case((150, 72), weight(136, 72), weight(136, 72))
def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@case((5, 200), (200,), weight(72, 200), weight(72, 200))
def norm_then_gated(x, gain, gate, up):
    x = F.rms_norm(x, gain.shape, gain, 1e-6)
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@case((2, 75, 72), weight(200, 72), (200,), dtype=torch.float16)
def linear_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


@case((70, 72), weight(300, 72), Integers(300, (70,)))
def linear_cross_entropy(x, w, target):
    return F.cross_entropy(F.linear(x, w).float(), target, reduction="none")


@case((150, 136), weight(72, 136), (72,), weight(16, 136), weight(72, 16))
def low_rank_update(x, w, bias, down, up):
    return F.linear(x, w, bias) + 0.3 * F.linear(F.linear(x, down), up)


@case((150, 136), weight(60, 136))
def router(x, w):
    return torch.softmax(F.linear(x, w).float(), -1)


@case((200, 40), weight(152, 40), (152,), weight(40, 152), (40,))
def residual_mlp(x, w1, b1, w2, b2):
    return x + F.linear(F.relu(F.linear(x, w1, b1)), w2, b2)


@case((5, 32, 24), (3, 100, 24))
def late_interaction(queries, documents):
    return torch.einsum("qtd,nsd->qnts", queries, documents).amax(-1).float().sum(-1)


@case((2, 70, 3, 32), (2, 300, 3, 32), (2, 300, 3, 24))
def attention_by_hand(q, k, v):
    scores = torch.einsum("bthd,bshd->bhts", q, k) * 32**-0.5
    return torch.einsum("bhts,bshd->bthd", scores.float().softmax(-1).to(q.dtype), v)


@case((2, 2, 70, 32), (2, 2, 300, 32), (2, 2, 300, 32))
def fused_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@case((70, 48), (48,), (48,), weight(300, 48), weight(300, 48), weight(48, 300))
def norm_then_wide_mlp(x, gain, bias, gate, up, down):
    normed = F.layer_norm(x, gain.shape, gain, bias)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


@case((150, 24), weight(64, 24), weight(40, 64), weight(10, 40))
def three_layers(x, w1, w2, w3):
    return F.linear(torch.tanh(F.linear(F.relu(F.linear(x, w1)), w2)), w3).log_softmax(-1)


@case((2, 40, 72), weight(144, 72), (144,))
def chunked_gate(x, w, bias):
    gate, up = F.linear(x, w, bias).chunk(2, -1)
    return F.silu(gate) * up


@case((40, 72), weight(320, 72), (320,), (64,))
def unequal_parts(x, w, bias, gain):
    q, k, v = F.linear(x, w, bias).split([192, 64, 64], -1)
    return F.rms_norm(q.unflatten(-1, (3, 64)), (64,), gain), k, v


@case((40, 72), weight(72, 264))
def unequal_columns(x, w):
    low, high = (x @ w).split([184, 80], -1)
    return low, high.relu()


@case((75, 67), (67, 131))
def unaligned(a, b):
    return a @ b


@case((1100, 72), (1100, 40))
def weight_gradient(upstream, x):
    return upstream.T @ x


@case((3, 70, 40), (3, 40, 72), (3, 70, 72))
def batched_with_residual(a, b, c):
    return torch.baddbmm(c, a, b, beta=0.5, alpha=2)


@case((5, 24, 50), (5, 50, 36), dtype=torch.float32)
def small_float32_products(a, b):
    return (a @ b).relu()


@case((70, 136), weight(200, 136), (200,), dtype=torch.float32)
def float32_linear(x, w, bias):
    return F.relu(F.linear(x, w, bias))


@case((70, 136), weight(24, 136))
def widened_operands(x, w):
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.linear(x.to(wide), w.to(wide)).sigmoid()


@case((70, 72), weight(160, 72), (160,), (160,))
def group_norm_after(x, w, gain, bias):
    return F.group_norm(F.linear(x, w), 10, gain, bias)


@case((2, 40, 72), weight(192, 72), (64,))
def head_norm_after(x, w, gain):
    return F.rms_norm(F.linear(x, w).unflatten(-1, (3, 64)), gain.shape, gain, 1e-6).transpose(1, 2).contiguous()


@case((70, 72), weight(300, 72))
def log_sum_exp(x, w):
    return F.linear(x, w).logsumexp(-1)


@case((70, 72), weight(300, 72), (70, 300))
def layer_norm_after(x, w, residual):
    return F.layer_norm(F.linear(x, w) + residual, (300,))


@case((70, 24), (300, 24), dtype=torch.float32)
def nearest(points, centroids):
    return (centroids.square().sum(-1) - 2 * points @ centroids.T).argmin(-1)


@case((3, 48, 40), weight(72, 40))
def pooled(x, w):
    return F.relu(F.linear(x, w)).float().mean(1)


@case((70, 40), weight(72, 40), (70, 72))
def squared_error(x, w, y):
    return F.mse_loss(F.linear(x, w).float(), y.float())


@case((70, 72), (72, 70))
def lower_triangle(a, b):
    return torch.tril(a @ b)


@case((3, 136), Integers(100, (40, 136), torch.int8), weight(40, 1))
def quantized_weights(x, w, scale):
    return F.linear(x, w.to(x.dtype) * scale)


@case((150, 136), (136,))
def matrix_vector(a, v):
    return a @ v[:, None]


@case((1, 136), (136, 72))
def one_row(x, w):
    return x @ w


@case((70, 40), weight(72, 40), weight(24, 40), weight(24, 40))
def three_projections(x, q, k, v):
    return F.linear(x, q), F.linear(x, k), F.linear(x, v)


@case((70, 40))
def symmetric(x):
    gram = x @ x.T
    return gram + gram.T


@case((70, 40), (40, 72), (70, 24), (72, 24))
def unrelated_factors(a, b, c, d):
    return torch.tanh(a @ b) * (c @ d.T)


@case((70, 1), (1, 40))
def outer(a, b):
    return a @ b


@case((70, 40), (40, 72))
def transposed_result(a, b):
    return (a @ b).T.contiguous()


@case((2, 35, 40), weight(300, 40), Integers(300, (2, 35)))
def mean_loss_with_softcap(x, w, target):
    logits = 30 * torch.tanh(F.linear(x, w).float() / 30)
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


@case((70, 40), weight(300, 40), (70, 24), weight(300, 24))
def distillation(x, w, y, v):
    student, teacher = F.linear(x, w).float().log_softmax(-1), F.linear(y, v).float().log_softmax(-1)
    return (teacher.exp() * (teacher - student)).sum(-1)


@case((70, 40), weight(24, 40), Integers(24, (70,)))
def small_classifier(x, w, target):
    logits = F.linear(x, w).float()
    return logits.argmax(-1), logits[torch.arange(len(x)), target] - logits.logsumexp(-1)


@case((70, 40), weight(256, 40))
def scaled_groups(x, w):
    groups = F.linear(x, w).float().unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True)
    return (groups / scale).flatten(-2), scale.squeeze(-1)


@case((70, 40), weight(96, 40), (70, 1, 16), (70, 1, 16))
def rotated_heads(x, w, cos, sin):
    low, high = F.linear(x, w).unflatten(-1, (3, 32)).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@case((3, 20, 40), weight(72, 40), (3, 1, 72), (3, 20, 72))
def gated_by_sample(x, w, gate, residual):
    return residual + gate * F.linear(x, w)


@case((70, 40), (90, 40))
def best_cosine(x, y):
    similarity = F.normalize(x, dim=-1) @ F.normalize(y, dim=-1).T
    return similarity.amax(1), similarity.amax(0)


@case((70, 5, 8), (8, 5, 24))
def two_summed_axes(a, b):
    return torch.einsum("mij,jin->mn", a, b)


@case((2, 3, 2, 9, 16), (2, 3, 50, 16))
def grouped_queries(q, k):
    return q @ k[:, :, None].transpose(-1, -2)


@case((70, 24), (70, 16), weight(8, 24, 16))
def bilinear(a, b, w):
    return (torch.einsum("mi,oij->moj", a, w) * b[:, None]).sum(-1)


@case(Integers(50, (70,)), (50, 40), weight(72, 80), (70, 40))
def gathered_and_joined(ids, table, w, x):
    return F.linear(torch.cat([table[ids], x], -1), w)[:, 5:60]


@case((70, 40), weight(72, 40))
def max_pooled_pairs(x, w):
    return F.linear(x, w).unflatten(-1, (-1, 2)).amax(-1).sum(-1)


@case((70, 40), weight(72, 40))
def batch_statistics(x, w):
    y = F.linear(x, w).float()
    return (y - y.mean(0)) * torch.rsqrt(y.var(0) + 1e-5)


@case((70, 40), weight(40, 40), weight(40, 40), weight(40, 40))
def residual_stack(x, a, b, c):
    for w in (a, b, c):
        x = x + F.relu(F.linear(x, w))
    return x


@case((70, 32), weight(64, 32), weight(32, 64))
def middle_is_returned(x, w1, w2):
    middle = F.gelu(F.linear(x, w1))
    return F.linear(middle, w2), middle


@case((2, 70, 16), (2, 300, 16), (2, 300, 24))
def normalized_kernel_attention(q, k, v):
    weights = F.relu(q @ k.mT).square()
    return weights @ v / (weights.sum(-1, keepdim=True) + 1)


@case((24, 64), (64, 40), (40, 300))
def matrices_on_the_left(w2, w1, x):
    return w2 @ torch.relu(w1 @ x)


@case((70, 300))
def gram_then_back(x):
    return (x @ x.T) @ x


@case(Integers(9, (20, 12)), Integers(9, (12, 7)))
def integers(a, b):
    return a @ b


@case((40,), (40,))
def dot(a, b):
    return a @ b


@case((70, 72), weight(40, 72), dtype=torch.float16)
def half_against_float(x, w):
    return F.linear(x.float().exp(), w.float()) > 0


@case((70, 40), *[weight(24, 40)] * 6)
def six_heads(x, *weights):
    return sum(torch.tanh(F.linear(x, w)) for w in weights)


@case((70, 40), weight(72, 40), (70, 1), (72,))
def rank_one_scales(x, w, row, column):
    return F.linear(x, w) * (row * column)


@case((70, 40), weight(72, 40), (72,))
def pooled_features(x, w, bias):
    return F.max_pool1d(F.linear(x, w, bias).unsqueeze(1), 2).squeeze(1).sum(1)


@case((3, 48, 40), (40, 1))
def pooled_scores(x, v):
    return torch.sigmoid(x @ v).float().sum(1)


@case((70, 40), weight(6, 48, 40), (6, 1), Integers(288, (70, 1)))
def picked_from_groups(x, w, bias, index):
    return (torch.einsum("mk,gnk->mgn", x, w) + bias).flatten(1).gather(1, index)
