"""The regularised `solve` beside CVXPY with Clarabel.

Usage: python benchmarks/solve_regularised.py [--alpha 0.01] [--large]
The peer's time is CVXPY's compilation plus Clarabel at its default 1e-8, which is looser than our gap.
"""

import argparse
import warnings

import cvxpy as cp
import numpy as np
import torch
from scipy import sparse
from solve_plain import chain, from_id, mountain_car, peak_gib, random_sparse, timed
from threadpoolctl import threadpool_limits

from dualrl_plugins import TabularMDP, solve

GAMMA = 0.99


def by_cvxpy(mdp: TabularMDP, divergence: str, alpha: float) -> cp.Problem:
    """The program in terms of the ratios d/d^O, on which Clarabel mostly does better than on d."""
    size = mdp.rewards.size
    ratios = cp.Variable(size, nonneg=divergence == "chi2")  # KL's domain already says so
    leaving = sparse.kron(sparse.eye_array(mdp.n_states), np.ones((1, mdp.n_actions)), format="csr")
    flow = (leaving - GAMMA * mdp.transitions.T) @ ratios == (1 - GAMMA) * size * mdp.initial
    penalty = cp.sum_squares(ratios - 1) if divergence == "chi2" else cp.sum(cp.kl_div(ratios, 1))
    problem = cp.Problem(cp.Maximize(mdp.rewards.ravel() @ ratios - alpha * penalty), [flow])
    problem.solve("CLARABEL", max_threads=1, accept_unknown=True)
    return problem


def compare(name: str, mdp: TabularMDP, divergence: str, alpha: float) -> None:
    ours, solution = timed(lambda: solve(mdp, GAMMA, divergence, alpha))
    peer, problem = timed(lambda: by_cvxpy(mdp, divergence, alpha))
    difference = abs(problem.solution.opt_val / mdp.rewards.size - solution.objective)
    print(
        f"| {name} | {mdp.n_states:,} | {divergence} | {ours:.3f} | {peer:.3f} "
        f"| {peer / ours:.1f}x "
        f"| {solution.gap:.0e} | {difference:.0e} ({problem.status}) |"
    )


def time_large(alpha: float) -> None:
    print("| MDP of 90,000 states | Divergence | solve (s) | Gap | Peak memory so far (GiB) |")
    print("|---|---|---|---|---|")
    for name, build in {"Chain": chain, "Random": random_sparse, "Mountain car": mountain_car}.items():
        mdp = build(90_000)
        for divergence in ("chi2", "kl"):
            took, solution = timed(lambda: solve(mdp, GAMMA, divergence, alpha))  # noqa: B023
            print(f"| {name} | {divergence} | {took:.1f} | {solution.gap:.0e} | {peak_gib():.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alpha", type=float, default=0.01)
    parser.add_argument("--large", action="store_true", help="time ours alone on 90,000 states (minutes)")
    arguments = parser.parse_args()
    solve(mountain_car(400), GAMMA, "kl")  # compiles on first use
    if arguments.large:
        return time_large(arguments.alpha)
    print("| MDP | States | Divergence | Ours (s) | CVXPY (s) | Speed-up | Gap | Difference |")
    print("|---|---|---|---|---|---|---|---|")
    problems = {
        "Mountain car": mountain_car(10_000),
        "Chain": chain(10_000),
        "Random": random_sparse(1500),
        "Taxi": from_id("Taxi-v4"),
    }
    for name, mdp in problems.items():
        for divergence in ("chi2", "kl"):
            compare(name, mdp, divergence, arguments.alpha)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Solution may be inaccurate")  # the table gives the status
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
