"""Trains a small attention classifier, and stops on the step where it goes NaN.

One batch holds an empty sequence. Its mask hides every key, so softmax divides zero by zero.
At the stop, try `g` on `probs`, then `p mask.any(axis=-1)`, `tree self` and `u`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

VOCABULARY, LENGTH, WIDTH, BATCH = 32, 12, 32, 16
STEPS, BAD_STEP = 60, 40


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, mask):
        q, k, v = jnp.split(self.qkv(x), 3, axis=-1)
        scores = q @ k.mT / WIDTH**0.5
        probs = jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))
        jax.debug.breakpoint(backend="tui", when="nan")
        return self.out(probs @ v)


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.attention = Attention(rngs)
        self.head = nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, tokens):
        mask = tokens > 0
        x = self.norm(self.embed(tokens))
        x = x + self.attention(x, mask)
        return self.head(x.mean(axis=1))


@nnx.jit
def train_step(model, optimizer, tokens, labels):
    def loss_of(model):
        logits = model(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def make_batch(step):
    """Padded sequences, labelled by whether most of their tokens are odd."""
    random = np.random.default_rng(step)
    lengths = random.integers(4, LENGTH + 1, BATCH)
    if step == BAD_STEP:
        lengths[5] = 0
    tokens = random.integers(1, VOCABULARY, (BATCH, LENGTH))
    tokens *= np.arange(LENGTH) < lengths[:, None]
    return tokens, (2 * (tokens % 2).sum(axis=1) > lengths).astype(int)


def train():
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    for step in range(STEPS):
        tokens, labels = make_batch(step)
        loss = float(train_step(model, optimizer, tokens, labels))
        if step % 10 == 0:
            print(f"step {step:3}  loss {loss:.3f}")
        if np.isnan(loss):
            break


if __name__ == "__main__":
    train()
