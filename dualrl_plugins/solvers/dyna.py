"""Model-free updates on imagined data."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.interfaces.simulator import Simulator
from dualrl_plugins.solvers.actor_critic import ActorCritic


@dataclass(eq=False)
class Dyna(ActorCritic):
    """Fits the critic to λ-returns of fresh rollouts, and moves the actor towards what the critic prefers."""

    is_replayable = True
    updates_per_step: float = 8.0
    actor_every: int = 2
    _: KW_ONLY
    passes: int = 2
    """Over each rollout."""
    temperature: float = 0.1
    """Of a discrete policy, as a share of the usual gap between action values."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.actor_every = check_count("actor_every", self.actor_every)
        self.passes = check_count("passes", self.passes)
        check_number("temperature", self.temperature, open_low=True)

    def _improve(self, dynamics: Simulator, count: int) -> None:
        size, generator = self.context.batch_size, self.context.generator
        for done in range(count):
            if done % (self.passes * self.n_steps) == 0:
                examples = self.replays(self._fresh_examples, dynamics, self.draw_starts(dynamics, size))
            if done % self.n_steps == 0:
                order = torch.randperm(len(examples[0]), generator=generator, device=generator.device)
                batches = zip(*(part[order].split(size) for part in examples), strict=True)
            features, actions, targets, weights = next(batches)
            self.replays(self._critic_step, features, actions, targets, weights)
            if (count - done - 1) % self.actor_every == 0:
                self.replays(self._follow_critic, features, weights)

    @torch.no_grad()
    def _fresh_examples(self, dynamics: Simulator, starts: Tensor) -> list[Tensor]:
        rollout = self.imagine(dynamics, starts)
        return self._examples(rollout, self._returns(rollout))

    def _follow_critic(self, features: Tensor, weights: Tensor) -> None:
        distribution = self.actor.forward(features, allow_bfloat16=True)
        if self.discrete:
            # Cross-entropy to a softened greedy policy. A policy gradient would die as π becomes sure.
            values = self.critic.q.every(features.unsqueeze(0), frozen=True)[0, 0]
            gaps = values - values.amax(1, keepdim=True)
            wanted = (gaps / (self.temperature * -gaps.mean()).clamp(min=1e-12)).softmax(1)
            gains = (wanted * distribution.log_probabilities).sum(1)
        else:
            gains = self.critic.forward(features, distribution.sample(self.context.generator), frozen=True)
        self._actor_step(-(gains * weights).mean(), features, distribution)
