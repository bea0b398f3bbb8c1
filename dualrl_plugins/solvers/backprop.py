"""Policy gradients by back-propagation through the model."""

import math
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.interfaces.simulator import Simulator
from dualrl_plugins.solvers.actor_critic import ActorCritic


@dataclass(eq=False)
class Backprop(ActorCritic):
    """Ascends the λ-return of a short rollout, differentiated through the model and the critic."""

    is_replayable = True
    updates_per_step: float = 1.5
    _: KW_ONLY
    batches_per_update: float = 1.5
    """The imagined steps in an update, in units of `batch_size`."""
    critic_steps: int = 2
    """In an update. They share its imagined steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("batches_per_update", self.batches_per_update, open_low=True)
        self.critic_steps = check_count("critic_steps", self.critic_steps)

    def setup(self) -> None:
        super().setup()
        if self.discrete:
            raise ValueError("The backprop solver cannot differentiate Discrete actions. Use dyna or mpc.")

    def _improve(self, dynamics: Simulator, count: int) -> None:
        size = math.ceil(self.batches_per_update * self.context.batch_size / self.n_steps)
        for _ in range(count):
            self.replays(self._update, dynamics, self.draw_starts(dynamics, size))

    def _update(self, dynamics: Simulator, starts: Tensor) -> None:
        rollout = self.imagine(dynamics, starts)
        if not (rollout.features.requires_grad or rollout.rewards.requires_grad):
            raise ValueError("The backprop solver needs a differentiable model. Use dyna or mpc.")
        returns = self._returns(rollout)
        self._actor_step(returns[0].mean() / -self.critic.scale, rollout.features[0].detach(), rollout.first)
        examples = self._examples(rollout, returns)
        for first in range(min(self.critic_steps, len(examples[0]))):
            self._critic_step(*(part[first :: self.critic_steps] for part in examples))
