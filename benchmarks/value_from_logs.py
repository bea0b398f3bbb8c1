"""Returns estimated from logs: intervals on tabular envs, and errors beside d3rlpy's FQE.

Usage: python benchmarks/value_from_logs.py tables [--datasets 200] [--seed 0]
       python benchmarks/value_from_logs.py CartPole-v1|Pendulum-v1 [DATA] [--peer PYTHON] [--policies 10]
PYTHON is an interpreter that has d3rlpy. Without DATA, the log is 20,000 steps of all ten policies.
By default both estimate the policies' returns with a discount of 0.99, on one thread.
"""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch

GAMMA = 0.99
TABULAR_ENVS = [
    ("FrozenLake-v1", {}),
    ("FrozenLake8x8-v1", {}),
    ("CliffWalkingSlippery-v1", {"max_episode_steps": 200}),
    ("Taxi-v4", {}),
    ("dualrl/NChain-v0", {}),
    ("dualrl/RiverSwim-v0", {}),
    ("dualrl/DiscreteMountainCar-v0", {"bins": 20}),
]
NOISE = {  # each policy's chance of a random action
    "CartPole-v1": [0, 0.45, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.9, 1],
    "Pendulum-v1": [0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1],
}


def table_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table_head(*names: str) -> None:
    table_row(*names)
    print("|---" * len(names) + "|")


