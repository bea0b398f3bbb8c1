"""The dual solver that needs no gradient steps."""

from dualrl_plugins.interfaces.solver import DualProblem, DualSolver
from dualrl_plugins.solvers.table_problem import TableProblem
from dualrl_plugins.tabular.solve import solve


class Exact(DualSolver):
    """Solves the program on the data's empirical MDP, by `solve`. For tables only."""

    follows_flow = exact = True

    def step(self, problem: DualProblem) -> None:
        if not isinstance(problem, TableProblem):
            raise ValueError("The exact solver needs TabularPolicy.")
        problem.adopt(solve(**problem.program()))
