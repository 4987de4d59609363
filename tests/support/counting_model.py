"""Trains a tiny masked diffusion model to count through the letters up to p, and then to end its text."""

import autograd.numpy as np
import numpy
from autograd import grad
from autograd.misc.optimizers import adam

from tests.support.tiny_models import DENSE, HEAD, HEADS, MASK, TOKENS, WIDTH, random_weights, shapes, write_model

LETTERS = "abcdefghijklmnop"
# llama-diffusion-cli always applies a chat template.
BARE_TEMPLATE = {"tokenizer.chat_template": "{{ messages[-1].content }}"}
LAYERS, STEPS, BATCH, LENGTH = 2, 300, 16, 24
OPENING, END = [TOKENS.index("<s>"), TOKENS.index("▁")], TOKENS.index("</s>")
# Only these tokens are trained, which is quicker. The others get logits of zero.
USED = [*OPENING, END, MASK, *map(TOKENS.index, LETTERS)]
ANGLES = numpy.arange(LENGTH)[:, None] * 10000 ** (-numpy.arange(0, HEAD, 2) / HEAD)
COS, SIN = (numpy.tile(function(ANGLES), 2).astype(numpy.float32) for function in (numpy.cos, numpy.sin))


def norm(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5)


def linear(x, matrix):
    return np.dot(x.reshape(-1, x.shape[-1]), matrix.T).reshape((*x.shape[:-1], -1))


def heads(x, *, rotated):
    x = np.swapaxes(x.reshape(BATCH, LENGTH, HEADS, HEAD), 1, 2)
    return x * COS + np.dot(x, HALF_TURN) * SIN if rotated else x


HALF_TURN = (numpy.eye(HEAD, k=HEAD // 2) - numpy.eye(HEAD, k=-HEAD // 2)).astype(numpy.float32)


def log_softmax(x):
    x = x - np.max(getattr(x, "_value", x), -1, keepdims=True)
    return x - np.log(np.sum(np.exp(x), -1, keepdims=True))


def forward(weights, one_hot):
    """Dream's architecture, as llama.cpp computes it."""
    x = linear(one_hot, weights["token_embd"].T)
    for layer in range(LAYERS):
        w = {name: weights.get(f"blk.{layer}.{name}") for name in DENSE}
        normed = norm(x)
        q, k, v = (heads(linear(normed, w[f"attn_{part}"]), rotated=part != "v") for part in "qkv")
        attended = np.exp(log_softmax(q @ np.swapaxes(k, 2, 3) / HEAD**0.5)) @ v
        x = x + linear(np.swapaxes(attended, 1, 2).reshape(BATCH, LENGTH, WIDTH), w["attn_output"])
        normed = norm(x)
        gate = linear(normed, w["ffn_gate"])
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(normed, w["ffn_up"]), w["ffn_down"])
    return linear(norm(x), weights["output"])


def loss(weights, step):
    random = numpy.random.default_rng(step)
    counted = [[*OPENING, *USED[4 + start :], *[END] * LENGTH][:LENGTH] for start in random.integers(4, size=BATCH)]
    is_masked = (random.random((BATCH, LENGTH)) < random.uniform(0.3, 1.4, (BATCH, 1))) & (numpy.arange(LENGTH) > 3)
    targets, inputs = (
        numpy.equal.outer(t, USED).astype(numpy.float32) for t in (counted, numpy.where(is_masked, MASK, counted))
    )
    # Dream predicts each token from the position before it.
    logprobs = log_softmax(forward(weights, inputs))[:, :-1]
    return -np.sum(logprobs * (targets * is_masked[..., None])[:, 1:]) / is_masked.sum()


def write_counting_model(path):
    """It continues two letters that start from a to d, in a sequence of `LENGTH` tokens."""
    all_shapes = {
        name: shape
        for name, shape in shapes("dream", lambda _: DENSE).items()
        if not name.startswith(("blk.2", "blk.3"))
    }
    weights = {name: values.astype(numpy.float32) for name, values in random_weights(all_shapes, seed=0).items()}
    trainable = {name: values for name, values in weights.items() if not name.endswith("norm")}
    trainable |= {name: weights[name][USED] for name in ("token_embd", "output")}
    trained = adam(grad(loss), trainable, num_iters=STEPS, step_size=0.002)
    for name in ("token_embd", "output"):
        weights[name] = numpy.zeros_like(weights[name])
        weights[name][USED] = trained.pop(name)
    return write_model(path, "dream", {"block_count": LAYERS}, weights | trained, BARE_TEMPLATE)
