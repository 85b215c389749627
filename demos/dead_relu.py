"""A CNN that does not learn, because one of its ReLUs is dead. Find it in two ways:

    python demos/dead_relu.py --sow           then press M, for the sown activations
    jaxtui run --layers demos/dead_relu.py    then press L, with no `sow` at all

H shows the loss over the steps, and m on `images` twice shows a picture.
"""

import sys

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxtui

SOWS = "--sow" in sys.argv


class Block(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.conv = nnx.Conv(inputs, outputs, (3, 3), strides=2, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.conv(x))
        if SOWS:
            self.sow(nnx.Intermediate, "relu", x)
        return x


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.stem = Block(3, 8, rngs)
        self.middle = Block(8, 16, rngs)
        self.top = Block(16, 16, rngs)
        self.head = nnx.Linear(16, 3, rngs=rngs)
        # The bug. A learning rate that is too high for a few steps does the same.
        self.middle.conv.bias[...] -= 5
        self.top.conv.bias[...] += jnp.linspace(-0.1, 0.3, 16)

    def __call__(self, images):
        features = self.top(self.middle(self.stem(images)))
        return self.head(features.mean(axis=(1, 2)))


@nnx.jit
def train_step(model, optimizer, images, labels, is_last):
    def loss_of(model):
        logits = jaxtui.watch(model(images), "logits")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    jaxtui.watch(loss, "loss")
    jaxtui.breakpoint(is_last, name="it does not learn")
    nnx.pop(model, nnx.Intermediate)
    optimizer.update(model, grads)
    return loss


def batch(random):
    """Blurred discs, whose colour is the label."""
    labels = random.integers(3, size=16)
    top, left = random.uniform(8, 24, (2, 16, 1, 1))
    y, x = np.mgrid[:32, :32]
    discs = np.exp(-((y - top) ** 2 + (x - left) ** 2) / 60)
    images = 0.8 * discs[..., None] * np.eye(3)[labels, None, None]
    return (images + random.uniform(0, 0.2, images.shape)).astype(np.float32), labels


def main():
    model = CNN(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    random = np.random.default_rng(0)
    for step in range(40):
        loss = train_step(model, optimizer, *batch(random), step == 39)
    print(f"The loss is {loss:.3f}; guessing gives {np.log(3):.3f}.")


if __name__ == "__main__":
    main()
