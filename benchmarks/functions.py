"""PyTorch functions as users write them, beyond the sixteen of `operators.py`, with inputs of real sizes.

An extent may be a pair: the real one, and a small one for the simulator.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

from cake.frontends.contract.original import state_of, tensors_in
from cake.frontends.layouts import stored

FUNCTIONS = {}
"""By name: given a device and whether to be small, each gives the function and its inputs."""
f16, f32, fp8 = torch.float16, torch.float32, torch.float8_e4m3fn


def arguments_of(original, function, inputs):
    """The tensors that its program reads."""
    given = tensors_in(inputs)
    return given + [
        original.constants[each.name].to(given[0].device) if each.kind == "constant" else state_of(function, each)
        for each in original.read[len(given) :]
    ]


def as_declared(workload, arguments, tensors):
    """By name, as the derived contract sees them."""
    pairs = zip(arguments, tensors, strict=True)
    return {x.name: stored(x, each.detach()).reshape(workload.extents(x.name, workload.shape)) for x, each in pairs}


def error_of(workload, tensors, call):
    """Of a call that gives the outputs, at the derived contract's own shape, as a share of its tolerance."""
    original = workload.reference
    named = as_declared(workload, original.read, tensors)
    named |= {name: named[name].clone() for name in workload.written if name in named}
    outputs = [y for y in tensors_in(call()) if not any(y is x for x in tensors)]
    found = as_declared(workload, [*original.read, *original.of_kind("output")], [*tensors, *outputs])
    return workload.error_of(named, workload.expected(named, workload.shape), found) / workload.tolerance


def extent(size, small):
    return size[small] if isinstance(size, tuple) else size


def values(*shape, spread=1.0, dtype=torch.bfloat16):
    return lambda small: (spread * torch.randn([extent(size, small) for size in shape])).to(dtype)


def uniform(*shape, dtype=f32):
    return lambda small: (0.05 + 0.9 * torch.rand([extent(size, small) for size in shape])).to(dtype)


def weights(outputs, inputs, dtype=torch.bfloat16):
    return lambda small: values(outputs, inputs, spread=extent(inputs, small) ** -0.5, dtype=dtype)(small)


def labels(*shape, below, dtype=torch.int64):
    return lambda small: torch.randint(extent(below, small), [extent(size, small) for size in shape]).to(dtype)


def flags(*shape):
    return lambda small: torch.rand([extent(size, small) for size in shape]) < 0.8


def register(name, build, makers):
    def case(device, small=False):
        with torch.device(device):
            return build(small), [make(small) if callable(make) else make for make in makers]

    FUNCTIONS[name] = case


def on(*makers):
    """Registers a function, with a maker for each of its inputs."""
    return lambda function: register(function.__name__, lambda small: function, makers)


def module_on(*makers, dtype=torch.bfloat16):
    """The same for a function that builds a module, small or not."""
    return lambda build: register(build.__name__, lambda small: build(small).to(dtype).eval(), makers)


TOKENS, WIDTH, HIDDEN = (8192, 37), (4096, 128), (11008, 192)

# Transformers


@module_on(values((4, 2), (2048, 9), (5120, 136)))
def llama_norm(small):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return LlamaRMSNorm(136 if small else 5120)


@module_on(values((2, 2), (2048, 19), WIDTH))
def llama_mlp(small):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    return LlamaMLP(LlamaConfig(hidden_size=extent(WIDTH, small), intermediate_size=extent(HIDDEN, small)))


@module_on(
    values((32, 2), (512, 9), (3072, 128), dtype=f16), values((32, 2), (512, 9), (768, 320), dtype=f16), dtype=f16
)
def bert_output(small):
    from transformers.models.bert.modeling_bert import BertConfig, BertOutput

    return BertOutput(BertConfig(hidden_size=320 if small else 768, intermediate_size=128 if small else 3072))


@module_on(labels((64, 2), (512, 16), below=(30522, 50)), labels((64, 2), (512, 16), below=2))
def bert_embeddings(small):
    from transformers.models.bert.modeling_bert import BertConfig, BertEmbeddings

    return BertEmbeddings(BertConfig(hidden_size=64, vocab_size=50) if small else BertConfig())


