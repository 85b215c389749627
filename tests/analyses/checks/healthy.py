"""Healthy programs on stock library code. Those with the argument in their name are run."""

import sys

import blackjax
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from flax import linen, nnx
from numpyro import infer

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(size=(8, 8)).astype("f4"), RANDOM.integers(0, 3, 8)
KEY = jax.random.key(0)
PROGRAMS = []
program = PROGRAMS.append


def fit(loss, params, optimizer):
    @jax.jit
    def step(params, state, key):
        value, grads = jax.value_and_grad(loss)(params, key)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state = optimizer.init(params)
    for key in jax.random.split(KEY, 4):
        params, state, value = step(params, state, key)
    return value


def fit_linen(model, x, optimizer):
    variables = jax.jit(model.init)(KEY, x)

    def loss(params, key):
        logits, _ = model.apply(variables | {"params": params}, x, rngs=key, mutable=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits.reshape(8, -1), LABELS).mean()

    return fit(loss, variables["params"], optimizer)


def fit_equinox(loss, model, optimizer):
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    return fit(lambda params, key: loss(eqx.combine(params, rest), key), params, optimizer)


@program
def linen_convolutions():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(False)(linen.Conv(4, (3, 3))(x))
            return linen.Dropout(0.2, deterministic=False)(linen.max_pool(linen.relu(x), (2, 2)))

    return fit_linen(Net(), X.reshape(8, 2, 4, 1), optax.sgd(0.1, 0.9))


@program
def linen_lstm_with_lengths():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            cells = (linen.RNN(linen.LSTMCell(4)) for _ in range(2))
            run = linen.Bidirectional(*cells, return_carry=True)
            carry, _ = run(linen.Embed(9, 4)(tokens), seq_lengths=(tokens > 0).sum(1))
            return carry[0][1] + carry[1][1]

    return fit_linen(Net(), RANDOM.integers(0, 9, (8, 5)), optax.adafactor(0.01))


@program
def linen_scanned_attention():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            attend = linen.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False)
            return x + attend(linen.RMSNorm()(x)), None

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            splits = {"params": True, "dropout": True}
            return linen.scan(linen.remat(Block), {"params": 0}, split_rngs=splits, length=2)()(
                x, None
            )[0]

    return fit_linen(Net(), X.reshape(8, 2, 4), optax.lion(1e-3))


@program
def nnx_decoding():
    attention = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    attention.init_cache((1, 5, 8))
    embed, token = nnx.Embed(9, 8, rngs=nnx.Rngs(1)), jnp.zeros((1, 1), int)

    @nnx.jit
    def sample(attention, embed, token, key):
        scores, best = jax.lax.top_k(embed.attend(attention(embed(token))), 3)
        return jnp.take_along_axis(best, jax.random.categorical(key, scores)[..., None], -1)[..., 0]

    for key in jax.random.split(KEY, 5):
        token = sample(attention, embed, token, key)
    return token


@program
def nnx_metrics_and_evaluation_with_a_fixed_key():
    model = nnx.Sequential(nnx.Linear(8, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average())

    @nnx.jit
    def evaluate(model, metrics, x):
        logits = model(x + jax.random.normal(KEY, x.shape))
        metrics.update(logits=logits, labels=jnp.asarray(LABELS), values=logits.var())

    for scale in 1, 2, 3:
        evaluate(model, metrics, scale * X)
    return metrics.compute()


@program
def equinox_regression():
    def loss(model, key):
        return jnp.mean((jax.vmap(model)(X)[:, 0] - X[:, 0]) ** 2)

    return fit_equinox(loss, eqx.nn.MLP(8, 1, 8, 2, key=KEY), optax.MultiSteps(optax.adam(0.01), 2))


@program
def equinox_autoencoder():
    def loss(parts, key):
        (encoder, decoder), (noise, drop) = parts, jax.random.split(key)
        mean, scale = jnp.split(jax.vmap(encoder)(eqx.nn.Dropout(0.1)(X, key=drop)), 2, 1)
        z = mean + jnp.exp(scale) * jax.random.normal(noise, mean.shape)
        return jnp.mean((jax.vmap(decoder)(z) - X) ** 2) + jnp.mean(mean**2 - scale)

    parts = eqx.nn.Linear(8, 4, key=KEY), eqx.nn.Linear(2, 8, key=KEY)
    return fit_equinox(loss, parts, optax.apply_if_finite(optax.noisy_sgd(0.01, key=1), 3))


@program
def optax_losses():
    def loss(w, key):
        logits, lengths = (X @ w).reshape(2, 4, 8), jnp.arange(4) >= jnp.array([[4], [3]])
        aligned = optax.ctc_loss(
            logits, lengths * 1.0, LABELS[:4].reshape(2, 2) + 1, jnp.zeros((2, 2))
        )
        pairs = optax.losses.ntxent(X @ w, jnp.asarray(LABELS))
        return aligned.sum() + pairs + optax.projections.projection_simplex(w[0])[0]

    return fit(loss, jnp.eye(8), optax.lamb(0.01))


@program
def optax_lbfgs():
    solver, w = optax.lbfgs(memory_size=3), jnp.zeros(8)

    def loss(w):
        return jnp.sum(jnp.cosh(X @ w - 1))

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(loss)(w)
        updates, state = solver.update(grad, state, w, value=value, grad=grad, value_fn=loss)
        return w + updates, state

    state = solver.init(w)
    for _ in range(5):
        w, state = step(w, state)
    return w


@program
def diffrax_neural_equation():
    def loss(model, key):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: model(y)), diffrax.Tsit5(), 0, 1, None, X[0, :2],
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 1, 4)), max_steps=64,
            stepsize_controller=diffrax.PIDController(1e-3, 1e-5),
        )  # fmt: skip
        return jnp.mean(solution.ys**2)

    return fit_equinox(loss, eqx.nn.MLP(2, 2, 4, 1, jnp.tanh, key=KEY), optax.adam(0.01))


