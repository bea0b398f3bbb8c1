"""How good a policy is: from episodes, and exactly where the env has a model."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from tqdm import trange

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.core.environments import TRANSFORMS, make_env
from dualrl_plugins.data.conform import as_box, time_limit
from dualrl_plugins.data.fields import in_chunks
from dualrl_plugins.tabular.mdp import TabularMDP
from dualrl_plugins.tabular.solve import solve

LONGEST_EPISODE = 10_000  # for an env with no time limit


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return and length, and how many episodes had to be cut short."""

    returns: np.ndarray
    lengths: np.ndarray
    cut_short: int

    def metrics(self) -> dict[str, float]:
        return {
            "eval/mean_reward": float(self.returns.mean()),
            "eval/std_reward": float(self.returns.std()),
            "eval/mean_ep_length": float(self.lengths.mean()),
            "eval/episodes": len(self.returns),
            "eval/cut_short": self.cut_short,
        }

    def facts(self) -> dict[str, str]:
        returns, count = self.returns, len(self.returns)
        error = f" ± {returns.std(ddof=1) / count**0.5:.3g} (standard error)" if count > 1 else ""
        cut = f", of which {self.cut_short:,} were cut short at step {self.lengths.max():,}"
        return {
            "Episodes": f"{count:,}{cut if self.cut_short else ''}",
            "Mean return": f"{returns.mean():.6g}{error}",
            "Range": f"{returns.min():.6g} to {returns.max():.6g}",
            "Mean length": f"{self.lengths.mean():.6g}",
        }


def evaluate(
    model: Any,
    env: gym.Env | str,
    n_episodes: int = 10,
    *,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int | None = None,
    progress_bar: bool = False,
) -> Evaluation:
    """Run any Stable-Baselines3 model for `n_episodes`, each cut short after `max_steps`.

    By default that is the env's time limit, or 10,000 steps where it has none.
    """
    if isinstance(env, str):
        env = make_env(env)
    check_fit(model, env)
    n_episodes, seed = check_count("episodes", n_episodes), check_count("seed", seed, least=0)
    limit = check_count("max_steps", (time_limit(env) or LONGEST_EPISODE) if max_steps is None else max_steps)
    discrete = isinstance(env.action_space, spaces.Discrete)
    returns, lengths, cut_short = np.zeros(n_episodes), np.zeros(n_episodes, int), 0
    for episode in trange(n_episodes, unit="episode", leave=False, disable=not progress_bar):
        observation, _ = env.reset(seed=None if episode else seed)
        total, length, ended, state = 0.0, 0, False, None
        while not ended and length < limit:
            action, state = model.predict(observation, state, deterministic=deterministic)
            observation, reward, terminated, truncated, _ = env.step(action.item() if discrete else action)
            total, length, ended = total + float(reward), length + 1, terminated or truncated
        returns[episode], lengths[episode] = total, length
        cut_short += not ended
    return Evaluation(returns, lengths, cut_short)


def check_fit(model: Any, env: gym.Env) -> None:
    for name in ("observation_space", "action_space"):
        if not _fits(getattr(model, name), getattr(env, name)):
            raise ValueError(
                f"The env's {name} is {getattr(env, name)}, but the model's is {getattr(model, name)}."
            )


def _fits(ours: spaces.Space, theirs: spaces.Space) -> bool:
    """Whether two spaces agree but for image axes, or for dtypes and bounds, which may be inferred."""
    if isinstance(ours, spaces.Dict) and isinstance(theirs, spaces.Dict):
        return ours.keys() == theirs.keys() and all(_fits(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, spaces.Box) and isinstance(theirs, spaces.Box):
        return sorted(ours.shape) == sorted(theirs.shape)
    if type(ours) is type(theirs) and isinstance(ours, spaces.Discrete | spaces.MultiDiscrete):
        return np.array_equal(as_box(ours)[:2], as_box(theirs)[:2])
    return ours == theirs


def exact_model(env: gym.Env) -> TabularMDP | None:
    """The model of the states and actions that `env` shows, if it has one and no wrapper transforms it."""
    layer = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, TRANSFORMS):
            return None
        layer = layer.env
    try:
        mdp = TabularMDP.from_env(env)
    except ValueError:
        return None
    shown = env.observation_space, env.action_space
    return mdp if shown == tuple(map(spaces.Discrete, mdp.rewards.shape)) else None


def policy_table(model: Any, deterministic: bool = True) -> np.ndarray:
    """π(a|s) of a model with Discrete spaces, shape (S, A)."""
    states = np.arange(model.observation_space.n)
    if not deterministic:
        return in_chunks(model.action_probabilities, states)
    actions = in_chunks(lambda chunk: model.predict(chunk, deterministic=True)[0], states)
    return np.eye(model.action_space.n)[actions]


def exact_returns(model: Any, mdp: TabularMDP, deterministic: bool = True) -> tuple[float, float]:
    """The expected discounted returns of the model's policy and of the best one, with no time limit."""
    optimum = float(mdp.initial @ solve(mdp, model.gamma).values)
    return mdp.expected_return(policy_table(model, deterministic), model.gamma), optimum


def exact_facts(model: Any, env: gym.Env, deterministic: bool = True) -> dict[str, str]:
    """Nothing unless `env` has a model."""
    if (mdp := exact_model(env)) is None:
        return {}
    value, optimum = exact_returns(model, mdp, deterministic)
    return {
        "Exact return": f"{value:.6g} (discounted by {model.gamma:g}, with no time limit)",
        "Optimum": f"{optimum:.6g}",
    }
