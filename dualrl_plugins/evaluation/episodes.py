"""How good a policy is: from episodes, and exactly where the env has a model."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from tqdm import trange

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.core.environments import TRANSFORMS, make_env
from dualrl_plugins.core.spaces import SPACES, agree, check_spaces
from dualrl_plugins.data.fields import in_chunks
from dualrl_plugins.data.masks import takes_masks
from dualrl_plugins.data.time_limits import time_limit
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

    By default that is the env's time limit, or 10,000 steps where it has none. A model's own
    `VecNormalize` scales what it sees, and learns nothing from it. Returns are in the env's units. The
    env's `action_masks()` go to a model that takes them, and its recurrent state lasts for an episode.
    """
    if isinstance(env, str):
        env = make_env(env)
    if not isinstance(env, gym.Env):
        raise ValueError(f"evaluate takes one Gymnasium env or its id, not {env!r}.")
    check_fit(model, env)
    normaliser, masked = _normaliser(model), env.has_wrapper_attr("action_masks") and takes_masks(model)
    n_episodes, seed = check_count("episodes", n_episodes), check_count("seed", seed, least=0)
    limit = check_count("max_steps", (time_limit(env) or LONGEST_EPISODE) if max_steps is None else max_steps)
    discrete = isinstance(env.action_space, spaces.Discrete)
    returns, lengths, cut_short = np.zeros(n_episodes), np.zeros(n_episodes, int), 0
    for episode in trange(n_episodes, unit="episode", leave=False, disable=not progress_bar):
        observation, _ = env.reset(seed=None if episode else seed)
        total, length, ended, state = 0.0, 0, False, None
        while not ended and length < limit:
            seen = observation if normaliser is None else normaliser.normalize_obs(observation)
            masks = {"action_masks": np.ravel(env.get_wrapper_attr("action_masks")())} if masked else {}
            action, state = model.predict(seen, state, deterministic=deterministic, **masks)
            observation, reward, terminated, truncated, _ = env.step(action.item() if discrete else action)
            total, length, ended = total + float(reward), length + 1, terminated or truncated
        returns[episode], lengths[episode] = total, length
        cut_short += not ended
    return Evaluation(returns, lengths, cut_short)


def check_fit(model: Any, env: gym.Env) -> None:
    """Refuse an env whose spaces are not those that the model learned in, before any `VecNormalize`."""
    normaliser = _normaliser(model)
    if normaliser is not None and not agree(normaliser.observation_space, model.observation_space):
        raise ValueError(
            "This model learned behind VecNormalize and a wrapper that changes its observations, such as "
            "VecFrameStack. Run it in that VecEnv, with Stable-Baselines3's evaluate_policy."
        )
    check_spaces(model if normaliser is None else normaliser.venv, env)


def _normaliser(model: Any) -> Any:
    """The `VecNormalize` that a Stable-Baselines3 model's observations pass through, or None."""
    normaliser = getattr(model, "_vec_normalize_env", None)
    # An on-policy model keeps a raw observation only if it was given others, and its file holds that too.
    was_normalised = hasattr(model, "rollout_buffer") and model._last_original_obs is not None
    if normaliser is None and was_normalised:
        raise ValueError(
            "This model learned behind VecNormalize, whose statistics are not in its file. "
            "Load it with env=VecNormalize.load(path, venv)."
        )
    return normaliser if normaliser is not None and normaliser.norm_obs else None


def exact_model(env: gym.Env) -> TabularMDP | None:
    """The model of the states and actions that `env` shows, if it has one and no wrapper transforms it."""
    layer = env
    if env.has_wrapper_attr("action_masks"):  # the model has every action in every state
        return None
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


def exact_model_for(model: Any, env: gym.Env) -> TabularMDP | None:
    """The env's model, if the policy is a table over it: with no history, and not just a log's states."""
    whole = all(agree(getattr(model, name), getattr(env, name)) for name in SPACES)
    return exact_model(env) if whole and not getattr(model, "history", None) else None


def policy_table(model: Any, deterministic: bool = True) -> np.ndarray:
    """π(a|s) of a model with Discrete spaces, shape (S, A)."""
    if getattr(model, "history", None):
        raise ValueError("A policy with a history depends on more than the state, so it is no table.")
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
    if (mdp := exact_model_for(model, env)) is None:
        return {}
    value, optimum = exact_returns(model, mdp, deterministic)
    return {
        "Exact return": f"{value:.6g} (discounted by {model.gamma:g}, with no time limit)",
        "Optimum": f"{optimum:.6g}",
    }
