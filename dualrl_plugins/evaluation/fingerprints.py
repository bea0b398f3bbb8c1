"""A number for each row or episode, to tell which of them two logs share."""

import numpy as np

from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import Field, in_chunks, leaves

IMPRINT_SIZE = 1024


def fingerprints(field: Field) -> np.ndarray:
    """Equal rows get equal numbers, whatever their type. Sums of these numbers are fingerprints too."""
    return in_chunks(_mixed, field)


def imprint(dataset: Dataset) -> np.ndarray:
    """The least of the episodes' fingerprints: a random sample of them, by which the log is known again."""
    return np.sort(_episode_prints(dataset))[:IMPRINT_SIZE]


def seen_share(dataset: Dataset, known: np.ndarray) -> float:
    """The share of the episodes that are in the log with the imprint `known`, beyond matches by chance."""
    asked = np.sort(_episode_prints(dataset))
    if np.array_equal(asked[:IMPRINT_SIZE], known):
        return 1.0
    asked = asked[asked <= known[-1]] if len(known) == IMPRINT_SIZE else asked
    _, counts = np.unique(known, return_counts=True)
    unique = np.count_nonzero(counts == 1) / len(known)  # the chance that a new episode matches none
    if not len(asked) or not unique:
        return 0.0
    excess = np.isin(asked, known).mean() - (1 - unique)
    spread = np.sqrt(unique * (1 - unique) * (1 / len(asked) + 1 / len(known)))
    return float(excess / unique) if excess > 4 * spread else 0.0


def _episode_prints(data: Dataset) -> np.ndarray:
    fields = {"observations": data.observations, "actions": data.actions, "rewards": data.rewards}
    rows = fingerprints({name: field for name, field in fields.items() if field is not None})
    firsts = data.episode_ends + 1 - data.episode_lengths()
    return (np.add.reduceat(rows, firsts) if data.n_episodes else rows).view(np.int64)


def _mixed(field: Field) -> np.ndarray:
    columns = [array.reshape(len(array), -1).astype(np.float32) for _, array in sorted(leaves(field))]
    bits = np.hstack(columns).view(np.uint32).astype(np.uint64)
    sums = bits @ np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype=np.uint64)
    return (sums ^ (sums >> 29)) * (sums | 1)
