"""The jobs of value_from_logs.py. Each returns one row of results. The suite must be on the path."""

import functools
import json
import time
from pathlib import Path

import gymnasium
import locomotion
import numpy as np
import sepsis
import sims
from evidence_tasks import Reservoir, Staffing, releasing
from offline_tasks import mean_return

from dualrl_agents import BC, IQL, DualV
from dualrl_plugins import Dataset, fit, load_model
from dualrl_plugins.evaluation.estimate import weigh
from dualrl_plugins.evaluation.question import Question

GAMMA = 0.99
CACHE = Path("runs/value_from_logs")  # logs, truths and learned policies. Delete it to make them afresh
LEARNERS = {"BC": BC, "IQL": IQL, "DualV": DualV}
SIMS = {
    "Inventory": sims.Inventory(),
    "Battery": sims.Battery(),
    "Dispatch": sims.Dispatch(),
    "Pricing": sims.Pricing(),
    "Maintenance(1)": sims.Maintenance(1),
    "Maintenance(8)": sims.Maintenance(8),
    "Staffing": Staffing(),
    "Reservoir": Reservoir(),
}


def order_up_to(level):
    return lambda obs, rng: np.clip(level - obs[:, 0] - obs[:, 1], 0, 15).astype(int)


def always(action):
    return lambda obs, rng: np.tile(action, (len(obs), 1)) if np.ndim(action) else np.full(len(obs), action)


def lean(gain, shift):
    return lambda obs, rng: np.tanh(gain * (0.2 - obs[:, 3:4]) + 0.6 * (0.5 - obs[:, :1]) + shift)


OVERHAULS = {
    "never": always(0),
    "eager": lambda obs, rng: obs[:, 0] > 0.5,
    "late": lambda obs, rng: obs[:, 0] > 1.7,
}
RULES = {
    "Inventory": {f"up to {level}": order_up_to(level) for level in (10, 16, 24)}
    | {"never": always(0), "ten": always(10), "random": lambda obs, rng: rng.integers(0, 16, len(obs))},
    "Battery": {
        "idle": always([0.0]),
        "keener": lean(3.6, 0),
        "milder": lean(2.5, 0),
        "fuller": lean(3, 0.08),
    },
    "Dispatch": {
        "first free": lambda obs, rng: sims.Dispatch.legal(obs).argmax(1),
        "random": lambda obs, rng: (rng.random((len(obs), 7)) * sims.Dispatch.legal(obs)).argmax(1),
        "turn away": always(6),
        "illegal": always(0),
    },
    "Pricing": {"usual": always([1, 1, 1]), "cheap": always([0, 0, 0]), "dear": always([4, 4, 4])},
    "Maintenance(1)": OVERHAULS,
    "Maintenance(8)": OVERHAULS,
    "Staffing": {"two": always(2), "three": always(3), "five": always(5)}
    | {"random": lambda obs, rng: rng.integers(0, 6, len(obs))},
    "Reservoir": {
        "hoard": releasing(0, 0, 0, 0.85),
        "drain": releasing(0, 0, 0, 1.15),
        "fuller": releasing(7, 0.25, 0),
        "contrary": releasing(5, 0.25, -0.6),
    },
}


def cached(suffix, save, load):
    """Keeps a function's results in CACHE."""

    def decorate(function):
        @functools.lru_cache(1)
        def remembered(*arguments):
            path = CACHE / ("-".join(map(str, (function.__name__, *arguments))) + suffix)
            if not path.exists():
                CACHE.mkdir(parents=True, exist_ok=True)
                save(function(*arguments), path)
            return load(path)

        return remembered

    return decorate


cached_number = cached(
    ".json", lambda value, path: path.write_text(json.dumps(value)), lambda path: json.loads(path.read_text())
)
cached_log = cached(".npz", Dataset.save, Dataset.load)
cached_model = cached(".zip", lambda model, path: model.save(path), load_model)


def policies(task):
    return ["logging", "reference", *LEARNERS, *RULES[task]]


