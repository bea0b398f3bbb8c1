"""Returns of deep CDPO, its ablations and its baselines, by env step.

    python benchmarks/deep_learning.py OUT [--tasks NAME ...] [--methods NAME ...] [--seeds N] [--workers N]

Finished runs in OUT are skipped and interrupted ones go on, so the grid can be filled in piece by piece.
Budget for one seed of a model-based method on one core: half a minute on each pendulum, four minutes on
Pusher and six on HalfCheetah. The default grid takes about four core-hours.
"""

import argparse
from pathlib import Path

import numpy as np

from dualrl_plugins import sweep

SWING_UP = "dualrl/InvertedPendulumSwingUp-v0"
METRIC = "eval/mean_reward"


def task(env, timesteps, eval_every, eval_episodes, goal, seeds=5, **env_args):
    run = {"env": env, "env_args": env_args, "timesteps": timesteps}
    return run | {"eval_every": eval_every, "eval_episodes": eval_episodes}, goal, seeds


TASKS = {
    "pendulum": task("Pendulum-v1", 1400, 200, 20, goal=-200),
    "inverted": task("InvertedPendulum-v5", 1500, 250, 3, goal=950),
    "cartpole": task("CartPole-v1", 3000, 250, 5, goal=475),
    "swing-up": task(SWING_UP, 2400, 200, 5, goal=160),
    "sparse": task(SWING_UP, 4000, 500, 5, goal=100, sparse=True, action_cost=0.2),
    "pusher": task("Pusher-v5", 20_000, 2500, 20, goal=-30, seeds=3),
    "cheetah": task("HalfCheetah-v5", 15_000, 2500, 3, goal=4000, seeds=3),
}
METHODS = {
    "cdpo": {"agent": "cdpo"},
    "psrl": {"agent": "psrl"},
    "hucrl": {"agent": "hucrl"},
    "greedy": {"agent": "cdpo", "eta": 0, "reference": "least_squares"},
    "sac": {"agent": "sb3:sac"},
    "ppo": {"agent": "sb3:ppo"},
}
ABLATIONS = {
    "dyna": {"solver": "dyna"},
    "mpc": {"solver": "mpc", "eval_every": 1400, "eval_episodes": 10},  # each action is a search
    "least-squares": {"reference": "least_squares"},
    "referential-only": {"conservative": False},
    "conservative-only": {"referential": False},
    "eta-0.05": {"eta": 0.05},
    "unconstrained": {"eta": 100},
}
# Model-free baselines get more steps on the small tasks, so that their steps to the goal can be compared.
MODEL_FREE_STEPS = {"pendulum": 3200, "inverted": 3000, "swing-up": 4800}
MODEL_BASED_STEPS = {"pusher": 10_000, "cheetah": 10_000}  # for all but CDPO, to fit the budget


def config(task_name, method_name, seeds):
    run, _, usual_seeds = TASKS[task_name]
    method = METHODS.get(method_name) or {"agent": "cdpo"} | ABLATIONS[method_name]
    if method_name != "cdpo":
        steps = MODEL_FREE_STEPS if method["agent"].startswith("sb3:") else MODEL_BASED_STEPS
        run = run | {"timesteps": steps.get(task_name, run["timesteps"])}
    return run | method | {"seeds": seeds or usual_seeds}


def row(task_name, method_name, runs):
    """Each seed's figures. A dash is a goal not reached."""
    settings, goal, _ = TASKS[task_name]
    firsts, halfway, ends = [], [], []
    for run in runs:
        steps, returns = run.curve(METRIC)
        firsts.append(f"{steps[returns >= goal][0]:.0f}" if (returns >= goal).any() else "-")
        for column, step in ((halfway, settings["timesteps"] / 2), (ends, settings["timesteps"])):
            column.append(returns[steps <= step][-1] if (steps <= step).any() else np.nan)
    listed = [" ".join(f"{value:.{int(abs(goal) < 100)}f}" for value in column) for column in (halfway, ends)]
    cells = [task_name, method_name, " ".join(firsts), *listed, f"{np.mean(ends):.1f}"]
    return f"| {' | '.join(cells)} |".replace("nan", "-")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS | ABLATIONS)
    parser.add_argument("--seeds", type=int, help="how many, from 0")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    print(
        "| Task | Method | Steps to the goal | Return halfway | Return at the end | Mean |\n"
        + "|---" * 6
        + "|"
    )
    for name in arguments.tasks:
        usual = ["cdpo"] if name == "cartpole" else [*METHODS, *(ABLATIONS if name == "pendulum" else ())]
        for method in arguments.methods or usual:
            grid = config(name, method, arguments.seeds)
            results = sweep(grid, arguments.out, workers=arguments.workers, report=False)
            if results.failures:
                raise SystemExit(f"{name}, {method}: {results.failures[0].error}")
            print(row(name, method, results.runs), flush=True)


if __name__ == "__main__":
    main()
