"""Places in JAX that are particular about the functions they take.

Each is given an elementwise linear function, and returns arrays.
"""

import equinox as eqx
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify, jet, ode, sparse
from jax.experimental import pallas as pl
from jax.scipy.sparse import linalg

from tests.support.transforms import sharded

X = np.array([1.0, 2.0, 3.0, 4.0], np.float32)


def slope(function):
    return jax.grad(lambda x: (function(x) ** 2).sum())(X)


def exported(f, shape=X.shape):
    argument = jax.ShapeDtypeStruct(shape, X.dtype)
    blob = jax.export.export(jax.jit(lambda x: f(x)))(argument).serialize(vjp_order=1)
    call = jax.export.deserialize(blob).call
    return call(X), slope(call) if shape == X.shape else None


def in_tangent_rule(f):
    wrapped = jax.custom_jvp(lambda x: 2 * x)
    wrapped.defjvp(lambda primals, tangents: (2 * primals[0], f(tangents[0])))
    return slope(wrapped), jax.jit(lambda: slope(wrapped))()


def in_kernel(f):
    def kernel(source, target):
        target[...] = f(source[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)(X)


def root(f):
    def find(b):
        solve = lambda g, y: y / g(jnp.ones_like(y))  # noqa: E731
        return lax.custom_root(lambda x: f(x) - b, b, lambda g, x: x / 2, solve)

    return slope(find)


def solved(solver):
    return lambda f: (solver(f, X)[0], jax.jit(lambda: slope(lambda b: solver(f, b)[0]))())


def transposed(f):
    return jax.linear_transpose(f, X)(X)


def behind_a_branch(f):
    def operator(x):
        other = 3 * x
        return other + lax.cond(True, lambda: f(x), lambda: x)

    return transposed(operator), jax.jit(lambda: transposed(operator))()


def partitioned(f):
    from jax.experimental.custom_partitioning import custom_partitioning

    wrapped = custom_partitioning(lambda x: f(x))
    wrapped.def_partition(partition=None, sharding_rule="i -> i")
    return jax.jit(wrapped)(X)


def checkpointed(f):
    def run(x):
        test, body = (lambda c: c[0] < 2), (lambda c: (c[0] + 1, f(c[1])))
        return eqx.internal.while_loop(test, body, (0, x), max_steps=3, kind="checkpointed")[1]

    return slope(run)


def composite(f):
    return jax.jit(lax.composite(lambda x: f(x), name="my.double"))(X)


def as_sparse(f, **options):
    return sparse.sparsify(lambda x: f(x), **options)(sparse.BCOO.fromdense(X)).todense()


HOSTS = {
    "gmres": solved(linalg.gmres),
    "cg": solved(linalg.cg),
    "bicgstab": solved(linalg.bicgstab),
    "linear_transpose": transposed,
    "transpose twice": lambda f: transposed(lambda y: jax.linear_transpose(f, X)(y)[0]),
    "transpose of vmap": lambda f: transposed(jax.vmap(f)),
    "transpose of cond": behind_a_branch,
    "transpose of linearize": lambda f: transposed(jax.linearize(f, X)[1]),
    "tangent rule": in_tangent_rule,
    "custom_root": root,
    "export": exported,
    "export of any shape": lambda f: exported(f, jax.export.symbolic_shape("n")),
    "export of grad": lambda f: exported(jax.grad(lambda x: (f(x) ** 2).sum())),
    "reduce": lambda f: lax.reduce(X, np.float32(0), lambda a, b: f(a) / 2 + b, (0,)),
    "reduce in jit": lambda f: jax.jit(
        lambda x: lax.reduce(x, np.float32(0), lambda a, b: f(a) / 2 + b, (0,))
    )(X),
    "reduce_window": lambda f: lax.reduce_window(
        X, np.float32(0), lambda a, b: f(a) / 2 + b, (2,), (1,), "VALID"
    ),
    "scatter": lambda f: jnp.asarray(X).at[jnp.array([0, 2])].apply(f),
    "sparsify": as_sparse,
    "sparsify by tracer": lambda f: as_sparse(f, use_tracer=True),
    "jet": lambda f: jet.jet(f, (X,), ((X, X),)),
    "pallas": in_kernel,
    "custom_partitioning": partitioned,
    "composite": composite,
    "checkify": lambda f: checkify.checkify(f, checkify.all_checks)(X)[1],
    "odeint": lambda f: slope(lambda x: ode.odeint(lambda y, t: -f(y), x, jnp.arange(2.0) / 9)),
    "checkpointed loop": checkpointed,
    "shard_map": lambda f: jax.jit(lambda: slope(sharded(f)))(),
    "custom_vmap": lambda f: jax.vmap(jax.custom_batching.sequential_vmap(f))(X),
    "closure_convert": lambda f: jax.closure_convert(lambda x: f(x), X)[0](X),
    "associative_scan": lambda f: lax.associative_scan(lambda a, b: f(a) / 2 + b, X),
}
