"""PPO on a cart and pole, compiled whole: updates, epochs and minibatches are scans, under vmap."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

import jaxtui

SEEDS, UPDATES, ENVIRONMENTS, STEPS, EPOCHS, MINIBATCHES = 4, 20, 16, 128, 4, 4


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, x):
        actor = critic = x
        for _ in range(2):
            actor = nn.tanh(nn.Dense(64)(actor))
            critic = nn.tanh(nn.Dense(64)(critic))
        return nn.log_softmax(nn.Dense(2)(actor)), nn.Dense(1)(critic)[..., 0]


NETWORK = ActorCritic()


def reset(key):
    return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)


def push(state, action, key):
    _, speed, angle, spin = state
    force = (20.0 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * force) / (0.67 - 0.045 * jnp.cos(angle) ** 2)
    state += 0.02 * jnp.stack([speed, force - 0.045 * turn * jnp.cos(angle), spin, turn])
    done = (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > 0.21)
    return jnp.where(done, reset(key), state), done


def chosen(log_policy, action):
    return jnp.take_along_axis(log_policy, action[:, None], axis=1)[:, 0]


def rollout(params, states, key):
    def act(states, key):
        key, resets = jax.random.split(key)
        log_policy, value = NETWORK.apply(params, states)
        action = jax.random.categorical(key, log_policy)
        after, done = jax.vmap(push)(states, action, jax.random.split(resets, ENVIRONMENTS))
        return after, (states, action, chosen(log_policy, action), value, done)

    def look_back(later, step):
        (advantage, next_value), (value, done) = later, step
        advantage = 1 + (1 - done) * 0.99 * (next_value + 0.95 * advantage) - value
        return (advantage, value), advantage

    states, (*seen, value, done) = jax.lax.scan(act, states, jax.random.split(key, STEPS))
    last = NETWORK.apply(params, states)[1]
    _, advantage = jax.lax.scan(look_back, (0 * last, last), (value, done), reverse=True)
    return states, (*seen, advantage, advantage + value)


def loss_of(params, batch, count):
    states, action, old, advantage, target = batch
    log_policy, value = NETWORK.apply(params, states)
    ratio = jnp.exp(chosen(log_policy, action) - old)
    jaxtui.breakpoint(count == 165)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    actor = -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean()
    entropy = -(jnp.exp(log_policy) * log_policy).sum(-1).mean()
    return actor + 0.25 * jnp.mean((value - target) ** 2) - 0.01 * entropy


def train(key):
    def minibatch(learner, batch):
        loss, grads = jax.value_and_grad(loss_of)(learner.params, batch, learner.step)
        return learner.apply_gradients(grads=grads), loss

    def update(carry, key):
        def epoch(learner, key):
            order = jax.random.permutation(key, STEPS * ENVIRONMENTS).reshape(MINIBATCHES, -1)
            batches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], experience)
            return jax.lax.scan(minibatch, learner, batches)

        (learner, states), (acting, shuffling) = carry, jax.random.split(key)
        states, experience = rollout(learner.params, states, acting)
        learner, losses = jax.lax.scan(epoch, learner, jax.random.split(shuffling, EPOCHS))
        return (learner, states), losses.mean()

    weights, resets, updates = jax.random.split(key, 3)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4))
    params = NETWORK.init(weights, jnp.zeros(4))
    learner = TrainState.create(apply_fn=NETWORK.apply, params=params, tx=optimizer)
    states = jax.vmap(reset)(jax.random.split(resets, ENVIRONMENTS))
    return jax.lax.scan(update, (learner, states), jax.random.split(updates, UPDATES))[1]


def run():
    return jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), SEEDS))
