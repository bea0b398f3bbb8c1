"""The agent around an objective."""

import copy
import dataclasses
import functools
import math
from abc import ABCMeta
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dualrl_agents.base import Agent
from dualrl_agents.networks import stacking
from dualrl_agents.networks.learner import LIVE_SETTINGS, NetworkLearner
from dualrl_agents.options import Options
from dualrl_plugins.core import registry
from dualrl_plugins.core.checks import check_number
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.episodes import ONE_STEP
from dualrl_plugins.data.replay import Transitions, map_leaves
from dualrl_plugins.interfaces.objective import Objective, Progress
from dualrl_plugins.interfaces.solver import DualSolver
from dualrl_plugins.nn.tabular_policy import TabularPolicy

MAX_STACKED_BYTES = 2**30  # of data, as each run holds its own


@dataclass(frozen=True, kw_only=True)
class LearnerOptions(Options):
    allows_undiscounted = True

    solver: str | DualSolver = "auto"
    """A registered name or an instance. "auto" is `exact` for tables, else `semi_gradient`."""
    budget: float | Sequence[float] | None = None
    """The most that the expected discounted total of each of the data's costs may be."""
    price_rate: float = 0.0015
    price_gain: float = 0.5
    """The integral and proportional gains on a price's logarithm, per unit of relative excess."""
    random_share: tuple[float, float] = (0.5, 0.02)
    """The share of random actions at first, and after a fifth of the run, for networks that know no log."""
    exploration: float = 0.3
    """The share of its policy's randomness that a network which knows a log explores with."""
    max_dip: float | None = 0.05
    """The share of the return that trying the learning policy may cost. None always plays that policy."""
    live_pace: float = 0.1
    """The share of its default learning rate at which it goes on online."""
    own_emphasis: float = 4.0
    """How many times as often as the log's rows it draws its own, up to half of a batch."""
    learning_starts: int = 200
    """Online, how many transitions networks wait for."""
    train_freq: int | None = None
    gradient_steps: int | None = None
    """Online, networks make `gradient_steps` updates for each `train_freq` env steps."""
    cuda_graphs: bool = False
    """Whether a GPU replays recorded updates, which saves launching each kernel."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("price_rate", self.price_rate, open_low=True)
        check_number("price_gain", self.price_gain)
        if np.shape(self.random_share) != (2,):
            raise ValueError(f"random_share must be a first and a last share, not {self.random_share!r}.")
        shares = tuple(check_number("random_share", share, 0, 1) for share in self.random_share)
        object.__setattr__(self, "random_share", shares)
        check_number("exploration", self.exploration, 0, 1)
        if self.max_dip is not None:
            check_number("max_dip", self.max_dip, 0, 1, open_low=True)
        check_number("live_pace", self.live_pace, open_low=True)
        check_number("own_emphasis", self.own_emphasis, 1)
        self.check_counts("learning_starts", least=0)
        self.check_choice("cuda_graphs", False, True)
        self.check_counts("train_freq", "gradient_steps")

    @property
    def budgets(self) -> tuple[float, ...]:
        given = () if self.budget is None else np.atleast_1d(self.budget).tolist()
        return tuple(check_number("budget", budget, -math.inf, open_low=True) for budget in given)


class LearnerAgent(Agent):
    """Has `solver` optimise an objective, through a `learner` for tables or for networks."""

    options_class: ClassVar[type[Options]] = LearnerOptions
    learner: Any

    def _policy_defaults(self) -> dict[str, Any]:
        return {"net_arch": [128, 128]}

    def _setup_model(self) -> None:
        tabular, solver = isinstance(self.policy, TabularPolicy), self.options.solver
        if solver == "auto":
            solver = "exact" if tabular else "semi_gradient"
        # A copy, since the user's instance may go to other agents too.
        self.solver = copy.deepcopy(registry.resolve("solver", solver, DualSolver))  # type: ignore[type-abstract]
        if self.solver.exact and not tabular:
            raise ValueError('solver="exact" needs TabularPolicy. Use "semi_gradient" with networks.')
        self._check_cost_count(None if self.dataset is None else self.dataset.costs)
        if self.device.type != "cuda" or self.policy.extractor is not None or not self.solver.capturable:
            self.options.refuse("cuda_graphs", because="off a GPU, with an extractor, or with this solver")
        if tabular or not self.options.budgets:
            self.options.refuse("price_rate", "price_gain", because="without a budget on networks")
        self.learner = self._make_learner(tabular)
        if not tabular:
            self.settle(policy_kwargs=self.policy_kwargs | {"net_arch": self.policy.net_arch})

    def _check_cost_count(self, costs: np.ndarray | None) -> None:
        budgets = self.options.budgets
        if budgets and costs is not None and costs[0].size != len(budgets):
            raise ValueError(f"There are {len(budgets)} budgets for {costs[0].size} costs.")

    def _make_learner(self, tabular: bool) -> Any:
        raise NotImplementedError

    def settle(self, **resolved: Any) -> None:
        """Record what defaults came to, so that logs show it and model files outlast a change of default."""
        self.options = dataclasses.replace(self.options, **resolved)

    def new_progress(self) -> Progress:
        return Progress(float(self.gamma), self.online, self.solver.follows_flow)

    def require_fields(self, fields: Sequence[str], dataset: Dataset | None) -> None:
        for field in fields if dataset is not None else ():
            if getattr(dataset, field) is None:
                hint = f" {ONE_STEP}" * (field == "next_observations")
                raise ValueError(f"{type(self).__name__} needs a dataset with {field} here.{hint}")

    @property
    def shadow_prices(self) -> np.ndarray:
        """The return that one more unit of each budget would gain."""
        return self._per_budget("shadow_prices")

    @property
    def expected_costs(self) -> np.ndarray:
        """The discounted total of each budgeted cost, as the data predicts it."""
        return self._per_budget("expected_costs")

    def _per_budget(self, name: str) -> np.ndarray:
        return np.ravel(getattr(self._solved, name).tolist() if self.options.budgets else [])

    @property
    def _solved(self) -> Any:
        """What holds α, costs and prices."""
        return self.learner.objective if isinstance(self.learner, NetworkLearner) else self.learner.problem

    # What a sweep needs to stack runs

    @property
    def max_stacked(self) -> int:
        """How many like runs are worth stacking, which is 1 where taking turns is as fast."""
        try:
            stacking.check_stackable(self)
        except ValueError:
            return 1
        problem, rows = self.learner.problem, [data for data in self._datasets().values() if data]
        weights = list(problem.modules.parameters())
        if type(self)._train is not LearnerAgent._train or any(weight.dim() < 2 for weight in weights):
            return 1  # a stack would skip a subclass's own step, and cannot hold an extractor
        if stacking.takes_turns(self):
            return 1
        sizes = [0]
        for data in rows:
            map_leaves(lambda leaf: sizes.append(leaf.nbytes), Transitions.of(data))
        return max(MAX_STACKED_BYTES // max(sum(sizes), 1), 1)

    def stack_key(self) -> Any:
        """What agents must share to be stacked."""
        self.learner.prepare()
        return stacking.shape_of(self)

    def stack_with(self, others: Sequence[LearnerAgent], total_timesteps: int) -> stacking.Stack:
        for agent in (agents := [self, *others]):
            agent._setup_learn(0, None, False)
        return stacking.Stack(agents, total_timesteps)

    def finish_stacked(self) -> None:
        self._finish()

    # Hooks

    def _setup_learn(self, *arguments: Any) -> Any:
        if isinstance(self.learner, NetworkLearner):
            self.learner.check_live_settings()
        return super()._setup_learn(*arguments)

    def _start_from(self, source: Agent) -> None:
        self.learner.start_from(getattr(source, "learner", None))

    def _explore(self, observations: Any) -> np.ndarray:
        return self.learner.explore(observations)

    def _observe(self, transitions: Transitions) -> None:
        if self.options.budgets and transitions.costs is None:
            raise ValueError('A budget needs the env to give each step\'s cost as info["cost"].')
        self._check_cost_count(transitions.costs)
        super()._observe(transitions)
        self.learner.observe(transitions)

    def _observe_starts(self, observations: Any) -> None:
        self.learner.observe_starts(observations)

    def _train(self) -> bool:
        return self.learner.train()

    def _publish(self) -> None:
        self.learner.publish()

    def _finish(self) -> None:
        self.learner.finish()

    def _values(self, observations: Any) -> np.ndarray:
        return self.learner.values(observations)

    def _action_values(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        return self.learner.action_values(observations, actions)

    def _metrics(self) -> dict[str, float]:
        return self.learner.metrics()

    def _state(self) -> dict[str, Any]:
        carried = self.solver.state_dict()
        return self.learner.state_dict() | ({self._solver_key: carried} if carried else {})

    @property
    def _solver_key(self) -> str:
        """Named by class, since `load` can swap the solver for one that the saved state does not fit."""
        return f"solver {type(self.solver).__name__}"

    def _restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        if self._solver_key in state:
            self.solver.load_state_dict(state[self._solver_key])


class ObjectiveAgent(LearnerAgent):
    """Learns `objective_class`, whose settings are among its own."""

    objective_class: ClassVar[type[Objective]]
    policy_aliases: ClassVar = {
        name: cls for name, cls in Agent.policy_aliases.items() if cls is not TabularPolicy
    }

    @staticmethod
    def hosting(objective: type[Objective]) -> type[ObjectiveAgent]:
        """`agent_for`, for the host, which reaches agents only through the registry."""
        return agent_for(objective)

    def _make_learner(self, tabular: bool) -> NetworkLearner:
        cls, name = self.objective_class, type(self).__name__
        if tabular:
            raise ValueError(f"{name} learns networks. Use MlpPolicy, which reads Discrete observations too.")
        if not cls.has_successor_loss:
            self.options.refuse("solver", because=f"on {name}, which has no gradient through V(s')")
        objective = cls(_own_settings(cls, self.options), self.policy.actor, self.new_progress())
        self.options.refuse(*objective.idle_settings(), because=f"on {name} with these actions and settings")
        learner = NetworkLearner(self, objective, self.replay)
        if "rewards" not in objective.needs:
            online = "random_share", "train_freq", "gradient_steps", *LIVE_SETTINGS
            self.options.refuse(*online, because=f"on {name}, which cannot learn online")
        return learner

    def _setup_learn(self, *arguments: Any) -> Any:
        if self.online and "rewards" not in self.learner.objective.needs:
            raise ValueError(f"{type(self).__name__} reads no rewards, so online it would only copy itself.")
        return super()._setup_learn(*arguments)


def _own_settings(objective: type[Objective], options: Options) -> Any:
    fields = dataclasses.fields(objective.Settings)
    return objective.Settings(**{field.name: getattr(options, field.name) for field in fields})


@functools.cache
def agent_for(objective: type[Objective]) -> type[ObjectiveAgent]:
    """The agent class that learns `objective`, with the same name."""
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise TypeError(f"An objective must be a subclass of Objective, unlike {objective!r}.")

    @dataclass(frozen=True, kw_only=True)
    class Joined(LearnerOptions, objective.Settings):  # type: ignore[name-defined]
        def __post_init__(self) -> None:
            LearnerOptions.__post_init__(self)
            _own_settings(objective, self)

    members = {"objective_class": objective, "options_class": Joined, "__doc__": objective.__doc__}
    return ABCMeta(objective.__name__, (ObjectiveAgent,), members | {"__module__": "dualrl_agents"})  # type: ignore[return-value]
