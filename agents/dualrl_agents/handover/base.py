"""What handing over to any algorithm takes: its features, the steps, and its replay buffer."""

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from dualrl_agents import environments
from dualrl_agents.handover.critics import RATE, fit_critic
from dualrl_agents.handover.layers import (
    activation_of,
    actor_layers,
    extractor_settings,
    linear_layers,
    with_action_range,
)
from dualrl_agents.handover.steps import as_steps, gather
from dualrl_plugins.data.fields import take
from dualrl_plugins.nn.tabular_policy import TabularPolicy

if TYPE_CHECKING:
    from dualrl_agents.base import Agent

MIN_AGREEMENT = 0.1


class Handover:
    """Builds the algorithm with the agent's features. A subclass copies the actor, and fits a critic."""

    def __init__(self, agent: Agent, algorithm: Any, env: Any, arguments: dict[str, Any]) -> None:
        self.agent, self.algorithm, self.rng = agent, algorithm, np.random.default_rng(agent.seed)
        self.layers, self.activation = actor_layers(agent.policy), activation_of(agent.policy)
        self.widths = [len(bias) for _, bias in self.layers[:-1]]
        keyed = isinstance(agent.observation_space, spaces.Dict)
        policy = algorithm.policy_aliases["MultiInputPolicy" if keyed else "MlpPolicy"]
        if isinstance(agent.action_space, spaces.Box):
            policy = with_action_range(policy, agent.policy.actor)
        defaults, network = self.settings()
        network |= extractor_settings(agent.policy) | {"activation_fn": type(self.activation)}
        given = arguments.pop("policy_kwargs", None) or {}
        fixed = given.keys() & {*network, "normalize_images"}
        if fixed := fixed | ({"use_sde"} if arguments.get("use_sde") else set()):
            raise ValueError(f"The agent's policy settles {', '.join(sorted(fixed))}. Leave that out.")
        accepted = inspect.signature(algorithm).parameters
        defaults = {
            name: value for name, value in (defaults | {"gamma": agent.gamma}).items() if name in accepted
        }
        self.model = algorithm(policy, env, policy_kwargs=network | given, **defaults | arguments)

    def run(self, play_steps: int | None, n_updates: int) -> Any:
        model = self.model
        self.rows = gather(self.agent, model.env, play_steps, self.rng)
        model.policy.cpu().set_training_mode(False)
        self.steps = as_steps(self.agent, self.rows, model.gamma, self.features)
        self.fit(n_updates)
        model.policy.to(model.device)
        if hasattr(model, "replay_buffer"):
            self.fill_buffer()
        return model

    def settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Defaults for the algorithm's arguments, and its `policy_kwargs`."""
        raise NotImplementedError

    def fit(self, n_updates: int) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def features(self, observations: Any) -> np.ndarray:
        policy = self.agent.policy
        if isinstance(policy, TabularPolicy):
            return (
                nn.functional.one_hot(torch.tensor(policy.index(observations)), policy.n_states)
                .float()
                .numpy()
            )
        return policy.features(policy.tensors(observations)).cpu().numpy()

    def fit_values(self, net: nn.Module, n_updates: int, known: Any = lambda _: 0) -> None:
        """Fit `net` + `known` to V. A logged step counts for as much as the policy would have taken it."""
        steps = self.steps
        weights = steps.agreement / steps.agreement.mean()

        def value(features: Tensor) -> Tensor:
            return net(features)[:, 0] + known(features)

        def loss(rows: Tensor, targets: Tensor) -> Tensor:
            return (weights[rows] * (value(steps.features[rows]) - targets).square()).mean()

        outputs = linear_layers(net)[-1:]
        fit_critic(
            steps,
            outputs,
            net.parameters(),
            loss,
            lambda rows: value(steps.next_features[rows]),
            n_updates,
            self.rng,
            RATE if len(linear_layers(net)) > 1 else 10 * RATE,  # one weight then carries each whole value
        )

    def fill_buffer(self) -> None:
        """Without the steps that it was fitted on, a critic would forget all but the latest states.

        Those where the policy would act otherwise are left out: learning on them is offline learning, with
        none of its safeguards.
        """
        model, rows = self.model, self.rows.rows(self.steps.agreement.numpy() > MIN_AGREEMENT)
        continuous = isinstance(model.action_space, spaces.Box)
        actions = model.policy.scale_action(rows.actions) if continuous else rows.actions
        seen, reached = (self.as_env_shows(each) for each in (rows.observations, rows.next_observations))
        for first in range(0, len(actions) - model.n_envs + 1, model.n_envs):
            at = slice(first, first + model.n_envs)
            ended, infos = rows.terminations[at], [dict[str, Any]()] * model.n_envs
            model.replay_buffer.add(
                take(seen, at), take(reached, at), actions[at], rows.rewards[at], ended, infos
            )

    def as_env_shows(self, observations: Any) -> Any:
        return environments.arranged(observations, self.model.observation_space)
