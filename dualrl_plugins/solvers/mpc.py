"""Model-predictive control: a search in the model before each action."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.interfaces.simulator import Simulator
from dualrl_plugins.nn.distributions import Categorical, Distribution, Gaussian
from dualrl_plugins.nn.replays import Replays
from dualrl_plugins.solvers.dyna import Dyna
from dualrl_plugins.solvers.trust_region import kl_bound, retreat


@dataclass(eq=False)
class Search:
    """A class of its own, so that these come first among `MPC`'s arguments."""

    lookahead: int = 5
    candidates: int = 64
    iterations: int = 4
    _: KW_ONLY
    first_spread: float = 0.6
    """Of the corrections that a search begins with."""
    candidates_per_elite: int = 8
    uniform_mix: float = 0.02
    """The probability that a discrete plan spreads over all actions, which keeps KL finite."""


@dataclass(eq=False)
class MPC(Dyna, Search):
    """The cross-entropy method over corrections to the actor's next `lookahead` actions.

    The actor and the critic are trained as by `Dyna`, and the critic values the state where a plan ends.
    q is the plan after searching the reference. π is the plan after searching on in the sampled models,
    pulled back until the bound on KL holds at this very state. The searches share the `iterations`.
    With `updates_per_step=0` there is no actor or critic to lean on, as in PETS.
    """

    acts_with_model = is_replayable = True
    updates_per_step: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lookahead = check_count("lookahead", self.lookahead)
        self.candidates_per_elite = check_count("candidates_per_elite", self.candidates_per_elite)
        self.candidates = check_count("candidates", self.candidates, least=2 * self.candidates_per_elite)
        self.iterations = check_count("iterations", self.iterations, least=2)
        check_number("first_spread", self.first_spread, open_low=True)
        check_number("uniform_mix", self.uniform_mix, 0, 1, open_low=True)

    def setup(self) -> None:
        super().setup()
        self._reference: Simulator | None = None
        self._eta, self._searches = 0.0, Replays()

    def referential_update(self, dynamics: Any) -> None:
        super().referential_update(dynamics)
        self._reference, self._eta = dynamics, 0.0

    def conservative_update(self, samples: Any, reference: Any, eta: float) -> None:
        super().conservative_update(samples, reference, eta)
        self._samples, self._eta = samples, eta

    @torch.inference_mode()
    def act(self, observations: Any, rng: np.random.Generator | None) -> np.ndarray:
        self._averaging.resume()
        generator, actions = torch.Generator(self.policy.device), []
        for observation in self.policy.tensors(observations):
            # A fixed seed makes the best action a function of the observation alone.
            generator.manual_seed(0 if rng is None else int(rng.integers(2**62)))
            plan = self.plans(observation, generator)[1]
            actions.append(plan.mode() if rng is None else plan.sample(generator))
        return self.actor.to_env(torch.cat(actions)).cpu().numpy()

    @torch.inference_mode()
    def plans(self, observation: Tensor, generator: torch.Generator) -> tuple[Distribution, Distribution]:
        """q and π at one observation."""
        mean = torch.zeros(self.lookahead, self.actor.size, device=observation.device)
        search = mean, torch.full_like(mean, self.first_spread)
        left = self.iterations
        if self._reference is None:
            anchor = self._expected(observation[None])
        else:
            left = left // 2 if self._eta else 0
            for _ in range(self.iterations - left):
                search, anchor = self._refine(self._reference, observation, search, generator)
        q = policy = self._distribution(anchor)
        if not self._eta:
            return q, policy
        search = search[0], search[1].clamp(min=self.noise)  # wide enough to reach the bound
        for _ in range(left):
            search, wanted = self._refine(self._samples, observation, search, generator)

        def move(share: float) -> float:
            nonlocal policy
            policy = self._distribution(anchor.lerp(wanted, share))
            return float(policy.kl(q))

        retreat(move, kl_bound(self._eta))
        return q, policy

    def _refine(
        self,
        dynamics: Simulator,
        observation: Tensor,
        search: tuple[Tensor, Tensor],
        generator: torch.Generator,
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """One iteration: the elites' mean and spread, and their mean first action (one-hot if discrete)."""
        mean, spread = search
        draws = torch.randn(self.candidates, *mean.shape, generator=generator, device=mean.device)
        draws[0] = 0
        corrections = torch.addcmul(mean, draws, spread)
        self._set_up(self._searches, dynamics, self.context.n_observed)
        returns, firsts = self._searches(
            self._score, dynamics, observation, corrections.repeat(dynamics.n_models, 1, 1)
        )
        elites = (
            returns.view(-1, self.candidates)
            .mean(0)
            .topk(self.candidates // self.candidates_per_elite)
            .indices
        )
        firsts = functional.one_hot(firsts, self.actor.size).float() if self.discrete else firsts
        spread, mean = torch.std_mean(corrections[elites], dim=0)
        return (mean, spread), firsts[elites].mean(0, keepdim=True)

    @torch.no_grad()
    def _score(self, dynamics: Simulator, observation: Tensor, corrections: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's return and first action. Steps are expected ones, since noise would blur the ranking."""
        observations = observation.expand(len(corrections), *observation.shape)
        steps = []
        for correction in corrections.transpose(0, 1).contiguous():
            corrected = correction + self._expected(observations) if self.updates_per_step else correction
            actions = corrected.argmax(1) if self.discrete else corrected.clamp(-1, 1)
            observations, rewards, ended, _ = dynamics.step(observations, self.actor.to_env(actions), None)
            steps.append((actions, rewards, ended))
        actions, rewards, ended = map(torch.stack, zip(*steps, strict=True))
        rewards = rewards - self._end_cost * ended
        discounts = (self.context.gamma * (1 - ended.float())).cumprod(0)
        returns = rewards[0] + (discounts[:-1] * rewards[1:]).sum(0)
        if self.updates_per_step:
            returns = returns + discounts[-1] * self.state_values(self.policy.features(observations))
        return returns, actions[0]

    def _expected(self, observations: Tensor) -> Tensor:
        """The actor's mean action, which for discrete ones is their probabilities."""
        outputs = self.actor.net.forward(self.policy.features(observations), allow_bfloat16=True)
        return outputs.softmax(1) if self.discrete else outputs.tanh()

    def _distribution(self, mean: Tensor) -> Distribution:
        if self.discrete:
            return Categorical((mean * (1 - self.uniform_mix) + self.uniform_mix / self.actor.size).log())
        return Gaussian(mean.clamp(-1 + 1e-6, 1 - 1e-6).atanh(), self.actor.log_std)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"eta": self._eta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._eta = state["eta"]
