"""The plain program, by policy iteration with as little evaluation as the MDP needs."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from dualrl_plugins.tabular.endings import NEARLY_ONE, check_ending, made_to_end
from dualrl_plugins.tabular.linalg.linear import ROUNDOFF, SMALL, discounted_sum, policy_chain


class Optimum(NamedTuple):
    values: np.ndarray
    policy: np.ndarray  # (S, A), deterministic
    error: float  # `values` is within this of both V* and the policy's own values


def optimise(transitions: sparse.csr_array, rewards: np.ndarray, gamma: float, *, ends: bool) -> Optimum:
    """Maximise the return from every state. A reward of -inf forbids its action.

    `ends` says whether some row of `transitions` sums to less than 1. Three methods are tried in
    order of cost, and each gives up when the MDP does not suit it. At γ = 1 every policy must end.
    """
    if gamma == 1:
        every = np.ones(rewards.shape, bool)
        return Optimum(*optimise_undiscounted(transitions, rewards, every, "a policy"), 0.0)
    from dualrl_plugins.tabular.search import Search  # loads Numba, which agents with networks can do without

    search = Search(transitions, rewards, gamma)
    if len(rewards) <= SMALL:
        search.sweep_in_place()
        search.evaluate_exactly()
    elif (ends or not search.mix()) and not search.sweep_in_place():
        search.evaluate_exactly()
    policy = np.zeros(rewards.size)
    policy[search.pairs] = 1
    return Optimum(search.values, policy.reshape(rewards.shape), search.change * gamma / (1 - gamma))


def optimise_undiscounted(
    transitions: sparse.csr_array, rewards: np.ndarray, ends: np.ndarray, whose: str
) -> tuple[np.ndarray, np.ndarray]:
    """The values and (S, A) policy that are best among the policies that end.

    `ends` is the mask of the pairs that may end an episode, and a reward of -inf forbids its action.
    Policy iteration that changes only for a gain keeps a policy ending, unless some cycle pays. Then the
    error calls the endless policy `whose`.
    """
    states = np.arange(len(rewards))
    guess = optimise(transitions, rewards, NEARLY_ONE, ends=True).policy
    allowed = np.isfinite(rewards)
    check_ending(policy_chain(transitions, 1.0 * allowed), (ends & allowed).any(axis=1), "every policy")
    actions = made_to_end(transitions, allowed, ends, guess.argmax(axis=1))
    for turn in itertools.count(1):
        chain = transitions[states * rewards.shape[1] + actions]
        check_ending(chain, ends[states, actions], whose)
        values = discounted_sum(chain, rewards[states, actions], 1.0)
        backups = rewards + (transitions @ values).reshape(rewards.shape)
        gains = backups.max(axis=1) - backups[states, actions]
        better = gains > 1000 * ROUNDOFF * turn**2 * np.abs(values).max()
        if not better.any():
            break
        actions = np.where(better, backups.argmax(axis=1), actions)
    return values, 1.0 * (np.arange(rewards.shape[1]) == actions[:, None])


def optimise_softly(
    transitions: sparse.csr_array, rewards: np.ndarray, gamma: float, temperature: float
) -> tuple[np.ndarray, np.ndarray]:
    """The values and policy with V = λ log Σ_a exp(Q/λ), by soft policy iteration from the hard optimum."""
    values = optimise(transitions, rewards, gamma, ends=True).values
    for turn in itertools.count(1):
        backups = rewards + gamma * (transitions @ values).reshape(rewards.shape)
        best = backups.max(axis=1)
        logits = (backups - best[:, None]) / temperature
        policy = special.softmax(logits, axis=1)
        residual = best + temperature * special.logsumexp(logits, axis=1) - values
        if not np.abs(residual).max() > ROUNDOFF * turn**2 * (np.abs(values).max() + temperature):
            break
        values = values + discounted_sum(policy_chain(transitions, policy), residual, gamma)
    return values, policy
