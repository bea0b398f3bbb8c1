"""IQL in JAX, with many updates in one compiled loop. It runs in a Python that has jax and optax.

    PEER_PYTHON benchmarks/jax_peer.py '{"data": "data.npz", "width": 64, "runs": 1}'

An update is that of our `IQL`: it draws a batch of 256, and trains V, two critics and a Gaussian policy by
one step of Adam, and then moves the critics' targets. See `peers.serve` for how it is timed.
"""

import json
import sys
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
from peers import serve

BATCH, GAMMA, EXPECTILE, INVERSE_TEMPERATURE, MAX_WEIGHT, TARGET_RATE = 256, 0.99, 0.7, 3.0, 100.0, 0.005
OPTIMISER = optax.adam(optax.cosine_decay_schedule(1e-3, 30_000))


def perceptron(key, sizes):
    layers = []
    for fan_in, fan_out in pairwise(sizes):
        key, *keys = jax.random.split(key, 3)
        shapes = zip(keys, [(fan_in, fan_out), (fan_out,)], strict=True)
        layers.append([jax.random.uniform(one, shape, minval=-1) / fan_in**0.5 for one, shape in shapes])
    return layers


def run(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def start(key, observations, actions, width):
    key, *keys = jax.random.split(key, 5)
    networks = {
        "value": perceptron(keys[0], [observations, width, width, 1]),
        "critics": [perceptron(one, [observations + actions, width, width, 1]) for one in keys[1:3]],
        "actor": perceptron(keys[3], [observations, width, width, actions]),
        "log_std": jnp.full(actions, -0.5),
    }
    return networks, networks["critics"], OPTIMISER.init(networks), key


def loss(networks, targets, batch):
    states, actions, rewards, following, discounts = batch
    pairs = jnp.concatenate([states, actions], -1)
    backups = rewards + discounts * jax.lax.stop_gradient(run(networks["value"], following)[:, 0])
    errors = (
        jnp.minimum(*(run(target, pairs)[:, 0] for target in targets)) - run(networks["value"], states)[:, 0]
    )
    value_loss = (jnp.where(errors < 0, 1 - EXPECTILE, EXPECTILE) * errors**2).mean()
    critic_loss = sum(((run(critic, pairs)[:, 0] - backups) ** 2).mean() for critic in networks["critics"])
    weights = jnp.minimum(jnp.exp(INVERSE_TEMPERATURE * jax.lax.stop_gradient(errors)), MAX_WEIGHT)
    log_std = networks["log_std"].clip(-5, 0)
    scores = (actions - jnp.tanh(run(networks["actor"], states))) * jnp.exp(-log_std)
    return value_loss + critic_loss + (weights * (scores**2 / 2 + log_std).sum(-1)).mean()


def update(state, data):
    networks, targets, moments, key = state
    key, draw = jax.random.split(key)
    rows = jax.random.randint(draw, (BATCH,), 0, len(data[0]))
    gradients = jax.grad(loss)(networks, targets, [field[rows] for field in data])
    steps, moments = OPTIMISER.update(gradients, moments)
    networks = optax.apply_updates(networks, steps)
    return networks, optax.incremental_update(networks["critics"], targets, TARGET_RATE), moments, key


@jax.jit
def learn(state, data, updates):
    return jax.lax.fori_loop(0, updates, lambda _, state: update(state, data), state)


def learner(data, width, runs=1):
    """A function that makes so many updates of each run. Several runs go through `vmap`."""
    file = np.load(data)
    fields = [file[name] for name in ("observations", "actions", "rewards", "next_observations")]
    data = [jnp.asarray(field, jnp.float32) for field in (*fields, GAMMA * ~file["terminations"])]
    sizes, keys = (data[0].shape[1], data[1].shape[1], width), jax.random.split(jax.random.key(0), runs)
    state = start(keys[0], *sizes) if runs == 1 else jax.vmap(lambda key: start(key, *sizes))(keys)
    step = learn if runs == 1 else jax.jit(jax.vmap(learn, (0, None, None)))

    def work(updates):
        nonlocal state
        state = jax.block_until_ready(step(state, data, updates))

    return work


if __name__ == "__main__":
    serve(learner(**json.loads(sys.argv[1])))
