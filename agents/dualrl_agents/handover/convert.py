"""`Agent.to_sb3`: an algorithm of Stable-Baselines3 that starts where the agent stands."""

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from dualrl_agents import environments
from dualrl_agents.handover.algorithms import ToActorCritic, ToDQN, ToTwinCritics
from dualrl_agents.handover.base import Handover
from dualrl_plugins.core.environments import as_env
from dualrl_plugins.core.spaces import agree, check_spaces, is_finite
from dualrl_plugins.nn.tabular_policy import TabularPolicy

if TYPE_CHECKING:
    from dualrl_agents.base import Agent


def to_sb3(
    agent: Agent,
    algorithm: Any,
    env: Any,
    play_steps: int | None,
    critic_updates: int,
    arguments: dict[str, Any],
) -> Any:
    kinds = {OnPolicyAlgorithm: ToActorCritic, DQN: ToDQN, SAC: ToTwinCritics, TD3: ToTwinCritics}
    kind = next((kinds[base] for base in getattr(algorithm, "__mro__", ()) if base in kinds), None)
    if kind is None or "MlpPolicy" not in algorithm.policy_aliases:
        raise ValueError(
            f"to_sb3 takes the class PPO, MaskablePPO, A2C, SAC, TD3, DDPG or DQN, not {algorithm!r}."
        )
    env = as_env(env)
    _check(agent, algorithm, kind, environments.as_vec_env(env))
    return kind(agent, algorithm, env, arguments).run(play_steps, critic_updates)


def _check(agent: Agent, algorithm: Any, kind: type[Handover], env: Any) -> None:
    check_spaces(agent, env)
    seen, actions, name = agent.observation_space, env.action_space, algorithm.__name__
    continuous, maskable = (
        isinstance(actions, spaces.Box),
        "action_masks" in inspect.signature(algorithm.predict).parameters,
    )
    suits = {ToDQN: isinstance(actions, spaces.Discrete), ToTwinCritics: continuous}.get(
        kind, not (maskable and continuous)
    )
    if not suits:
        raise ValueError(f"{name} cannot take the actions {actions}. Use PPO.")
    if not continuous and (np.any(actions.start) or not agree(agent.action_space, actions)):
        raise ValueError(
            f"{name} needs an agent with just the env's actions, from 0 on, not {agent.action_space}."
        )
    if agent.use_masking and env.has_attr("action_masks") and not maskable:
        raise ValueError(
            f"{name} would take actions that the env's masks bar. Use sb3-contrib's MaskablePPO."
        )
    if is_finite(seen) and not agree(seen, env.observation_space):
        raise ValueError(
            f"The agent has only its log's states, {seen}. Train it with both env= and dataset=."
        )
    if agent.history:
        raise ValueError(f"{name} keeps no history, so it cannot act as an agent with history= does.")
    if isinstance(seen, spaces.Tuple) or (isinstance(agent.policy, TabularPolicy) and seen.shape):
        raise ValueError(f"{name} cannot read {seen} as the agent does. Make it one Discrete space or a Box.")
