"""Returns of deep CDPO, its ablations and its baselines, by env step.

    python benchmarks/deep_learning.py OUT [--tasks NAME ...] [--methods NAME ...] [--seeds N] [--figure PNG]

Finished runs in OUT are skipped and interrupted ones go on, so the grid can be filled in piece by piece.
Budget for one seed of CDPO on one core: about a minute on each pendulum, and nine on Pusher and
HalfCheetah. There its model-based baselines get fewer steps. The default grid takes about seven core-hours.
"""

import argparse
from pathlib import Path

import numpy as np

from dualrl_plugins import sweep
from dualrl_plugins.plots.curves import curves_figure
from dualrl_plugins.plots.style import save_figure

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
    "cheetah": task("HalfCheetah-v5", 30_000, 2500, 3, goal=4000, seeds=3),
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
MODEL_BASED_STEPS = {"pusher": 10_000, "cheetah": 7500}  # for all but CDPO, to fit the budget


def config(task_name, method_name, seeds):
    run, _, usual_seeds = TASKS[task_name]
    method = METHODS.get(method_name) or {"agent": "cdpo"} | ABLATIONS[method_name]
    if method_name != "cdpo":
        steps = MODEL_FREE_STEPS if method["agent"].startswith("sb3:") else MODEL_BASED_STEPS
        run = run | {"timesteps": steps.get(task_name, run["timesteps"])}
    return run | method | {"seeds": seeds or usual_seeds}


def row(task_name, method_name, runs):
    """Each seed's figures. "On the way" is halfway, or where the model-based baselines stop."""
    settings, goal, _ = TASKS[task_name]
    midpoint = MODEL_BASED_STEPS.get(task_name, settings["timesteps"] / 2)
    firsts, halfway, ends, digits = [], [], [], int(abs(goal) < 100)
    for run in runs:
        steps, returns = run.curve(METRIC)
        firsts.append(f"{steps[returns >= goal][0]:.0f}" if (returns >= goal).any() else "-")
        halfway.append(np.append(np.nan, returns[steps <= midpoint])[-1])
        ends.append(returns[-1])
    cells = [task_name, method_name, f"{steps[-1]:.0f}", " ".join(firsts)]
    for column in (halfway, ends):
        cells.append(f"{np.mean(column):.{digits}f} ({' '.join(f'{value:.{digits}f}' for value in column)})")
    return f"| {' | '.join(cells)} |".replace("nan", "-")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS | ABLATIONS)
    parser.add_argument("--seeds", type=int, help="how many, from 0")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--figure", type=Path, help="where to draw the learning curves")
    arguments, curves = parser.parse_args(), {}
    print("| Task | Method | Steps | To the goal | Return on the way | At the end |")
    print("|---" * 6 + "|")
    for name in arguments.tasks:
        usual = ["cdpo"] if name == "cartpole" else [*METHODS, *(ABLATIONS if name == "pendulum" else ())]
        for method in arguments.methods or usual:
            grid = config(name, method, arguments.seeds)
            results = sweep(grid, arguments.out, workers=arguments.workers, report=False)
            if results.failures:
                raise SystemExit(f"{name}, {method}: {results.failures[0].error}")
            print(row(name, method, results.runs), flush=True)
            curves.setdefault(name, {})[method] = [run.curve(METRIC) for run in results.runs]
    if arguments.figure:
        save_figure(curves_figure(curves, "env steps", "return"), arguments.figure)


if __name__ == "__main__":
    main()
