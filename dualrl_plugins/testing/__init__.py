"""Checks for a plugin's parts, in the manner of Gymnasium's `check_env`.

Each takes a registered name, a class or an instance, and raises `CheckError` at the first fault.
"""

from dualrl_plugins.testing.agents import check_agent
from dualrl_plugins.testing.divergences import check_divergence
from dualrl_plugins.testing.faults import CheckError
from dualrl_plugins.testing.models import check_model
from dualrl_plugins.testing.objectives import check_objective
from dualrl_plugins.testing.solvers import check_solver

__all__ = ["CheckError", "check_agent", "check_divergence", "check_model", "check_objective", "check_solver"]
