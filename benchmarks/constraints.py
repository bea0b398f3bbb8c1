"""DualV within a budget on Pendulum-v1, where a step costs its squared torque as a share of the largest.

    python benchmarks/constraints.py OUT [--budgets 5 8 11] [--seeds 3] [--updates 20000]

Costs and returns are discounted totals over 1,000 episodes of the sampled policy. Finished runs in OUT are
skipped.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np

from dualrl_agents import DualV
from dualrl_plugins import Dataset, sweep

GAMMA, EPISODE = 0.99, 600  # long enough for the discount to have run out


def effort(actions):
    return (actions[:, 0] / 2) ** 2


def logged_data(steps=60_000):
    """A swing-up controller whose strength and noise change every 20 steps."""
    rng, style = np.random.default_rng(0), {"step": 0}

    def act(observation):
        if style["step"] % 20 == 0:
            style.update(strength=rng.uniform(0, 2), noise=rng.uniform(0.1, 1.2))
        style["step"] += 1
        cos, sin, speed = observation
        pumping = np.sign(speed * (15 * (1 - cos) - speed**2 / 2))
        torque = np.clip(-8 * sin - 2 * speed, -2, 2) if cos > 0.9 else style["strength"] * pumping
        return np.clip([torque + style["noise"] * rng.normal()], -2, 2).astype(np.float32)

    data = Dataset.collect("Pendulum-v1", act, steps)
    fields = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    return Dataset(**{name: getattr(data, name) for name in fields}, costs=effort(data.actions))


def measured(agent, episodes=1000):
    """The mean discounted return and cost. The pendulum is stepped here, so that all episodes go at once."""
    env = gym.make("Pendulum-v1").unwrapped
    rng, totals = np.random.default_rng(1), np.zeros(2)
    angle, speed = rng.uniform(-np.pi, np.pi, episodes), rng.uniform(-1, 1, episodes)
    for step in range(EPISODE):
        actions = agent.predict(np.stack([np.cos(angle), np.sin(angle), speed], 1).astype(np.float32))[0]
        torque, upright = actions[:, 0], (angle + np.pi) % (2 * np.pi) - np.pi
        rewards = -(upright**2 + 0.1 * speed**2 + 0.001 * torque**2)
        totals += GAMMA**step * np.array([rewards.mean(), effort(actions).mean()])
        speed = np.clip(
            speed + (1.5 * env.g * np.sin(angle) + 3 * torque) * env.dt, -env.max_speed, env.max_speed
        )
        angle = angle + speed * env.dt
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--budgets", type=float, nargs="+", default=[5, 8, 11])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=20_000)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if not (path := arguments.out / "pendulum.npz").exists():
        logged_data().save(path)
    config = {
        "agent": "dual-v",
        "env": "Pendulum-v1",
        "dataset": str(path),
        "gamma": GAMMA,
        "eval_episodes": 0,
        "timesteps": arguments.updates,
        "seeds": arguments.seeds,
        "grid": {"budget": arguments.budgets},
    }
    results = sweep(config, arguments.out, report=False)
    if results.failures:
        raise SystemExit(results.failures[0].error)
    print("| Budget | Seed | Cost | The critic's estimate | Return | Shadow price |\n" + "|---" * 6 + "|")
    for run in results.runs:
        agent = DualV.load(run.folder.model)
        earned, spent = measured(agent)
        cells = f"{spent:.1f} | {agent.expected_costs[0]:.1f} | {earned:.0f} | {agent.shadow_prices[0]:.1f}"
        print(f"| {agent.options.budget:g} | {run.seed} | {cells} |", flush=True)