@program
def diffrax_stochastic_equation():
    def solve(key):
        path = diffrax.VirtualBrownianTree(0, 1, 0.01, (), key)
        terms = diffrax.ODETerm(lambda t, y, _: -y), diffrax.ControlTerm(lambda t, y, _: 0.1, path)
        return diffrax.diffeqsolve(diffrax.MultiTerm(*terms), diffrax.Euler(), 0, 1, 0.1, 1.0).ys

    return jax.jit(jax.vmap(solve))(jax.random.split(KEY, 3))


def groups(y):
    with numpyro.plate("groups", 3):
        mean = numpyro.sample("mean", dist.Normal(0, numpyro.sample("spread", dist.Gamma(2, 2))))
    numpyro.sample("y", dist.StudentT(4, mean[LABELS]), obs=y)


@program
def numpyro_nuts():
    sampler = infer.MCMC(infer.NUTS(groups), num_warmup=30, num_samples=10, progress_bar=False)
    sampler.run(KEY, X[0])
    return infer.Predictive(groups, sampler.get_samples())(KEY, None)["y"].mean()


@program
def numpyro_variational():
    svi = infer.SVI(
        groups, infer.autoguide.AutoNormal(groups), optax.adam(0.01), infer.Trace_ELBO(2)
    )
    state, update = svi.init(KEY, X[0]), jax.jit(svi.update)
    for _ in range(4):
        state, loss = update(state, X[0])
    return loss


@program
def blackjax_nuts():
    nuts = blackjax.nuts(lambda x: -jnp.sum(x**2), 0.5, jnp.ones(2))
    state, step = nuts.init(jnp.ones(2)), jax.jit(nuts.step)
    for key in jax.random.split(KEY, 4):
        state, _ = step(key, state)
    return state.position


@program
def jax_numpy_routines():
    @jax.jit
    def summarize(x, labels, key):
        one, other, third = jax.random.split(key, 3)
        return (
            jnp.histogram(x, 4)[0], jnp.unique(labels, size=2), jnp.nonzero(x > 0, size=9),
            jnp.interp(x[0], jnp.arange(3.0), x[1, :3]), jnp.median(x), jnp.roll(x, labels[0]),
            jax.ops.segment_sum(x, labels, 3), jnp.repeat(x[0], labels, total_repeat_length=5),
            jax.random.permutation(one, x), jax.random.choice(other, 8, (3,), p=x[0] ** 2),
            jax.random.dirichlet(third, jnp.ones(3)), jnp.linalg.solve(x, x[0]),
            jax.scipy.ndimage.map_coordinates(x, [4 * x[0], x[1]], 1), jnp.diag(x, 1),
        )  # fmt: skip

    return summarize(X, LABELS, KEY)


if __name__ == "__main__":
    for one in (x for x in PROGRAMS if sys.argv[1] in x.__name__):
        print(one.__name__, [float(np.sum(x)).hex() for x in jax.tree.leaves(one())], flush=True)
