"""Optimism in the face of uncertainty, by hallucinated control."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from dualrl_agents.model_based.agent import ModelBasedAgent, ModelBasedOptions
from dualrl_plugins.core.checks import check_number
from dualrl_plugins.interfaces.simulator import Simulator, Step
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.mlp import MLP
from dualrl_plugins.nn.policies import NeuralPolicy
from dualrl_plugins.nn.replays import Snapshot
from dualrl_plugins.solvers.actor_critic import ActorCritic


@dataclass(frozen=True, kw_only=True)
class HUCRLOptions(ModelBasedOptions):
    beta: float = 1.0
    """How many epistemic standard deviations the policy may move each imagined next state by."""
    control_rate: float = 1e-3
    """The learning rate of that move, unless the agent is given a `learning_rate`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("beta", self.beta)
        check_number("control_rate", self.control_rate, open_low=True)


class Hallucinated(Simulator, Snapshot):
    """s' = the reference's s' + β·σ(s, a)·h(s), where h in [-1, 1] is the output of `control`."""

    def __init__(self, reference: Simulator, policy: NeuralPolicy, control: MLP, beta: float) -> None:
        self._reference, self._policy, self._control, self._beta = reference, policy, control, beta
        self.n_models, self.is_replayable = reference.n_models, reference.is_replayable

    def step(self, observations: Tensor, actions: Tensor, generator: torch.Generator | None) -> Step:
        step = self._reference.step(observations, actions, generator)
        if step.uncertainty is None:
            raise ValueError("HUCRL needs a model whose reference gives the uncertainty of each step.")
        controls = self._control.forward(self._policy.features(observations), allow_bfloat16=True).tanh()
        shifts = self._beta * step.uncertainty * controls.view(observations.shape)
        return step._replace(next_observations=step.next_observations + shifts)


class HUCRL(ModelBasedAgent):
    """Hallucinated upper-confidence RL (Curi, Berkenkamp and Krause, 2020).

    The policy is the best one for the most favourable model in the confidence set. Beside its action it
    has a second output, h, which picks that model. The settings are the fields of `HUCRLOptions`.
    """

    options_class = HUCRLOptions
    planner: ActorCritic

    def _setup_model(self) -> None:
        if not isinstance(self.observation_space, spaces.Box):
            raise ValueError(f"HUCRL needs Box observations and MlpPolicy, not {self.observation_space}.")
        super()._setup_model()
        if not all(hasattr(self.planner, name) for name in ("draw_starts", "state_values", "critic")):
            raise ValueError("HUCRL needs a solver with a critic, such as dyna, backprop or mpc.")
        policy = self.policy
        sizes = [policy.n_features, *policy.net_arch, spaces.flatdim(self.observation_space)]
        self.control = MLP(sizes, policy.activation, output_gain=0.1).to(self.device)
        self._adam = Adam(self.control.parameters())

    def hallucinated(self) -> Hallucinated:
        """The dynamics that the policy is optimised against. Offline there is nothing to hope for."""
        beta = self.options.beta if self.context.online else 0.0
        return Hallucinated(self.model.reference(optimistic=False), self.policy, self.control, beta)

    def _plan(self) -> None:
        dynamics = self.hallucinated()
        self.planner.referential_update(dynamics)
        for _ in range(self.context.period if self.context.online else 0):
            self._update_control(dynamics)

    def _update_control(self, dynamics: Hallucinated) -> None:
        """One step of h towards the next states that the critic values most."""
        planner = self.planner
        observations = planner.draw_starts(dynamics, self.batch_size)
        with torch.no_grad():
            actions = self.policy.actor(self.policy.features(observations)).sample(self.generator)
        reached = dynamics.step(observations, self.policy.actor.to_env(actions), None).next_observations
        values = planner.state_values(self.policy.features(reached))
        self._adam.descend(
            values.mean() / -planner.critic.scale, self.context.rate(self.options.control_rate)
        )

    def _state(self) -> dict[str, Any]:
        return super()._state() | {
            "control": dict(self.control.state_dict()),
            "adam": self._adam.state_dict(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.control.load_state_dict(state["control"])
        self._adam.load_state_dict(state["adam"])
        super()._restore(state)
