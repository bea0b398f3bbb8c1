"""Runs an objective on networks: warms up, explores, and follows the learning-rate schedule."""

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Box

from dualrl_agents.networks.fallback import Fallback
from dualrl_agents.starting import copy_alike
from dualrl_plugins.core.schedules import Schedule
from dualrl_plugins.data.episodes import first_rows
from dualrl_plugins.data.fields import count_rows
from dualrl_plugins.data.replay import Replay, Transitions, as_tensors, map_leaves
from dualrl_plugins.interfaces.objective import Networks, Objective
from dualrl_plugins.objectives.budgets import Budgeted
from dualrl_plugins.objectives.tied import TiedToLog
from dualrl_plugins.solvers.batches import Batches, Favoured
from dualrl_plugins.solvers.graphs import Graphs
from dualrl_plugins.solvers.network_problem import NetworkProblem
from dualrl_plugins.solvers.scales import Scales

if TYPE_CHECKING:
    from dualrl_agents.networks.agent import LearnerAgent

MAX_STARTS = 4096
LIVE_SETTINGS = "exploration", "live_pace", "own_emphasis", "max_dip"
SOURCES = {"rewards": "rewards", "next_features": "next_observations", "costs": "costs"}  # in a Dataset


class NetworkLearner:
    def __init__(self, agent: LearnerAgent, objective: Objective, replay: Replay) -> None:
        self.agent, self.policy = agent, agent.policy
        options = agent.options
        gains = options.price_rate, options.price_gain
        self.objective = Budgeted(objective, options.budgets, *gains) if options.budgets else objective
        self.objective.setup(Networks(self.policy))
        self.objective.to(agent.device)
        required = self.objective.needs - self.objective.optional
        agent.require_fields([source for name, source in SOURCES.items() if name in required], replay.dataset)
        self.scales = Scales(self.policy, self.objective)
        self.batches = Batches(replay, self.policy, self.objective, self.scales, agent.batch_size)
        self.batches.seed = int(torch.randint(2**62, ()))
        self.problem = NetworkProblem(self.objective, self.batches, self.policy.extractor)
        if agent.options.cuda_graphs:
            self.problem.graphs = Graphs(self.problem)
        rate = agent.options.learning_rate
        if options.budgets:
            options.refuse("max_dip", because="under a budget, which may call for a lower return")
        if rate is not None:
            options.refuse("live_pace", because="with a learning_rate of your own")
        self._rate = None if rate is None else Schedule("learning_rate", rate)
        self._owed = 0.0  # updates
        self.knows_log = False
        self.fallback: Fallback | None = None
        self._held_until = 0  # the update from which the policy learns
        if agent.dataset is not None and "start_features" in self.objective.needs:
            self._take_starts(agent.dataset)

    def _take_starts(self, dataset: Any) -> None:
        starts = self.agent.start_observations()
        if starts is None and self.agent.options.budgets:
            raise ValueError(
                "A budget needs start states. Give the dataset initial_observations, or pass env."
            )
        self.batches.starts = None if starts is None else as_tensors(starts, self.agent.device)
        if dataset.action_masks is not None and dataset.initial_observations is None and dataset.n_episodes:
            firsts = first_rows(dataset.episode_ends)
            self.batches.start_masks = as_tensors(dataset.action_masks[firsts], self.agent.device)

    def start_from(self, source: Any) -> None:
        """`source` is the learner, if there is one, of the agent whose policy has been taken over."""
        self.knows_log, self.scales.keeps_scaling = True, True
        own = getattr(self.objective, "inner", self.objective)
        if isinstance(own, TiedToLog):
            alike = type(source) is type(self) is NetworkLearner and source.agent.gamma == self.agent.gamma
            if alike and copy_alike(source.objective, self.objective):
                self.agent.options.refuse("hold_steps", because="where the critics are taken over too")
                self.scales.load_state_dict(source.scales.state_dict() | {"keeps_scaling": True})
                return
            own.behaviour.load_state_dict(self.policy.actor.state_dict())
        self._held_until = self.agent.options.hold_steps

    # Online

    def explore(self, observations: Any) -> np.ndarray:
        """A new policy turns greedy early, and then never tries the actions that would correct its critic."""
        agent, (first, last) = self.agent, self.agent.options.random_share
        if self.knows_log:
            return self._with_fallback(observations, self._near_policy(observations))
        share = max(first * (5 * agent._current_progress_remaining - 4), last)
        if self.problem.updates and agent.rng.random() >= share:
            self.problem.verify()
            return self.policy.act(observations, agent.rng, agent._last_masks)
        return agent.random_actions()

    @property
    def _return_ranks_policies(self) -> bool:
        return not self.agent.options.budgets

    def _with_fallback(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        agent, options = self.agent, self.agent.options
        if options.max_dip is None or not self._return_ranks_policies:
            return actions
        self.fallback = fallback = self.fallback or Fallback(self.policy, options.max_dip)
        if len(fallback.plays) != len(actions):
            fallback.restart(len(actions))
        if fallback.plays.any():
            actions[fallback.plays] = fallback.policy.act(observations, None, agent._last_masks)[
                fallback.plays
            ]
        return actions

    def _near_policy(self, observations: Any) -> np.ndarray:
        """A budget is kept by the policy's random actions, not by its best ones."""
        agent, masks = self.agent, self.agent._last_masks
        share = 1.0 if agent.options.budgets else agent.options.exploration
        self.problem.verify()
        if not isinstance(agent.action_space, Box):
            return self.policy.act(observations, agent.rng if agent.rng.random() < share else None, masks)
        best, drawn = (self.policy.act(observations, rng) for rng in (None, agent.rng))
        return (best + share * (drawn - best)).clip(agent.action_space.low, agent.action_space.high)

    def observe(self, transitions: Transitions) -> None:
        if self.fallback is not None:
            self.fallback.observe(transitions)

    def observe_starts(self, observations: Any) -> None:
        if self.fallback is not None and count_rows(observations) == self.agent.n_envs:
            self.fallback.forget_unfinished()
        if "start_features" in self.objective.needs and self.batches.start_masks is None:
            new, old = as_tensors(observations, self.agent.device), self.batches.starts
            joined = new if old is None else map_leaves(lambda *rows: torch.cat(rows)[-MAX_STARTS:], old, new)
            self.batches.starts = joined

    # Updates

    def train(self) -> bool:
        agent, options = self.agent, self.agent.options
        if agent.online:
            if len(self.batches.replay) < max(options.learning_starts, 1):
                return False
            self._owed += agent.n_envs * (options.gradient_steps or 1) / (options.train_freq or 1)
        else:
            self._owed, self.knows_log, self.fallback = 1, True, None
        self.prepare()
        rate, policy_rate = self.learning_rates(agent._current_progress_remaining, self.problem.updates)
        self.objective.progress.learning_rate.fill_(rate)
        self.objective.progress.policy_rate.fill_(policy_rate)
        while self._owed >= 1:
            self._owed -= 1
            self.problem.update(agent.solver)
            agent._n_updates += 1
        return False

    def check_live_settings(self) -> None:
        if self.agent.online and not self.knows_log and self.agent.dataset is None:
            self.agent.options.refuse(*LIVE_SETTINGS, because="on an agent that has learned from no log")

    def prepare(self) -> None:
        if self.agent.online and not self.objective.progress.online and self.policy.actor.is_narrowed:
            warnings.warn(
                "The log used little of the actions' bounds, and the policy keeps to its range.", stacklevel=2
            )
        self.objective.progress.online = self.agent.online
        self.scales.fit(self.batches.replay)
        self.batches.favoured = self._favoured()
        self.problem.value_span = self.scales.value_span + self._given_weights() / self.scales.units.unit

    def _favoured(self) -> Favoured | None:
        """Or a long log would drown what the agent finds out for itself."""
        replay = self.batches.replay
        if not (self.knows_log and 0 < replay.n_offline < len(replay) < 2 * replay.n_offline):
            return None
        own = torch.arange(replay.n_offline, len(replay), device=self.agent.device)
        return Favoured(own, min(self.agent.options.own_emphasis * len(own) / len(replay), 0.5))

    def _given_weights(self) -> float:
        """How much a given α or λ can add to a return."""
        given = (getattr(self.objective.settings, name, None) or 0 for name in ("alpha", "entropy"))
        return sum(given) * self.scales.units.horizon

    def learning_rates(self, remaining: float, update: int) -> tuple[float, float]:
        """The networks' rate, and the policy's. Decay settles the final policy, which the user gets."""
        agent, held = self.agent, update < self._held_until
        if self._rate is not None:
            return self._rate(remaining), 0.0 if held else self._rate(remaining)
        first, final = self.objective.learning_rate, 0.0 if agent.online else self.objective.final_share
        if agent.online and self.knows_log and not held:  # the policy is in use, and must not jitter
            first *= agent.options.live_pace
        rate = first * math.sin(max(remaining - final, 0) / (1 - final) * math.pi / 2) ** 2
        own = max(rate, first / 2 * min(remaining / final, 1)) if final else rate
        return rate, 0.0 if held else own

    def finish(self) -> None:
        self.problem.check()
        self.objective.finish()
        if self.agent.online and self.fallback is not None and self.fallback.is_better:
            self.policy.load_state_dict(self.fallback.policy.state_dict())
            warnings.warn(
                f"The learning policy earned {self.fallback.shortfall:.0%} less than the one that went live, "
                "so the agent is back at that one. max_dip=None keeps what it learns.",
                stacklevel=2,
            )
            self.fallback.forget_trials()
        if 0 < self.problem.updates <= self._held_until and not self.agent.online:
            warnings.warn(
                f"The policy is still that of start_from: it is held for hold_steps={self._held_until:,}.",
                stacklevel=2,
            )

    def publish(self) -> None:
        self.problem.verify()

    # Results

    @torch.inference_mode()
    def values(self, observations: Any) -> np.ndarray:
        return self._in_reward_units(self.objective.values(self._features(observations), None))

    @torch.inference_mode()
    def action_values(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        taken = self.policy.actor.from_env(as_tensors(actions, self.agent.device))
        return self._in_reward_units(self.objective.action_values(self._features(observations), taken[None]))

    def _features(self, observations: Any) -> torch.Tensor:
        return self.policy.features(self.policy.tensors(observations))[None]

    def _in_reward_units(self, values: torch.Tensor) -> np.ndarray:
        return self.scales.units.zero + self.scales.units.unit * values[0].cpu().double().numpy()

    def metrics(self) -> dict[str, float]:
        metrics, statistics = self.problem.metrics(), self.problem.statistics
        if "value" in statistics:
            metrics["train/value"] = float(self._in_reward_units(statistics["value"].detach()).mean())
        if self.fallback is not None:
            metrics["rollout/shortfall"] = self.fallback.shortfall
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {
            "problem": self.problem.state_dict(),
            "units": self.scales.state_dict(),
            "seed": self.batches.seed,
            "owed": self._owed,
            "knows_log": self.knows_log,
            "held_until": self._held_until,
            "fallback": self.fallback and self.fallback.state_dict(),
            "starts": self.batches.starts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.problem.load_state_dict(state["problem"])
        self.scales.load_state_dict(state["units"])
        self.batches.seed, self._owed, self.knows_log = state["seed"], state["owed"], state["knows_log"]
        self._held_until, dataset = state["held_until"], self.agent.dataset
        max_dip, self.fallback = self.agent.options.max_dip, None
        if state.get("fallback") is not None and max_dip is not None:
            self.fallback = Fallback(self.policy, max_dip)
            self.fallback.load_state_dict(state["fallback"])
        if state["starts"] is not None and (dataset is None or dataset.start_observations() is None):
            self.batches.starts = map_leaves(lambda leaf: leaf.to(self.agent.device), state["starts"])
