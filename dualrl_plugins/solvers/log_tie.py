"""Holds a planner near the log's policy, since a model has no evidence of what the log never tried."""

import copy
from functools import cached_property

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from dualrl_plugins.core.strays import reward_range
from dualrl_plugins.interfaces.model import Context
from dualrl_plugins.nn.adam import Adam
from dualrl_plugins.nn.distributions import Distribution, Gaussian
from dualrl_plugins.nn.multiplier import Multiplier
from dualrl_plugins.solvers.actor_critic_settings import ActorCriticSettings
from dualrl_plugins.solvers.episodes import Episodes

CLONING_RATE, MEASURED_ROWS = 2e-3, 4096


class LogTie(nn.Module):
    """Keeps KL(π ‖ μ) under a bound, for a μ that starts as the policy, and may then clone the log."""

    bound: Tensor

    def __init__(self, context: Context, settings: ActorCriticSettings) -> None:
        super().__init__()
        self._context, self._settings = context, settings
        self.clone = copy.deepcopy(context.policy.actor).requires_grad_(False)
        self.multiplier = Multiplier(1.0, (settings.min_multiplier, settings.max_multiplier), ())
        self.register_buffer("bound", torch.zeros(()))

    def clone_log(self) -> None:
        """Fit μ to the log, and start the policy from it."""
        context, clone = self._context, self.clone
        count = min(len(context.replay) // 4, self._settings.max_cloning_updates)
        adam = Adam(clone.net.requires_grad_(True).parameters())
        for done in range(count):
            policy, actions = self._draw(context.batch_size)
            adam.descend(policy.distance(actions).mean(), CLONING_RATE * (1 - done / count))
        context.policy.actor.load_state_dict(clone.requires_grad_(False).state_dict())

    def measure(self, reach: float) -> None:
        """The bound is the log's own randomness, times the odds that an action is left to chance.

        A log of random actions shows what each does, and bounds nothing. A controller's shows only its own.
        """
        policy, actions = self._draw(MEASURED_ROWS)
        left = policy.distance(actions).mean()
        if isinstance(policy, Gaussian):
            whole, unit = actions.var(0).sum(), 2 * (2 * policy.log_std).exp().mean()
        else:
            whole, unit = torch.special.entr(actions.bincount() / len(actions)).sum(), torch.ones_like(left)
        odds = left / (whole - left).clamp(min=1e-6)
        self.bound.copy_((reach * odds * left / unit).clamp(min=1e-6))

    def penalty(self, features: Tensor, policy: Distribution) -> Tensor:
        """Each call also moves the penalty's weight towards the one that meets the bound."""
        divergence = policy.kl(self.clone.forward(features, allow_bfloat16=True)).mean()
        penalty = self.multiplier.value * divergence
        self.multiplier.ascend(divergence / self.bound - 1, self._settings.multiplier_rate)
        return penalty

    def draw_slots(self, size: int) -> Tensor:
        """Rows of the log, of which those of better episodes are likelier."""
        generator = self._context.generator
        marks = torch.rand(size, generator=generator, device=generator.device, dtype=torch.float64)
        return torch.searchsorted(self._bounds, marks)

    @cached_property
    def _bounds(self) -> Tensor:
        """Between the rows' shares of [0, 1]. Only a Gaussian averages good actions with bad."""
        replay, policy = self._context.replay, self._context.policy
        share = self._settings.reference_share if isinstance(policy.action_space, Box) else 1.0
        episodes = Episodes(replay, policy.device, share, reward_range(replay.data.rewards.cpu().numpy()))
        return episodes.weights(torch.arange(len(replay), device=policy.device)).double().cumsum(0)[
            :-1
        ] / len(replay)

    def _draw(self, size: int) -> tuple[Distribution, Tensor]:
        context = self._context
        rows = context.replay.take(self.draw_slots(size))
        return self.clone(context.policy.features(rows.observations)), self.clone.from_env(rows.actions)
