"""Model-free updates on imagined data."""

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.interfaces.simulator import Simulator
from dualrl_plugins.solvers.actor_critic import ActorCritic

PASSES = 2  # over each rollout
TEMPERATURE = 0.1  # of a discrete policy, as a share of the usual gap between action values


class Dyna(ActorCritic):
    """Fits the critic to λ-returns of fresh rollouts, and moves the actor towards what the critic prefers."""

    def __init__(
        self,
        horizon: int | None = None,
        updates_per_step: float = 8.0,
        noise: float = 0.3,
        actor_every: int = 2,
    ) -> None:
        super().__init__(horizon, updates_per_step, noise)
        self.actor_every = check_count("actor_every", actor_every)

    def _improve(self, dynamics: Simulator, count: int) -> None:
        size, generator = self.context.batch_size, self.context.generator
        for done in range(count):
            if done % (PASSES * self.n_steps) == 0:
                with torch.no_grad():
                    rollout = self.imagine(dynamics, size)
                    examples = self._examples(rollout, self._returns(rollout))
            if done % self.n_steps == 0:
                order = torch.randperm(len(examples[0]), generator=generator, device=generator.device)
                batches = zip(*(part[order].split(size) for part in examples), strict=True)
            features, actions, targets, weights = next(batches)
            self._critic_step(features, actions, targets, weights)
            if (count - done - 1) % self.actor_every == 0:
                self._follow_critic(features, weights)

    def _follow_critic(self, features: Tensor, weights: Tensor) -> None:
        distribution = self.actor.forward(features, allow_bfloat16=True)
        if self.discrete:
            # Cross-entropy to a softened greedy policy. A policy gradient would die as π becomes sure.
            values = self.critic.q.every(features.unsqueeze(0), frozen=True)[0, 0]
            gaps = values - values.amax(1, keepdim=True)
            wanted = (gaps / (TEMPERATURE * -gaps.mean()).clamp(min=1e-12)).softmax(1)
            gains = (wanted * distribution.log_probabilities).sum(1)
        else:
            gains = self.critic.forward(features, distribution.sample(self.context.generator), frozen=True)
        self._actor_step(gains @ weights / -len(weights), features, distribution)
