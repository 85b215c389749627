import jax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        hidden = self.linear(x)
        self.sow(nnx.Intermediate, "seen", hidden)
        jax.debug.breakpoint(backend="tui")
        return self.drop(self.norm(hidden))