def log_of(sim, rows, seed):
    return Dataset(**sims.make_log(sim, rows // sim.horizon, seed=seed), action_space=sim.action_space)


@cached_model
def learned(task, name):
    """From a log of its own."""
    return LEARNERS[name]("MlpPolicy", dataset=log_of(SIMS[task], 10_000, 999), seed=0).learn(800)


def policy_of(task, name):
    sim = SIMS[task]
    if name in LEARNERS:
        model = learned(task, name)
        return lambda obs: model.predict(obs, deterministic=True)[0]
    rules = {"logging": sim.logging_policy, "reference": lambda obs, rng: sim.reference_policy(obs)}
    return functools.partial((rules | RULES[task])[name], rng=np.random.default_rng(0))


@cached_number
def true_return(task, name):
    policy = policy_of(task, name)
    return sims.true_value(SIMS[task], lambda obs: policy(obs) * 1, n=500 if name in LEARNERS else 2000).value


def measured(policy, data, **options):
    began = time.process_time()
    evidence = weigh(policy, data, Question(**options))
    gain = {f"gain_{name}": getattr(evidence.gain, name) for name in ("value", "low", "high", "verdict")}
    return vars(evidence.worth) | gain | {"seconds": time.process_time() - began}


def pair(task, name, rows, seed):
    row = measured(policy_of(task, name), log_of(SIMS[task], rows, seed), seed=seed)
    truth = true_return(task, name)
    return row | {"truth": truth, "true_gain": truth - true_return(task, "logging")}


@cached_log
def checkpoints_log(task, seed):
    return Dataset.concatenate(
        locomotion.collect(task, index, 9000, 100 * seed + index) for index in range(11)
    )


def discounted_return(task, policy, episodes=16, steps=450):
    envs = [gymnasium.make(locomotion.TASKS[task][0]).unwrapped for _ in range(episodes)]
    observations = np.array([env.reset(seed=10_000 + index)[0] for index, env in enumerate(envs)])
    total, alive = 0.0, np.ones(episodes, bool)
    for step in range(steps):
        actions = policy(observations)
        for index in np.flatnonzero(alive):
            observations[index], reward, ended, *_ = envs[index].step(actions[index])
            total, alive[index] = total + GAMMA**step * reward, not ended
    return float(total / episodes)


@cached_number
def checkpoint_return(task, number):
    return discounted_return(task, locomotion.checkpoint(task, number, np.random.default_rng(0)))


def checkpoint(task, index, seed):
    policy = locomotion.checkpoint(task, index, np.random.default_rng(seed))
    row = measured(policy, checkpoints_log(task, seed), seed=seed)
    return row | {"truth": checkpoint_return(task, index)}


def sepsis_stays(stays, seed):
    """An agent judged on the very stays that it learned from."""
    data = sepsis.log(stays, seed)
    agent = DualV("TabularPolicy", dataset=data, gamma=0.999, seed=seed).learn(1)
    actions = agent.predict(np.arange(sepsis.STATES), deterministic=True)[0]
    truth = sepsis.mdp().expected_return(np.eye(sepsis.ACTIONS)[actions], 0.999)
    return measured(agent, data, gamma=0.999, seed=seed) | {"truth": truth}


def timed_fit(data, seed, **options):
    began = time.process_time()
    result = fit(data, seed=seed, **options)
    row = {"chosen": result.chosen.name, "seconds": time.process_time() - began}
    return result, row | {
        f"gain_{name}": getattr(result.gain, name) for name in ("value", "low", "high", "verdict")
    }


def idle_log(rows, columns, seed, length=50):
    """Actions move neither states nor rewards."""
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(rows // length, length + 1, columns))
    for step in range(length):
        states[:, step + 1] = 0.9 * states[:, step] + 0.436 * states[:, step + 1]
    here, after = (part.reshape(-1, columns).astype(np.float32) for part in (states[:, :-1], states[:, 1:]))
    actions = rng.integers(3, size=rows) if seed % 2 else rng.uniform(-1, 1, (rows, 2)).astype(np.float32)
    rewards = here[:, 0] + rng.normal(size=rows)
    return Dataset(here, actions, rewards, after, truncations=np.arange(rows) % length == length - 1)


def no_effect(rows, seed):
    return timed_fit(idle_log(rows, 4, seed), seed)[1]


def timing(what):
    data = idle_log(100_000, 20, 0)
    return timed_fit(data, 0)[1] if what == "fit" else measured(lambda obs: np.tanh(obs[:, :2]), data)


def fit_business(task, seed):
    sim = SIMS[task]
    result, row = timed_fit(log_of(sim, 30_000, seed), seed)
    truth = sims.true_value(sim, lambda obs: result.model.predict(obs, deterministic=True)[0]).value
    return row | {"true_gain": truth - true_return(task, "logging")}


def fit_locomotion(task, kind, seed):
    """With each candidate's own estimate and score. offline.py scores agents that learn from a whole log."""
    env, worst, best, *_ = locomotion.TASKS[task]
    result, row = timed_fit(log := locomotion_log(task, kind), seed)
    steps = np.concatenate([np.arange(length) for length in log.episode_lengths()])
    baseline = (log.rewards * GAMMA**steps)[steps < 450].sum() / log.n_episodes

    def truths(model):
        act = lambda observations: model.predict(observations, deterministic=True)[0]  # noqa: E731
        score = 100 * (mean_return(model, env, 10) - worst) / (best - worst)
        return {"score": score, "true_gain": discounted_return(task, act) - baseline}

    for one in result.candidates:
        found = {"gain": one.gain.value, "low": one.gain.low, "high": one.gain.high} | truths(one.model)
        row |= {f"{one.name}_{name}": value for name, value in found.items()}
    return row | {"refitted": result.refitted is not None} | truths(result.model)


@cached_log
def locomotion_log(task, kind):
    return locomotion_logs(task)[kind]


locomotion_logs = functools.lru_cache(1)(locomotion.datasets)
