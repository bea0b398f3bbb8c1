"""The steps that a new critic is fitted on."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces

from dualrl_agents.handover.critics import Steps
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import in_chunks
from dualrl_plugins.data.replay import Transitions, map_leaves

if TYPE_CHECKING:
    from dualrl_agents.base import Agent

MAX_ROWS, MAX_ELEMENTS, BLOCK = 50_000, 50_000_000, 500
PLAYED_STEPS = 10_000  # by an agent that has no steps with rewards
ACTION_TOLERANCE = 0.3  # of the half range: a logged action this far off still says much about the policy's
MISMATCH = 0.02  # what a logged discrete action counts for, if the policy would take another


def gather(agent: Agent, env: Any, play_steps: int | None, rng: np.random.Generator) -> Transitions:
    """The agent's steps that have rewards, and any that it plays in `env`. Of too many, runs at random."""
    known: list[Any] = [agent.dataset and Transitions.of(agent.dataset), agent.replay.collected()]
    needed = "actions", "rewards", "next_observations"
    known = [rows for rows in known if rows and all(getattr(rows, name) is not None for name in needed)]
    if play_steps or not known:
        if play_steps == 0:
            raise ValueError("A critic needs steps with rewards. Load with dataset=, or pass play_steps=.")
        played = Dataset.collect(env, agent, play_steps or PLAYED_STEPS, int(rng.integers(2**31)))
        known.append(Transitions.of(played.for_model(agent)))
    kept, most = [], min(MAX_ROWS, MAX_ELEMENTS // spaces.flatdim(agent.observation_space))
    for rows in known:
        index = np.arange(len(rows.actions))
        blocks = rng.permutation(index[-1] // BLOCK + 1)[: max(most // BLOCK // len(known), 2)]
        kept.append(rows.rows(np.isin(index // BLOCK, blocks)))
    return map_leaves(lambda *leaves: np.concatenate(leaves), *kept)


def as_steps(agent: Agent, rows: Transitions, gamma: float, features: Any) -> Steps:
    """`features` maps a NumPy batch of observations to the new critic's inputs."""
    now, ahead = (
        torch.as_tensor(in_chunks(features, seen)) for seen in (rows.observations, rows.next_observations)
    )
    chained = (now.roll(-1, 0) - ahead).abs().amax(1).lt(1e-4).numpy() & ~rows.truncations
    chained[-1] = False
    own = agent.predict(rows.observations, deterministic=True, action_masks=rows.action_masks)[0]
    offsets = (own - rows.actions).reshape(len(own), -1)
    if isinstance(agent.action_space, spaces.Box):
        tolerances = ACTION_TOLERANCE * agent.policy.actor.radius.cpu().numpy().clip(min=1e-30)
        agreement = np.exp(-np.square(offsets / tolerances).mean(axis=1) / 2).clip(min=1e-4)
    else:
        agreement = MISMATCH ** np.count_nonzero(offsets, axis=1)
    numbers = rows.rewards, gamma * ~rows.terminations, chained, agreement
    return Steps(now, ahead, *(torch.tensor(column, dtype=torch.float32) for column in numbers))