@module_on(values((16, 2), (1024, 9), (768, 320)))
def gpt2_mlp(small):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Config

    return GPT2MLP(384, GPT2Config(n_embd=320)) if small else GPT2MLP(3072, GPT2Config())


@on(
    values((4, 2), (32, 4), (4096, 9), 128),
    values((4, 2), (8, 2), (4096, 9), 128),
    *[values((4, 2), (4096, 9), 128)] * 2,
)
def llama_rotary(q, k, cos, sin):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    return apply_rotary_pos_emb(q, k, cos, sin)


@on(values((8, 2), (2048, 9), (32, 3), 128), values((2048, 9), 64, 2, dtype=f32))
def complex_rotary(x, frequencies):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.view_as_complex(frequencies)[:, None]).flatten(3).type_as(x)


@on(values((16384, 9), (32, 3), 80, dtype=f16), labels((16384, 9), below=(4096, 20)), values((4096, 20), 32, dtype=f16))
def partial_rotary(x, positions, table):
    cos, sin = table[positions][:, None].chunk(2, -1)
    even, odd = x[..., :32:2], x[..., 1:32:2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    return torch.cat([turned, x[..., 32:]], -1)


@on(values((16384, 9), (32, 3), 128), labels((16384, 9), below=(4096, 20)), uniform(64))
def computed_rotary(x, positions, frequencies):
    angles = (positions[:, None] * frequencies)[:, None]
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1).type_as(
        x
    )


@on(values(TOKENS, (6144, 768)), values(128), values(128))
def split_qkv_norm(qkv, q_gain, k_gain):
    sixth = qkv.shape[-1] // 6
    q, k, v = qkv.split([4 * sixth, sixth, sixth], -1)
    q, k = (F.rms_norm(x.unflatten(-1, (-1, 128)), (128,), gain, 1e-6) for x, gain in ((q, q_gain), (k, k_gain)))
    return q, k, v.contiguous()


