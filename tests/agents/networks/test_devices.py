"""The meta device holds no data, so it refuses a tensor that is read back or left on the processor."""

import copy

import gymnasium as gym
import pytest
import torch

from dualrl_plugins import Dataset, get
from dualrl_plugins.solvers.batches import map_batch


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("name", ["dual-v", "dual-q", "il-q", "bc", "iql", "rebrac"])
def test_an_update_keeps_to_its_device(name, env):
    log = Dataset.collect(gym.make(env, max_episode_steps=20), n_steps=60, seed=0)
    learner = get("agent", name)("MlpPolicy", dataset=log, policy_kwargs={"net_arch": [8]}).learn(1).learner
    objective = copy.deepcopy(learner.objective)
    for tensor in (*objective.parameters(), *objective.buffers()):
        moved = tensor.detach().to("meta")
        is_weight = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(
            tensor, torch.nn.Parameter(moved, tensor.requires_grad) if is_weight else moved
        )
    batch = map_batch(lambda field: field.to("meta"), learner.batches.get(0))
    losses, statistics = objective.losses(batch, through_successors=True, train_policy=True)
    sum(loss.sum() for loss in losses).backward()
    with torch.no_grad():
        objective.after_step(statistics)
    assert objective.actor.net.layers[0].grad.is_meta and all(one.is_meta for one in statistics.values())
