"""A set classifier whose training goes NaN after a while. Nothing in it mentions jaxtui:

    jaxtui run --nans demos/nan_hunt.py

W shows how the NaN got to the parameters, B goes back through the lines, and m maps an array.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx


class Pool(nnx.Module):
    """Describes a set of points by their mean and by how far they lie from it."""

    def __call__(self, points, is_real):
        weights = is_real / is_real.sum()
        centre = weights @ points
        offsets = (points - centre) * is_real[:, None]
        spread = jnp.linalg.norm(offsets, axis=0)
        return jnp.concatenate([centre, spread])


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Linear(3, 24, rngs=rngs)
        self.pool = Pool()
        self.head = nnx.Linear(48, 2, rngs=rngs)

    def __call__(self, points, is_real):
        features = jnp.tanh(self.embed(points))
        return self.head(self.pool(features, is_real))


@nnx.jit
def train_step(model, optimizer, points, is_real, labels):
    def loss_of(model):
        logits = jax.vmap(model)(points, is_real)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def batch(random):
    """Tight and wide clouds, padded to 10 points. Now and then a cloud has only one."""
    labels = random.integers(2, size=16)
    points = random.normal(size=(16, 10, 3)) * (0.3 + labels[:, None, None])
    sizes = 1 + random.binomial(9, 0.5, size=16)
    return points.astype(np.float32), np.arange(10) < sizes[:, None], labels


def main():
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    random = np.random.default_rng(0)
    for step in range(60):
        loss = train_step(model, optimizer, *batch(random))
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