@on(values(TOKENS, (28672, 144)))
def geglu(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


@on(values((16, 2), (16, 2), (1024, 24), (1024, 24), dtype=f16), flags((16, 2), 1, 1, (1024, 24)))
def masked_softmax(scores, keep):
    return (scores * 0.125).masked_fill(~keep, torch.finfo(scores.dtype).min).softmax(-1)


@on(values((64, 2), (12, 2), (197, 21), (197, 21)), values((12, 2), (197, 21), (197, 21)))
def biased_softmax(scores, bias):
    return (scores + bias).softmax(-1)


@on(*[values((4, 1), (16, 2), (2048, 300), (128, 32))] * 3)
def causal_attention(q, k, v):
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


@on(*[values((8, 1), (16, 2), (2048, 300), (64, 32), dtype=f16)] * 3)
def causal_sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@on(*[values((32, 2), (12, 2), (512, 140), (64, 32))] * 3, flags((32, 2), 1, 1, (512, 140)))
def padded_attention(q, k, v, keep):
    scores = q @ k.transpose(-1, -2) * 0.125 + (~keep).to(q.dtype) * torch.finfo(q.dtype).min
    return F.softmax(scores, -1, dtype=f32).to(q.dtype) @ v


@on(values((32, 2), (32, 2), 1, (128, 32)), *[values((32, 2), (32, 2), (2048, 300), (128, 32))] * 2)
def decode_attention(q, k, v):
    return (q @ k.transpose(-1, -2) * 0.088).softmax(-1) @ v


@on(values(TOKENS, WIDTH), weights(WIDTH, WIDTH), values(TOKENS, WIDTH))
def projection_residual(x, w, residual):
    return residual + F.linear(x, w)


@on(values((4096, 37), WIDTH), values(WIDTH), weights(WIDTH, WIDTH), *[weights((1024, 64), WIDTH)] * 2)
def norm_qkv(x, gain, wq, wk, wv):
    x = F.rms_norm(x, gain.shape, gain, 1e-6)
    return F.linear(x, wq), F.linear(x, wk), F.linear(x, wv)


@on(values(TOKENS, WIDTH), weights((6144, 384), WIDTH))
def unequal_qkv(x, w):
    sixth = w.shape[0] // 6
    return F.linear(x, w).split([4 * sixth, sixth, sixth], -1)


@on(values(TOKENS, (4097, 137)), values((4097, 137)))
def odd_bias_gelu(x, bias):
    return F.gelu(x + bias)


@on(values((2048, 37), (2304, 64)), weights((32000, 296), (2304, 64)))
def capped_logits(x, w):
    return torch.tanh(F.linear(x, w) / 30) * 30


@on(values((32, 5), WIDTH), weights((128256, 600), WIDTH))
def greedy_token(x, w):
    return F.linear(x, w).argmax(-1)


@on(values(1, WIDTH), *[weights(HIDDEN, WIDTH)] * 2, weights(WIDTH, HIDDEN))
def decode_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@on(values((64, 37), (8192, 256)), weights((8192, 128), (8192, 256)), values((8192, 128)))
def batch_64_linear(x, w, bias):
    return F.silu(F.linear(x, w, bias))


@on(values(TOKENS, 8, WIDTH), uniform(TOKENS, 8))
def combine_experts(outputs, gates):
    return (outputs * (gates / gates.sum(-1, keepdim=True))[..., None]).sum(1).to(outputs.dtype)


@on(values((16384, 37), (7168, 128)), weights((256, 64), (7168, 128)), values((256, 64), dtype=f32))
def sigmoid_router(x, w, bias):
    scores = F.linear(x.float(), w.float()).sigmoid() + bias
    return scores, scores.unflatten(-1, (8, -1)).amax(-1)


@on(values((64, 3), (512, 40), (1024, 64)), flags((64, 3), (512, 40)))
def mean_pooling(hidden, keep):
    keep = keep[..., None].to(hidden.dtype)
    return F.normalize((hidden * keep).sum(1) / keep.sum(1).clamp(min=1e-9), dim=-1)


@on(values((8, 2), (151936, 70000), dtype=f32), uniform((8, 2), (151936, 70000)))
def gumbel_sample(logits, noise):
    return (logits / 0.8 - (-noise.log()).log()).argmax(-1)


@on(values((16, 2), (128256, 40000), dtype=f32))
def cumulative_probabilities(logits):
    return logits.softmax(-1).cumsum(-1)


@module_on(values((16, 2), (512, 9), (768, 64)))
def bert_layer(small):
    from transformers.models.bert.modeling_bert import BertConfig, BertLayer

    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128} if small else {}
    return BertLayer(BertConfig(**sizes, attn_implementation="eager"))


@module_on(values((64, 2), (197, 9), (768, 64)))
def encoder_layer(small):
    sizes = (64, 2, 128) if small else (768, 12, 3072)
    return nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True, norm_first=True)


@module_on(values((2, 2), (2048, 9), WIDTH), *[values(1, (2048, 9), (128, 32))] * 2)
def llama_layer(small):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaDecoderLayer

    class Layer(LlamaDecoderLayer):
        def forward(self, x, cos, sin):
            return super().forward(x, position_embeddings=(cos, sin))

    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4} if small else {}
    return Layer(LlamaConfig(**sizes, num_key_value_heads=2 if small else 8, attn_implementation="sdpa"), 0)


# Diffusion and vision


@on(*[values((4, 2), (4608, 9), (3072, 136))] * 2, values((4, 2), (9216, 408)))
def gated_residual_norm(x, branch, modulation):
    gate, scale, shift = modulation[:, None].chunk(3, -1)
    x = x + gate * branch
    return x, F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


@on(values(2, (320, 64), (128, 6), (128, 8), dtype=f16), values(2, (320, 64), dtype=f16), values((320, 64), dtype=f16))
def timestep_group_norm(x, time, gain):
    return F.silu(F.group_norm(x + time[:, :, None, None], 32, gain))


