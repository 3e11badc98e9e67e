"""Sixteen more functions of the kinds in `operators.py`, to test the cost model and learning on what neither has seen.

Change neither in the light of their times without saying so in the manual.
"""

import torch
from functions import labels, uniform, values, weights
from torch.nn import functional as F

FUNCTIONS = {}


def on(*makers):
    return lambda function: FUNCTIONS.setdefault(function.__name__, (function, makers))[0]


@on(values(12288, 3584), values(12288, 3584), values(3584), values(3584))
def sandwich_norm(x, residual, after, before):
    total = residual + F.rms_norm(x, after.shape, 1 + after, 1e-6)
    return F.rms_norm(total, before.shape, 1 + before, 1e-6), total


@on(values(49152, 1280), values(49152, 1280), *[values(1280)] * 3)
def layer_scale_norm(x, branch, scale, gain, bias):
    return F.layer_norm(x + scale * branch, gain.shape, gain, bias)


@on(values(3072, 32000, spread=3))
def capped_log_softmax(logits):
    return torch.log_softmax(30 * torch.tanh(logits.float() / 30), -1).to(logits.dtype)


@on(values(2048, 65536, spread=3), labels(2048, below=65536))
def loss_with_z(logits, target):
    wide = logits.float()
    return F.cross_entropy(wide, target, reduction="none") + 1e-4 * wide.logsumexp(-1).square()


@on(values(24, 128, 96, 96))
def instance_norm_leaky(x):
    return F.leaky_relu(F.instance_norm(x), 0.2)


@on(values(16384, 24, 96), values(24, 1))
def scaled_unit_heads(q, temperature):
    return (F.normalize(q.float(), dim=-1) * temperature.float().exp()).to(q.dtype)


@on(values(8192, 7168), values(7168))
def norm_to_fp8(x, gain):
    y = F.rms_norm(x.float(), gain.shape, gain.float(), 1e-6)
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (y / scale).to(torch.float8_e4m3fn), scale


@on(values(24576, 2048), uniform(24576, 2048, dtype=torch.bfloat16))
def softmax_gradient(upstream, probabilities):
    weighted = upstream.float() * probabilities
    return (weighted - probabilities * weighted.sum(-1, keepdim=True)).to(upstream.dtype)


@on(values(6144, 2048), weights(8192, 2048))
def squared_relu_projection(x, w):
    return F.relu(F.linear(x, w)).square()


@on(values(4096, 2304), weights(9216, 2304), weights(9216, 2304))
def gelu_gated_projection(x, gate, up):
    return F.gelu(F.linear(x, gate), approximate="tanh") * F.linear(x, up)


@on(values(16384, 1536), weights(1536, 1536), values(1536), values(16384, 1536))
def highway_layer(x, w, bias, other):
    gate = torch.sigmoid(F.linear(x, w, bias))
    return gate * x + (1 - gate) * other


@on(values(4, 13824), weights(5120, 13824), values(4, 5120))
def down_projection_decode(x, w, residual):
    return residual + F.linear(x, w)


@on(values(4096, 512), weights(65536, 512))
def log_partition(queries, keys):
    return F.linear(queries, keys).float().logsumexp(-1)


@on(values(32768, 2048), weights(64, 2048), values(64))
def class_log_probabilities(x, w, bias):
    return torch.log_softmax(F.linear(x, w, bias).float(), -1)


@on(values(1 << 19, 64), weights(256, 64), weights(64, 256))
def pointwise_mlp(x, w1, w2):
    return F.linear(F.silu(F.linear(x, w1)), w2)


@on(values(16384, 2048), weights(64, 2048), weights(2048, 64))
def bottleneck_adapter(x, down, up):
    return x + F.linear(F.gelu(F.linear(x, down)), up)
