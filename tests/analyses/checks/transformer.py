"""Trains a transformer with dropout, padding and mixed precision. An argument plants a mistake."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

PLANTED = sys.argv[1] if sys.argv[1:] else ""
VOCABULARY, WIDTH, PADDING = 50, 32, -100
SHORT = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16 if PLANTED == "update" else jnp.float32}


@jax.custom_vjp
def swish(x):
    return x * jax.nn.sigmoid(x)


def swish_backward(x, g):
    s = jax.nn.sigmoid(x)
    return (g * (s + (PLANTED != "rule") * x * s * (1 - s)),)  # rule


swish.defvjp(lambda x: (swish(x), x), swish_backward)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            4, WIDTH, dropout_rate=0.1, decode=False, deterministic=False, rngs=rngs, **SHORT
        )
        self.router = nnx.Linear(WIDTH, 2, rngs=rngs, **SHORT)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs, **SHORT)
        self.down = nnx.Linear(WIDTH, WIDTH, rngs=rngs, **SHORT)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.norm(x), mask=mask)
        gates = nnx.softmax(self.router(x))
        if PLANTED == "cut":
            gates = jax.nn.one_hot(gates.argmax(-1), 2)  # cut
        experts = swish(self.up(x)).reshape(*x.shape[:2], 2, WIDTH)
        return x + self.dropout(self.down((gates[..., None] * experts).sum(2)))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Param(jax.random.normal(rngs(), (VOCABULARY, WIDTH)))
        self.first, self.second = Block(rngs), Block(rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)
        self.length = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, tokens, key):
        is_real = tokens != PADDING
        mask = nnx.combine_masks(
            nnx.make_causal_mask(tokens), nnx.make_attention_mask(is_real, is_real)
        )
        x = self.table[...][tokens]  # index
        x += 0.01 * jax.random.normal(key, x.shape)  # key
        x = nnx.remat(lambda block, x: block(x, mask))(self.second, self.first(x, mask))
        return self.head(x), self.length(x[:, 0])


@nnx.jit
def train_step(model, optimizer, tokens, key, seen):
    def loss_of(model):
        logits, length = model(tokens, key)
        labels, is_real = tokens[:, 1:], tokens[:, 1:] != PADDING
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], labels * is_real)
        length = length if PLANTED == "broadcast" else length[:, 0]
        error = jnp.mean((length - is_real.mean(1)) ** 2)  # broadcast
        accuracy = ((logits[:, :-1].argmax(-1) == labels) & is_real).sum() / is_real.sum()
        return (losses * is_real).sum() / is_real.sum() + error, accuracy

    (loss, accuracy), grads = nnx.value_and_grad(loss_of, has_aux=True)(model)
    optimizer.update(model, grads)  # update
    return loss, accuracy, seen + (tokens != PADDING).sum()  # overflow


def main():
    model, random = Transformer(nnx.Rngs(0)), np.random.default_rng(0)
    rate = 1e-6 if PLANTED == "update" else optax.warmup_cosine_decay_schedule(0, 1e-3, 2, 99)
    adam = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    seen = jnp.int32(2**31 - 450 if PLANTED == "overflow" else 0)
    for step in range(6):
        tokens = random.integers(0, VOCABULARY, (8, 16))
        tokens[np.arange(16) >= random.integers(8, 17, (8, 1))] = PADDING
        if PLANTED == "index" and step == 4:
            tokens[3, 2] = 57
        key = jax.random.key(0 if PLANTED == "key" else 1 + step)
        loss, _, seen = train_step(model, optimizer, tokens, key, seen)
        print("loss", float(loss).hex())


if __name__ == "__main__":
    main()
