"""Solvers and samplers, with a fault and healthy. `test_libraries` runs this under `--nans`."""

import blackjax
import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpyro
import numpyro.distributions as dist
import optimistix
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO

import jaxtui
from tests.analyses.nans.support import stops_in, the_stop, told

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _no_error_is_left_for_the_next_test():
    yield
    jax._src.dispatch.runtime_tokens.clear()


def solve(field, start, given=None, end=2.0, step=0.1, **options):
    control = diffrax.PIDController(1e-3, 1e-5)
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Bosh3(), 0, end, step, start, given,
        stepsize_controller=control, max_steps=200, **options,
    ).ys  # fmt: skip


def test_diffrax_runs_out_of_steps_long_after_the_nan():
    def field(t, y, _):
        return 0.01 * jnp.log(1.5 - t) - y  # here

    stop = the_stop(lambda: solve(field, 1.0), pytest.raises(RuntimeError))
    assert "maximum number of solver steps" in told(stop)


def test_diffrax_is_too_stiff_with_no_nan():
    (stop,) = stops_in(
        lambda: solve(lambda t, y, _: -1e5 * y, 1.0, step=1e-6), pytest.raises(RuntimeError)
    )
    assert (stop.reason, stop.place.function) == ("failed check", "solve")


def test_diffrax_recovers_from_a_step_that_was_too_long():
    assert not stops_in(lambda: solve(lambda t, y, _: -3 * y**1.5, 4.0, step=2.0))


def test_diffrax_differentiated():
    def field(t, y, width):
        return -jnp.sqrt(width * y)  # here

    gradient = jax.jit(jax.grad(lambda k: solve(field, jnp.array([9.0, 0.0]), k).sum()))
    stop = the_stop(lambda: gradient(0.1))
    assert stop.backward and stop.locals["width"] == pytest.approx(0.1)


def test_diffrax_runs_a_breakpoint_again_in_its_adjoint():
    def field(t, y, rate):
        jaxtui.breakpoint(t == 0.5)
        return -rate * y

    def final(rate):
        term = diffrax.ODETerm(field)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, 1.0, rate).ys[0]

    first, *later = stops_in(lambda: jax.jit(jax.grad(final))(0.3))
    assert not first.backward and later and all(stop.backward for stop in later)


def test_optimistix_finds_no_step():
    def residuals(p, _):
        return p[0] * (p[1] * jnp.linspace(0, 1, 8)) ** 0.5 - 1  # here

    solver = optimistix.LevenbergMarquardt(1e-5, 1e-5)
    fit = lambda: optimistix.least_squares(residuals, solver, jnp.ones(2))  # noqa: E731
    assert "non-finite" in told(the_stop(fit, pytest.raises(RuntimeError)))


def test_lineax_has_its_check_inside_a_primitive():
    @jax.jit
    def solution(w):
        matrix = jnp.eye(2) + jnp.outer(w, w) / w  # here
        return lineax.linear_solve(lineax.MatrixLinearOperator(matrix), jnp.ones(2)).value

    the_stop(lambda: solution(jnp.arange(2.0)), pytest.raises((RuntimeError, ValueError)))


def test_blackjax_starts_from_a_nan_gradient():
    def log_density(x):
        return -((jnp.linalg.norm(x) - 1) ** 2)  # here

    nuts = blackjax.nuts(log_density, 0.1, jnp.ones(2))
    assert the_stop(lambda: jax.jit(nuts.step)(KEY, nuts.init(jnp.zeros(2)))).backward


def test_blackjax_rejects_what_leaves_the_support(capsys):
    nuts = blackjax.nuts(lambda x: (2 * jnp.log(x) - 3 * x).sum(), 0.9, jnp.ones(2))

    def chain():
        state, step = nuts.init(jnp.ones(2)), jax.jit(nuts.step)
        for key in jax.random.split(KEY, 60):
            state, _ = step(key, state)

    assert not stops_in(chain) and capsys.readouterr().err.count("is handled at") == 1


def test_numpyro_masks_a_missing_covariate_from_the_likelihood_alone():
    ages = jnp.array([0.3, jnp.nan, 1.2])

    def model():
        expected = numpyro.param("slope", 0.5) * ages  # here
        with numpyro.plate("rows", 3), numpyro.handlers.mask(mask=~jnp.isnan(ages)):
            numpyro.sample("y", dist.Normal(expected, 1, validate_args=False), obs=jnp.ones(3))

    svi = SVI(model, lambda: None, numpyro.optim.Adam(0.1), Trace_ELBO())
    assert the_stop(lambda: svi.run(KEY, 3, progress_bar=False)).backward


def test_numpyro_tries_other_starts_and_rejects_divergences():
    def model():
        variance = numpyro.sample("variance", dist.Normal(1, 1))
        noise = dist.Normal(0, jnp.sqrt(variance), validate_args=False)
        numpyro.sample("y", noise, obs=jnp.array([2.8, 0.8, -0.3]))

    mcmc = MCMC(NUTS(model), num_warmup=30, num_samples=30, progress_bar=False)
    assert not stops_in(lambda: mcmc.run(jax.random.key(3)) or str(mcmc.get_samples()))