@on(values(1, (128, 64), (512, 16), (512, 16)), values((128, 64)), values((128, 64)))
def decoder_group_norm(x, gain, bias):
    return F.silu(F.group_norm(x, 32, gain, bias))


@on(values((16, 2), (64, 4), (64, 4), (512, 256)), values((512, 256)))
def channels_last_group_norm(x, gain):
    return F.silu(F.group_norm(x.permute(0, 3, 1, 2), 32, gain)).permute(0, 2, 3, 1)


@on(*[values((16, 2), 16, (128, 6), (128, 6), dtype=f32)] * 3, 7.5)
def guided_step(latents, plain, prompted, guidance):
    noise = plain + guidance * (prompted - plain)
    noise = noise * prompted.std((1, 2, 3), keepdim=True) / noise.std((1, 2, 3), keepdim=True)
    return latents - 0.03 * noise


@on(values((64, 2), (192, 24), (56, 6), (56, 6)), values((192, 24)), values((192, 24)))
def channels_first_norm(x, gain, bias):
    centred = x - x.mean(1, keepdim=True)
    return gain[:, None, None] * centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6) + bias[:, None, None]


@on(values((64, 2), (56, 4), (56, 4), (384, 40)), values((384, 40)), values((384, 40)))
def response_norm(x, gain, bias):
    size = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
    return gain * (x * size / (size.mean(-1, keepdim=True) + 1e-6)) + bias + x


@on(values((128, 5), (256, 6), (56, 6), (56, 6)), values((256, 6)), values((256, 6)))
def batch_norm_relu(x, gain, bias):
    return F.relu(F.batch_norm(x, None, None, gain, bias, training=True))


@on(values((256, 5), (1024, 6), 14, 14, dtype=f32))
def batch_statistics(x):
    return torch.var_mean(x, (0, 2, 3), correction=0)


@on(values((16384, 50), (1024, 72), dtype=f32), values((1024, 72), dtype=f32))
def batch_norm_features(x, gain):
    return F.batch_norm(x, None, None, gain, training=True)


@on(values((128, 2), (64, 3), (112, 16), (112, 16)))
def stem_pool(x):
    return F.max_pool2d(F.relu(x), 3, 2, 1)


@on(values((64, 2), (256, 3), (56, 8), (56, 8), dtype=f16))
def pool_mixer(x):
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x


@on(values((512, 3), (2048, 24), 7, 7))
def global_pool(x):
    return x.mean((2, 3))


@on(values((128, 3), (512, 32), (28, 4), (28, 6)), weights((32, 16), (512, 32)), weights((512, 32), (32, 16)))
def squeeze_excite(x, down, up):
    return x * F.linear(F.relu(F.linear(x.mean((2, 3)), down)), up).sigmoid()[:, :, None, None]


@on(values((64, 2), (56, 14), (56, 14), (96, 32)), values((96, 32)))
def shifted_windows(x, gain):
    x = torch.roll(F.layer_norm(x, gain.shape, gain), (-3, -3), (1, 2))
    return x.unflatten(2, (-1, 7)).unflatten(1, (-1, 7)).transpose(2, 3).reshape(-1, 49, x.shape[-1])


@on(labels((256, 2), (224, 8), (224, 12), 3, below=256, dtype=torch.uint8), values(3, dtype=f32), uniform(3))
def normalize_images(images, mean, spread):
    return ((images.float() / 255 - mean) / spread).permute(0, 3, 1, 2).contiguous().half()


@on(values((16, 2), (256, 8), (128, 4), (128, 16), dtype=f16))
def pixel_shuffle(x):
    return F.leaky_relu(F.pixel_shuffle(x, 2), 0.2)


@on(values((16, 2), (256, 3), (64, 4), (64, 8)), values((16, 2), (256, 3), (128, 8), (128, 16)))
def upsample_add(coarse, fine):
    return fine + F.interpolate(coarse, scale_factor=2, mode="bilinear")


@on(values((16, 2), (256, 3), (64, 4), (64, 8)))
def nearest_upsample(x):
    return F.interpolate(x, scale_factor=2)