def tables(n_datasets: int, seed: int) -> None:
    """Each policy lies between the optimal and a random one. Episodes stray from it, in part or wholly."""
    from dualrl_plugins import Dataset, TabularMDP, estimate_return, register_envs, solve

    register_envs()
    sizes, rng, held = (1_000, 10_000, 100_000), np.random.default_rng(seed), []
    repeats = -(-n_datasets // (len(TABULAR_ENVS) * 2 * len(sizes)))
    table_head("Env", "Data", "Intervals that hold the truth", *(f"Median width, {n:,} steps" for n in sizes))
    for name, arguments in TABULAR_ENVS:
        env = gymnasium.make(name, **arguments)
        mdp = TabularMDP.from_env(env)
        best = solve(mdp, GAMMA).policy
        for kind in ("uniform", "episodes"):
            widths, hits = np.zeros((repeats, len(sizes))), []
            for repeat in range(repeats):
                noise, straying = rng.choice([0, 0.1, 0.5]), rng.choice([0.3, 1])
                policy = (1 - noise) * best + noise * rng.dirichlet(np.ones(mdp.n_actions), mdp.n_states)
                thresholds = ((1 - straying) * policy + straying / mdp.n_actions).cumsum(axis=1)[:, :-1]
                truth = mdp.expected_return(policy, GAMMA)

                def behave(state: int, thresholds: np.ndarray = thresholds) -> int:
                    return thresholds[state].searchsorted(rng.random())

                for column, size in enumerate(sizes):
                    data_seed = int(rng.integers(2**31))
                    if kind == "uniform":
                        data = Dataset.uniform(env, size, data_seed)
                    else:
                        data = Dataset.collect(env, behave, size, data_seed)
                    estimate = estimate_return(policy, data, GAMMA)
                    widths[repeat, column] = estimate.high - estimate.low
                    hits.append(estimate.low <= truth <= estimate.high)
            table_row(name, kind, f"{sum(hits)} of {len(hits)}", *(f"{w:.3g}" for w in np.median(widths, 0)))
            held += hits
    print(f"\nIn all: {sum(held)} of {len(held)} ({np.mean(held):.1%}).")


@dataclass
class Controller:
    """Balances the pole, or swings the pendulum up, but acts at random with chance `noise`."""

    env_id: str
    noise: float
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def predict(self, observations: np.ndarray, deterministic: bool = False) -> tuple[np.ndarray, None]:
        batch = np.atleast_2d(observations)
        slips = self.rng.random(len(batch)) < self.noise
        if self.env_id == "CartPole-v1":
            return np.where(slips, self.rng.integers(2, size=len(batch)), batch @ [0.3, 0.8, 10, 2] > 0), None
        cos, sin, speed = batch.T
        pumping = np.sign(speed * (15 * (1 - cos) - speed**2 / 2)) * 2
        torque = np.where(cos > 0.85, -10 * np.arctan2(sin, cos) - 2 * speed, pumping).clip(-2, 2)
        return np.where(slips, self.rng.uniform(-2, 2, len(batch)), torque)[:, None], None


def true_return(policy: Any, env_id: str, n_episodes: int = 4000) -> float:
    """The mean discounted return with no time limit, from the env's own physics on all episodes at once."""
    if env_id == "CartPole-v1":
        env: Any = gymnasium.make_vec(env_id, n_episodes, max_episode_steps=10_000)
        observations, step = env.reset(seed=0)[0], lambda actions: env.step(actions)[:3]
    else:
        env = gymnasium.make(env_id).unwrapped
        angle, speed = env.state = np.random.default_rng(0).uniform(-1, 1, (2, n_episodes)) * [[np.pi], [1]]
        observations = np.column_stack([np.cos(angle), np.sin(angle), speed])

        def step(actions: np.ndarray) -> tuple:
            following, rewards, *_ = env.step(actions.T)
            return following.T, rewards, False

    returns, discounts = np.zeros(n_episodes), np.ones(n_episodes)
    while discounts.max() > 1e-3:
        observations, rewards, ended = step(policy.predict(observations)[0])
        returns += discounts * rewards
        discounts *= np.where(ended, 0, GAMMA)
    return float(returns.mean())


def fitted_q(path: str, env_id: str, noise: float, n_steps: int) -> list[float]:
    """FQE's estimate and the seconds that it took. This runs in the peer's interpreter."""
    import d3rlpy
    from d3rlpy.preprocessing import MinMaxActionScaler, StandardObservationScaler

    d3rlpy.seed(0)
    log, policy, discrete = dict(np.load(path)), Controller(env_id, noise), env_id == "CartPole-v1"
    starts, mean, spread = log.pop("starts"), log["observations"].mean(0), log["observations"].std(0)
    # Discrete FQE's Huber loss fits a mean, as a random policy needs, only while its errors stay under 1.
    scale = 0.02 if discrete else 0.1 / float(log["rewards"].std())

    def act(scaled: torch.Tensor) -> torch.Tensor:
        actions = policy.predict(scaled.numpy() * (spread + 1e-3) + mean)[0]
        return torch.tensor(actions) if discrete else torch.tensor(actions / 2).float()

    config = d3rlpy.ope.FQEConfig(
        gamma=GAMMA,
        learning_rate=5e-4,
        target_update_interval=n_steps // 500,  # its default of 100 would need 50,000 steps for this horizon
        observation_scaler=StandardObservationScaler(mean, spread),
        action_scaler=None if discrete else MinMaxActionScaler(np.array([-2.0]), np.array([2.0])),
    )
    algo = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(algo, config)
    dataset = d3rlpy.dataset.MDPDataset(**log | {"rewards": log["rewards"] * scale})
    began = time.process_time()
    fqe.fit(
        dataset, n_steps, n_steps, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False
    )
    starts = starts.repeat(8, axis=0)
    value = float(fqe.predict_value(starts, policy.predict(starts)[0]).mean()) / scale
    return [value, time.process_time() - began]


def run_peer(python: str, data: Any, env_id: str, noises: list[float], n_steps: int) -> list[list[float]]:
    timeouts = np.isin(np.arange(len(data)), data.episode_ends) & ~data.terminations
    fields = {name: getattr(data, name) for name in ("observations", "actions", "rewards")}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.npz")
        np.savez(
            path, **fields, terminals=data.terminations, timeouts=timeouts, starts=data.start_observations()
        )
        command = [
            python,
            __file__,
            env_id,
            str(path),
            f"--fqe-steps={n_steps}",
            "--as-peer",
            *map(str, noises),
        ]
        return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def control(options: argparse.Namespace) -> None:
    from scipy.stats import spearmanr

    from dualrl_plugins import Dataset, estimate_return

    env_id, noises = options.task, NOISE[options.task]
    if options.data:
        data = Dataset.load(options.data, env_id)
    else:
        logs = (
            Dataset.collect(env_id, Controller(env_id, n), 2000, 10 * options.seed + i)
            for i, n in enumerate(noises)
        )
        data = Dataset.concatenate(logs)
    noises = [noises[round(index)] for index in np.linspace(0, len(noises) - 1, options.policies)]
    results = {"ours": []}
    if options.peer:
        results["FQE"] = run_peer(options.peer, data, env_id, noises, options.fqe_steps)
    truths = [true_return(Controller(env_id, noise), env_id) for noise in noises]
    table_head("Noise", "Truth", "95% interval", "Coverage", *results)
    for row, noise in enumerate(noises):
        began = time.process_time()
        ours = estimate_return(Controller(env_id, noise), data, GAMMA, deterministic=False, seed=options.seed)
        results["ours"].append([ours.value, time.process_time() - began])
        doubt = f"{ours.low:.1f} to {ours.high:.1f}", f"{ours.coverage:.2f}"
        table_row(noise, f"{truths[row]:.1f}", *doubt, *(f"{rows[row][0]:.1f}" for rows in results.values()))
    print()
    table_head("Method", "Spearman", "Mean absolute error", "CPU seconds a policy")
    for name, rows in results.items():
        values, seconds = np.transpose(rows)
        rank, error = spearmanr(values, truths).statistic, np.abs(values - truths).mean()
        table_row(name, f"{rank:.2f}", f"{error:.1f}", f"{seconds.mean():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["tables", *NOISE])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--policies", type=int, default=3, choices=range(2, 11))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--fqe-steps", type=int, default=5_000)
    parser.add_argument("--as-peer", type=float, nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.as_peer:
        print(
            json.dumps([fitted_q(options.data, options.task, n, options.fqe_steps) for n in options.as_peer])
        )
        return
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        tables(options.datasets, options.seed) if options.task == "tables" else control(options)


if __name__ == "__main__":
    main()
