"""What tabular agents make of a log: the exact return of their policies, beside the log's and the optimum.

Usage: python benchmarks/offline_tables.py OUT.jsonl [--suite FOLDER] [--agents NAME ...] [--logs TEXT]
Results are appended to OUT.jsonl, and those that it holds already are not run again.
FOLDER holds `sepsis.py`, whose `mdp()`, `clinicians` and `log(stays, seed)` give ICU-Sepsis.
"""

import argparse
import json
import runpy
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from dualrl_agents import CDPO, PSRL, DualV
from dualrl_plugins import CoverageWarning, Dataset, Dirichlet, TabularMDP, solve
from dualrl_plugins.tabular.outcomes import Outcomes

AGENTS = {
    "DualV": DualV,
    "DualV, rule off": partial(DualV, standard_errors=0),
    "CDPO": CDPO,
    "CDPO, rule off": partial(CDPO, model=Dirichlet(pessimism=0)),
    "PSRL": PSRL,
}


class Problem(NamedTuple):
    mdp: TabularMDP
    behaviour: np.ndarray
    log: Dataset
    gamma: float = 0.99


def logged(mdp: TabularMDP, outcomes: Outcomes, behaviour: np.ndarray, rows: int, seed: int) -> Dataset:
    """Independent steps from the states that `behaviour` visits."""
    rng, visits = np.random.default_rng(seed), mdp.occupancy(behaviour).ravel()
    pairs = rng.choice(len(visits), rows, p=visits / visits.sum())
    following, rewards, ends = outcomes.sample(pairs, rng)
    return Dataset(
        *np.divmod(pairs, mdp.n_actions),
        rewards,
        following,
        ends,
        initial_observations=rng.choice(mdp.n_states, 1000, p=mdp.initial),
        observation_space=Discrete(mdp.n_states),
        action_space=Discrete(mdp.n_actions),
    )


def garnet(skill: float, rows: int, seed: int) -> Problem:
    """100 states, 10 actions, noisy rewards. The log has habits, which follow Q* as far as it has `skill`."""
    rng, shape = np.random.default_rng([seed, 1]), (100, 10)
    pairs = np.arange(1000).repeat(4)
    chances, means = rng.dirichlet(np.ones(4), 1000).ravel(), 0.3 * rng.normal(size=1000)
    outcomes = Outcomes(
        pairs, chances, rng.integers(100, size=4000), means[pairs], rng.random(4000) < 0.05, reward_noise=1.0
    )
    mdp = TabularMDP.from_outcomes(outcomes, shape, np.full(100, 0.01))
    backups = mdp.action_values(solve(mdp).values, 0.99)
    advantages = backups - backups.mean(axis=1, keepdims=True)
    habits = np.exp(skill * advantages / advantages.std() + 1.5 * rng.normal(size=shape))
    behaviour = habits / habits.sum(axis=1, keepdims=True)
    return Problem(mdp, behaviour, logged(mdp, outcomes, behaviour, rows, seed))


def toy_text(env_id: str, slips: float, rows: int, seed: int) -> Problem:
    """The optimal policy, but for a share `slips` of random actions. At 1, states are uniform too."""
    env = gym.make(env_id)
    mdp = TabularMDP.from_env(env)
    behaviour = (1 - slips) * solve(mdp).policy + slips / mdp.n_actions
    if slips == 1:
        return Problem(mdp, behaviour, Dataset.uniform(env, rows, seed=seed))
    return Problem(mdp, behaviour, logged(mdp, Outcomes.from_env(env, mdp), behaviour, rows, seed))


def sepsis(suite: dict, stays: int, seed: int) -> Problem:
    return Problem(suite["mdp"](), suite["clinicians"], suite["log"](stays, seed), 0.999)


def problems(suite: Path | None) -> dict[str, Callable[[int], Problem]]:
    found = {
        f"Garnet, {name} log, {rows:,} rows": partial(garnet, skill, rows)
        for name, skill in (("unskilled", 0), ("skilled", 4))
        for rows in (2000, 20_000)
    }
    for env_id in ("FrozenLake8x8-v1", "CliffWalkingSlippery-v1"):
        found[f"{env_id}, 90% optimal, 5,000 rows"] = partial(toy_text, env_id, 0.1, 5000)
    found["FrozenLake-v1, uniform, 5,000 rows"] = partial(toy_text, "FrozenLake-v1", 1, 5000)
    car = "dualrl_envs:dualrl/DiscreteMountainCar-v0"
    for env_id in ("FrozenLake8x8-v1", "CliffWalkingSlippery-v1", "Taxi-v4", car):
        found[f"{env_id.split('/')[-1]}, uniform, 300,000 rows"] = partial(toy_text, env_id, 1, 300_000)
    if suite:
        module = runpy.run_path(str(suite / "sepsis.py"))
        found |= {f"ICU-Sepsis, {n:,} stays": partial(sepsis, module, n) for n in (1000, 10_000, 100_000)}
    return found


def measure(agent_name: str, problem: Problem, seed: int) -> dict[str, float]:
    mdp, behaviour, log, gamma = problem
    began = time.process_time()
    table = AGENTS[agent_name]("TabularPolicy", dataset=log, gamma=gamma, seed=seed).learn(10).policy.table
    seconds = time.process_time() - began
    policies = {
        "log": behaviour,
        "optimum": solve(mdp, gamma).policy,
        "sampled": table,
        "greedy": np.eye(mdp.n_actions)[table.argmax(axis=1)],
    }
    return {name: mdp.expected_return(one, gamma) for name, one in policies.items()} | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--suite", type=Path)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--logs", default="", help="only the logs whose name holds this text")
    arguments = parser.parse_args()
    arguments.out.touch()
    done = {tuple(row["run"]): row for row in map(json.loads, arguments.out.read_text().splitlines())}
    print("Means over the seeds, of the sampled policy and (the likeliest action).\n")
    print("| Log | Its return | Optimum |", " | ".join(arguments.agents), "|")
    print("|---" * (3 + len(arguments.agents)) + "|")
    for name, build in problems(arguments.suite).items():
        if arguments.logs not in name:
            continue
        for seed in range(arguments.seeds):
            missing = [agent for agent in arguments.agents if (name, agent, seed) not in done]
            problem = build(seed) if missing else None
            for agent in missing:
                done[name, agent, seed] = row = {"run": [name, agent, seed]} | measure(agent, problem, seed)
                with arguments.out.open("a") as file:
                    print(json.dumps(row), file=file)

        def mean(agent: str, key: str, name: str = name) -> str:
            return f"{np.mean([done[name, agent, seed][key] for seed in range(arguments.seeds)]):.4g}"

        cells = [mean(arguments.agents[0], key) for key in ("log", "optimum")]
        cells += [f"{mean(agent, 'sampled')} ({mean(agent, 'greedy')})" for agent in arguments.agents]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", CoverageWarning)
    main()