@on(values((32, 2), 3, (480, 15), (640, 20), dtype=f32))
def resize_images(x):
    return F.interpolate(x, size=[x.shape[-2] * 7 // 15] * 2, mode="bilinear")


@on(values((128, 2), (64, 3), (111, 15), (111, 15)))
def odd_pool(x):
    return F.max_pool2d(x, 3, 2)


@on(values((4096, 37), 4, dtype=f32), values((8192, 50), 4, dtype=f32))
def box_overlaps(a, b):
    sides = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
    areas = [(x[:, 2:] - x[:, :2]).prod(-1).abs() for x in (a, b)]
    return sides.prod(-1) / (areas[0][:, None] + areas[1] + 1e-6)


# Recommendation and retrieval


@on(labels((16384, 9), 20, below=(1000000, 50)), values((1000000, 50), 128, dtype=f32))
def pooled_embeddings(ids, table):
    return F.embedding(ids, table).mean(1)


@on(values((65536, 37), 39, 16, dtype=f32))
def factorization_machine(fields):
    return 0.5 * (fields.sum(1).square() - fields.square().sum(1)).sum(1)


@on(values((32768, 5), 27, (128, 32), dtype=f16))
def feature_interaction(features):
    return features @ features.transpose(1, 2)


@on(*[values((16384, 37), (1000, 72))] * 2, weights((1000, 72), (1000, 72)), values((1000, 72)))
def cross_layer(first, x, w, bias):
    return first * F.linear(x, w, bias) + x


@on(values((1024, 37), (768, 64), dtype=f16), values((100000, 300), (768, 64), dtype=f16))
def best_cosine(queries, documents):
    return (F.normalize(queries, dim=-1) @ F.normalize(documents, dim=-1).T).max(-1)


@on(values((65536, 37), (64, 32), dtype=f32), values((1024, 72), (64, 32), dtype=f32))
def nearest_code(x, codes):
    return (x.square().sum(1, keepdim=True) - 2 * x @ codes.T + codes.square().sum(1)).argmin(1)


# Losses and reinforcement learning


@on(values((4, 2), (1024, 6), (32000, 1000)), labels((4, 2), (1024, 6), below=(32000, 1000)))
def next_token_loss(logits, tokens):
    return F.cross_entropy(logits[:, :-1].float().flatten(0, 1), tokens[:, 1:].flatten(), label_smoothing=0.1)


@on(*[values((2048, 5), (50257, 1001), spread=2)] * 2)
def distillation_loss(student, teacher):
    wanted = F.softmax(teacher.float() / 2, -1)
    return F.kl_div(F.log_softmax(student.float() / 2, -1), wanted, reduction="batchmean")


@on(values((2048, 5), (151936, 1000), spread=2), labels((2048, 5), below=(151936, 1000)))
def log_probabilities_and_entropy(logits, tokens):
    logs = logits.float().log_softmax(-1)
    return logs.gather(-1, tokens[:, None])[:, 0], -(logs.exp() * logs).sum(-1)


@on(values((4096, 5), (32000, 1000)), labels((4096, 5), below=(32000, 1000)))
def cross_entropy_gradient(logits, target):
    return (logits.float().softmax(-1) - F.one_hot(target, logits.shape[-1])).to(logits.dtype)


@on(*[values((8192, 40), (512, 64))] * 2)
def contrastive_loss(images, texts):
    logits = (F.normalize(images, dim=-1) @ F.normalize(texts, dim=-1).T).float() / 0.07
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


@on(values((200000, 37), 80, dtype=f32), uniform((200000, 37), 80))
def focal_loss(logits, target):
    p = logits.sigmoid()
    missed = 1 - (p * target + (1 - p) * (1 - target))
    return (F.binary_cross_entropy_with_logits(logits, target, reduction="none") * missed**2).sum()


@on(values((16, 2), 21, (256, 6), (256, 8), dtype=f32), labels((16, 2), (256, 6), (256, 8), below=21))
def segmentation_loss(logits, target):
    return F.cross_entropy(logits, target)


@on(*[values((256, 5), (4096, 72), spread=0.2, dtype=f32)] * 3, flags((256, 5), (4096, 72)))
def clipped_policy_loss(new, old, advantage, keep):
    ratio = (new - old).exp()
    loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return (loss * keep).sum() / keep.sum(), ((old - new) * keep).sum() / keep.sum()


@on(values((4096, 5), (2048, 300), dtype=f32))
def whitened_returns(rewards):
    returns = rewards.flip(-1).cumsum(-1).flip(-1)
    return (returns - returns.mean()) / (returns.std() + 1e-8)


@on(*[values((65536, 9), (512, 72), dtype=f16)] * 3)
def triplet_loss(anchor, positive, negative):
    return F.triplet_margin_loss(anchor, positive, negative)


# Training steps and quantization


@on(*[values((4096, 9), (11008, 72), dtype=f32)] * 3, uniform((4096, 9), (11008, 72)), {"rate": 1e-3, "decay": 0.1})
def adamw_step(weight, gradient, mean, square, options):
    mean, square = mean.lerp(gradient, 0.1), square * 0.999 + 0.001 * gradient * gradient
    return (
        weight * (1 - options["rate"] * options["decay"]) - options["rate"] * mean / (square.sqrt() + 1e-8),
        mean,
        square,
    )


@on(*[values((50257, 9), (768, 72), dtype=f32)] * 3)
def lion_step_in_place(weight, gradient, momentum):
    weight.mul_(0.999).add_(torch.sign(momentum * 0.9 + gradient * 0.1), alpha=-1e-4)
    momentum.mul_(0.99).add_(gradient, alpha=0.01)
    return weight


@on(lambda small: [values(rows, (4096, 72))(small) for rows in ((4096, 5), (11008, 7), (1024, 3))])
def clip_gradients(gradients):
    total = torch.stack([each.float().norm() for each in gradients]).norm()
    return [each * (1 / (total + 1e-6)).clamp(max=1).to(each.dtype) for each in gradients]


@on(values((8192, 40), (4096, 72), dtype=f32))
def factored_moments(gradient):
    squares = gradient.square() + 1e-30
    rows, columns = squares.mean(1, keepdim=True), squares.mean(0, keepdim=True)
    return gradient * (rows / rows.mean()).rsqrt() * columns.rsqrt()


@on(*[values((16384, 37), (3072, 264))] * 2)
def gelu_gradients(upstream, x):
    to_x = torch.ops.aten.gelu_backward(upstream, x)
    return to_x, to_x.sum(0)


@on(values((16384, 300), (1024, 72)), values((16384, 300), (1024, 72)))
def weight_gradient(upstream, x):
    return upstream.T @ x, upstream.sum(0)


@on(values((16384, 9), (5120, 136), dtype=f16), uniform((5120, 136), dtype=f16))
def smooth_to_int8(x, smoothing):
    x = x.float() * smoothing
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


@on(values(TOKENS, (8192, 136)))
def tensor_to_fp8(x):
    scale = x.abs().max().float() / 448
    return (x / scale).to(fp8), scale


@on(values((7168, 256), (4096, 128)))
def blocks_to_fp8(w):
    blocks = w.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scale).to(fp8).view(w.shape), scale[:, 0, :, 0]


@on(values((8192, 48), (4096, 80)), uniform(1))
def cast_and_transpose(x, scale):
    scaled = (x.float() * scale).to(fp8)
    return scaled, scaled.T.contiguous(), x.abs().amax()


@on(labels((11008, 9), (2048, 128), below=256, dtype=torch.uint8), values((11008, 9), (32, 2), dtype=f16))
def unpack_int4(packed, scales):
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return ((nibbles.half() - 8).unflatten(-1, (-1, 128)) * scales[..., None]).flatten(-2)


@on(values((16, 5), WIDTH), labels(HIDDEN, WIDTH, below=127, dtype=torch.int8), values(HIDDEN))
def int8_weight_linear(x, w, scales):
    return F.linear(x, w.to(x.dtype)) * scales


# Other products and scans


@on(values((16384, 300), (16384, 520), dtype=f32), values((16384, 520), dtype=f32))
def matrix_vector(a, x):
    return a @ x


@on(values((16384, 300)), values((16384, 300), (8192, 520)))
def vector_matrix(x, a):
    return x @ a


@on(values((4096, 37), (1024, 72), dtype=f32), weights((4096, 40), (1024, 72), f32), values((4096, 40), dtype=f32))
def float32_linear(x, w, bias):
    return F.relu(F.linear(x, w, bias))


@module_on(values((65536, 37), 48, dtype=f32), dtype=f32)
def policy_network(small):
    return nn.Sequential(nn.Linear(48, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 12))


@on(values((5000, 37), (1023, 67), dtype=f16), weights((3001, 45), (1023, 67), f16))
def odd_linear(x, w):
    return F.linear(x, w).sigmoid()


@on(values((8, 2), (1024, 37), (2048, 64)), *[values((8, 2), (2048, 64), (1408, 72), spread=0.02)] * 2)
def batched_experts(x, gate, up):
    return F.silu(x @ gate) * (x @ up)


@on(*[values((1024, 37), (1024, 64))] * 3, *[weights((4096, 256), (1024, 64))] * 2, values((4096, 256)))
def lstm_cell(x, hidden, cell, w, u, bias):
    enter, forget, new, leave = (F.linear(x, w, bias) + F.linear(hidden, u)).chunk(4, -1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


@on(values((65536, 150), (256, 64)), weights((256, 64), (256, 64)), values((65536, 150), (256, 64)), values((256, 64)))
def narrow_projection_norm(x, w, residual, gain):
    return F.layer_norm(F.linear(x, w) + residual, gain.shape, gain)


@on(values((4, 2), (4194304, 70000), dtype=f32))
def long_cumsum(x):
    return x.cumsum(-1)


@on(values((8, 2), (4096, 300), (1024, 40), dtype=f32))
def cumsum_over_time(x):
    return F.logsigmoid(x).cumsum(1)


@on(values((33554432, 600000), dtype=f32))
def global_argmax(x):
    return x.argmax()


@on(lambda small: values((8, 2), (4096, 9), (32, 3), 128)(small).transpose(1, 2), values(128))
def strided_head_norm(q, gain):
    return F.rms_norm(q, gain.shape, gain, 1e-6)


# Awkward sizes


@on(values((3, 2), (1500, 9), (1283, 131), dtype=f16), *[values((1283, 131), dtype=f32)] * 2)
def odd_layer_norm(x, gain, bias):
    return F.mish(F.layer_norm(x.float(), gain.shape, gain, bias)).half()


@on(values((24, 2), (384, 6), (3001, 131), dtype=f32), uniform((384, 6), 1))
def snake(x, frequency):
    return x + torch.sin(frequency * x).square() / frequency


@on(values((48, 2), (1500, 70), (500, 20), dtype=f16), values((48, 2), (1500, 70), (500, 20), dtype=f16))
def attentive_statistics(x, scores):
    share = scores.softmax(1)
    mean = (share * x).sum(1)
    return torch.cat([mean, (share * x * x).sum(1) - mean * mean], -1)


@on(values((2000000, 300), 3, dtype=f32), values(3, 3, dtype=f32), values(3, dtype=f32))
def rotate_points(points, rotation, shift):
    return F.normalize(points @ rotation.T + shift, dim=-1)


@on(values((500000, 37), 3, dtype=f32), values(10, dtype=f32))
def fourier_features(points, frequencies):
    angles = (points[..., None] * frequencies).flatten(-2)
    return torch.cat([points, angles.sin(), angles.cos()], -1)


@on(values((30000, 9), 1, (39, 13), dtype=f32), values((64, 5), (39, 13), dtype=f32), uniform((64, 5), (39, 13)))
def mixture_likelihood(x, means, spreads):
    return (-0.5 * ((x - means) / spreads).square() - spreads.log()).sum(-1).logsumexp(-1)


@on(values((8, 2), 19, (257, 7), (513, 9), dtype=f16), labels((8, 2), (257, 7), (513, 9), below=19))
def dice_loss(logits, target):
    p, wanted = logits.float().softmax(1), F.one_hot(target, 19).permute(0, 3, 1, 2)
    return 1 - (2 * (p * wanted).sum((0, 2, 3)) / (p + wanted).sum((0, 2, 3))).mean()


@on(values((32, 2), (25200, 30), 85, dtype=f16), values((25200, 30), 2, dtype=f16), uniform((25200, 30), 2, dtype=f16))
def decode_boxes(raw, cells, anchors):
    centre, size, scores = raw.sigmoid().split([2, 2, 81], -1)
    return torch.cat([centre * 2 + cells, (size * 2).square() * anchors, scores], -1)


@on(values((16, 2), (96, 4), (150, 9), (150, 9), dtype=f16), *[values((16, 2), (96, 4), 1, 1, dtype=f16)] * 2)
def adaptive_instance_norm(x, scale, shift):
    return F.elu(F.instance_norm(x) * (1 + scale) + shift)


@on(values((32, 2), (232, 6), (57, 5), (57, 5)), values((32, 2), (232, 6), (57, 5), (57, 5)))
def channel_shuffle(kept, branch):
    return torch.cat([kept, F.hardswish(branch)], 1).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


@on(values((64, 2), (3001, 70), (201, 21), 2, dtype=f32), uniform((201, 21), (80, 8)))
def log_mel(spectrum, filters):
    return (spectrum.square().sum(-1) @ filters).clamp(min=1e-10).log10().transpose(1, 2).contiguous()


@on(values((100000, 37), (100, 20), dtype=f16), *[labels((700001, 50), below=(100000, 37))] * 2)
def edge_scores(nodes, sources, targets):
    return F.cosine_similarity(nodes[sources], nodes[targets], dim=-1)


@on(values((12345, 37), (1000, 72), dtype=f16), *[weights((1000, 72), (1000, 72), f16)] * 2)
def highway(x, w, gate):
    share = F.linear(x, gate).sigmoid()
    return share * F.softplus(F.linear(x, w)) + (1 - share) * x


@on(values((20000, 37), (1152, 136)), weights((72, 24), (1152, 136)), weights((1152, 136), (72, 24)))
def adapter(x, down, up):
    return x + F.linear(F.gelu(F.linear(x, down)), up)


@on(values((50001, 37), (300, 44), dtype=f32), weights((10, 10), (300, 44), f32), labels((50001, 37), below=10))
def linear_probe(x, w, target):
    logits = F.linear(x, w)
    return F.cross_entropy(logits, target), (logits.argmax(-1) == target).float().mean()


@on(*[values((4099, 37), (2050, 66), dtype=f32)] * 2)
def correlations(a, b):
    a, b = a - a.mean(0), b - b.mean(0)
    return (a * b).sum(0) / (a.norm(dim=0) * b.norm(dim=0))


@on(values((64, 2), (196, 20), (768, 72)), weights((384, 24), (196, 20)), values((384, 24), 1))
def token_mixing(x, w, bias):
    return F.gelu(w @ F.layer_norm(x, x.shape[-1:]) + bias)


@on(*[values((16, 2), 3, (511, 9), (767, 11), dtype=f32)] * 2)
def total_variation(image, target):
    down, across = image[..., 1:, :] - image[..., :-1, :], image[..., 1:] - image[..., :-1]
    return F.smooth_l1_loss(image, target) + 0.1 * (down.abs().mean() + across.abs().mean())


@on(values((4096, 3), 24, 50, dtype=f32), values((4096, 3), 50, 36, dtype=f32))
def small_products(a, b):
    return (a @ b).relu()


@on(values((200000, 37), 100, dtype=f32), weights(48, 100, f32))
def tall_float32_linear(x, w):
    return F.linear(x, w).tanh()


@on(values((128, 2), (64, 3), (113, 9), (113, 71)))
def padded_odd_pool(x):
    return F.max_pool2d(x, 3, 2, 1)
