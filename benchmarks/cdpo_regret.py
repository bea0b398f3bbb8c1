"""Regret of tabular CDPO and PSRL, as CSV with a row for each seed."""

import argparse
import csv
import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from dualrl_agents import CDPO, PSRL
from dualrl_envs.tabular import TabularEnv
from dualrl_plugins import TabularMDP, solve
from dualrl_plugins.tabular.outcomes import Outcomes

Row = tuple[int, int, float, int, float, bool]  # state, action, probability, next state, reward, ends
Problem = tuple[Callable[[int], gym.Env], int]  # seed -> env, and the steps to take


def endless(name: str, n: int, steps: int) -> Problem:
    return lambda _: gym.make(f"dualrl_envs:dualrl/{name}-v0", n=n, max_episode_steps=-1), steps


MAIN = {"PSRL": PSRL, "CDPO": CDPO}
PAPER = {"CDPO, least-squares reference": partial(CDPO, reference="least_squares")}
ABLATION = PAPER | {
    "Referential update alone": partial(CDPO, conservative=False),
    "The same on least squares (greedy)": partial(CDPO, eta=0, reference="least_squares"),
    "Conservative update alone": partial(CDPO, referential=False),
    "η = 0.05": partial(CDPO, eta=0.05),
    "η = 1 (no constraint)": partial(CDPO, eta=1),
}
TOY_TEXT = {"FrozenLake-v1": 10_000, "Taxi-v4": 20_000}


def garnet(rng: np.random.Generator) -> Iterator[Row]:
    """20 states and 4 actions, each with 3 random successors. A fifth of the pairs pay 1, at random."""
    for state, action in np.ndindex(20, 4):
        pays = rng.random() * (rng.random() < 0.2)
        for target, chance in zip(rng.choice(20, 3, replace=False), rng.dirichlet(np.ones(3)), strict=True):
            yield state, action, chance * pays, target, 1.0, False
            yield state, action, chance * (1 - pays), target, 0.0, False


# The families below played no part in choosing the defaults. Keep it so.


def inventory(rng: np.random.Generator, room: int = 9) -> Iterator[Row]:
    """Order up to 3 items a day, at a fee and a price, to meet a random demand. Stock costs rent."""
    demands = rng.dirichlet(np.full(4, 2.0))
    for stock, order, demand in np.ndindex(room + 1, 4, 4):
        held = min(stock + order, room)
        sold = min(held, demand)
        profit = 4 * sold - 2 * order - (order > 0) - 0.2 * held
        yield stock, order, demands[demand], held - sold, profit, False


def deep_sea(rng: np.random.Generator, size: int = 8) -> Iterator[Row]:
    """Episodes fall through a grid. Only moving right every time pays, and which action does that varies."""
    for depth, column in np.ndindex(size, size):
        state, below, last = depth * size + column, (depth + 1) % size * size, depth == size - 1
        right, prize = int(rng.integers(2)), float(last and column == size - 1)
        yield state, right, 1.0, below + min(column + 1, size - 1), prize - 0.01 / size, last
        yield state, 1 - right, 1.0, below + max(column - 1, 0), 0.0, last


def costly_grid(rng: np.random.Generator, size: int = 5) -> Iterator[Row]:
    """Each cell has a random cost, a fifth of the moves go astray, and the far corner ends the episode."""
    moves, costs = [(0, 1), (1, 0), (0, -1), (-1, 0)], rng.uniform(1, 5, size * size)
    for row, column, action, taken in np.ndindex(size, size, 4, 4):
        target = int(np.clip(np.add((row, column), moves[taken]), 0, size - 1) @ (size, 1))
        chance = 0.8 if taken == action else 0.2 / 3
        yield row * size + column, action, chance, target, -costs[target], target == size * size - 1


def six_arms(_: np.random.Generator) -> Iterator[Row]:
    """A hub with doors to six rooms. The less often a door opens, the more it pays to stay in its room."""
    doors = zip((1, 0.15, 0.1, 0.05, 0.03, 0.01), (50, 133, 300, 800, 1660, 6000), strict=True)
    for arm, (opens, prize) in enumerate(doors):
        yield 0, arm, opens, arm + 1, 0.0, False
        yield 0, arm, 1 - opens, 0, 0.0, False
        for action in range(6):
            yield arm + 1, action, 1.0, (arm + 1) * (action == arm), prize * (action == arm), False


def generated(family: Callable[[np.random.Generator], Iterator[Row]], scale: float, seed: int) -> gym.Env:
    rows = [row for row in family(np.random.default_rng(seed)) if row[2] > 0]
    n_states, n_actions = (max(row[column] for row in rows) + 1 for column in (0, 1))
    table = [(s * n_actions + a, p, target, scale * reward, ends) for s, a, p, target, reward, ends in rows]
    return TabularEnv(Outcomes.from_rows(table), np.eye(1, n_states)[0], n_actions, None)


PROBLEMS = {
    "8-chain": endless("NChain", 8, 5_000),
    "15-chain": endless("NChain", 15, 15_000),
    "30-chain": endless("NChain", 30, 40_000),
    "RiverSwim 6": endless("RiverSwim", 6, 5_000),
    "RiverSwim 10": endless("RiverSwim", 10, 5_000),
    "Garnet": (partial(generated, garnet, 1), 5_000),
}


def train(agent: Callable[..., Any], problem: Problem, seeds: range) -> list[Any]:
    make_env, steps = problem
    return [agent("TabularPolicy", make_env(seed), seed=seed).learn(steps) for seed in seeds]


def print_row(*cells: object) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow(cells)
    sys.stdout.flush()


def compare(agents: dict[str, Any], problems: dict[str, Problem], seeds: range, unit: float = 1.0) -> None:
    print_row("task", "method", "seed", "steps", "regret")
    for (name, problem), (label, agent) in itertools.product(problems.items(), agents.items()):
        for seed, trained in zip(seeds, train(agent, problem, seeds), strict=True):
            print_row(name, label, seed, problem[1], round(trained.regret / unit, 1))


def named(*names: str) -> dict[str, Problem]:
    return {name: PROBLEMS[name] for name in names}


def families(scale: float) -> dict[str, Problem]:
    made = inventory, deep_sea, costly_grid, six_arms
    return {family.__name__: (partial(generated, family, scale), 5_000) for family in made}


def toy_text(seeds: range) -> None:
    print_row("task", "method", "seed", "steps", "exact_return", "optimal_return")
    for name, steps in TOY_TEXT.items():
        mdp = TabularMDP.from_env(gym.make(name))
        agents = train(CDPO, (lambda _, name=name: gym.make(name), steps), seeds)  # type: ignore[misc]
        for seed, agent in zip(seeds, agents, strict=True):
            value = mdp.expected_return(agent.action_probabilities(range(mdp.n_states)))
            print_row(name, "CDPO", seed, steps, f"{value:.3f}", f"{mdp.initial @ solve(mdp).values:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "table", choices=["main", "paper", "ablation", "held-out", "toy-text"], nargs="?", default="main"
    )
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the held-out families' rewards")
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    match arguments.table:
        case "main":
            compare(MAIN, PROBLEMS, seeds)
        case "paper":
            compare(PAPER, named("8-chain", "15-chain", "30-chain"), seeds)
        case "ablation":
            compare(ABLATION, named("8-chain", "RiverSwim 10", "Garnet"), seeds)
        case "held-out":
            compare(MAIN, families(arguments.scale), seeds, arguments.scale)
        case "toy-text":
            toy_text(seeds)


if __name__ == "__main__":
    main()
